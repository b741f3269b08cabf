"""Every CUDA source compiles for Ampere, Hopper and Blackwell. NVRTC needs no GPU."""

import pytest

from gpuconform.conv import direct, fft, im2col, winograd
from gpuconform.device.cuda import Source, compile_cubin
from gpuconform.hardware.sources import all_sources
from gpuconform.qgemm.decode import sources as decoder
from gpuconform.qgemm.gemm import Gemm
from gpuconform.qgemm.gemv import Gemv
from gpuconform.selftest.cuda import MUTATIONS
from gpuconform.spiking.engines import cuda_source
from gpuconform.spiking.schedule import model_program

FORMATS = ((0, False), (32, True), (64, True), (128, False))
SOURCES = [
    *(algorithm.source() for algorithm in (direct, im2col, fft, winograd)),
    *(kernel.source(block, *format_) for kernel in (Gemv, Gemm) for block in kernel.blocks for format_ in FORMATS),
    cuda_source(model_program()),
    *all_sources(),
    *decoder.all_sources(),
]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_source_compiles(source, architecture):
    assert compile_cubin(source, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: f"{mutation.kernel}-{mutation.name}")
def test_a_mutated_source_compiles_to_other_code(mutation):
    source = [source for source in SOURCES if source.name == f"{mutation.kernel}.cu"][-3:][0]
    assert compile_cubin(mutation.apply(source), "sm_90") != compile_cubin(source, "sm_90")


def test_no_source_is_left_out(root):
    assert {path.name for path in (root / "src").rglob("*.cu")} <= {source.name for source in SOURCES}


def test_fusing_can_be_switched_off():
    text = 'extern "C" __global__ void f(float* x) { x[0] = x[1] * x[2] + x[3]; }'
    assert compile_cubin(Source("f.cu", text), "sm_90") != compile_cubin(Source("f.cu", text, fuse=False), "sm_90")
    assert not cuda_source(model_program()).fuse
