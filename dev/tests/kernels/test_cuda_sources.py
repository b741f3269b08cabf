"""Every CUDA source compiles for each architecture from Turing to Blackwell. NVRTC needs no GPU."""

import functools
import io
import json
import re
from itertools import cycle

import pytest
import torch
from cuda.core import Program, ProgramOptions
from kinds_of_card import COMPILED_FOR, needs_ampere

from gpuconform.device.architectures import architecture_named
from gpuconform.device.cache import RUN_FOLDER_VARIABLE
from gpuconform.device.cuda import Source, compile_cubin
from gpuconform.device.tensor_cores import FORMATS, MMA_SYNC, WGMMA
from gpuconform.kernels.conv import product
from gpuconform.kernels.conv.spatial import channels_last, direct, direct_tiled, filters_last, im2col, implicit, strips
from gpuconform.kernels.conv.transforms import fft, fused_fft, winograd, winograd_tuned
from gpuconform.kernels.decode import sources as decoder
from gpuconform.kernels.qgemm.dequant import Dequant
from gpuconform.kernels.qgemm.gemm import Gemm
from gpuconform.kernels.qgemm.gemv import Gemv
from gpuconform.kernels.qgemm.packing import KernelFormat
from gpuconform.kernels.qgemm.plans import TILES, narrow_plan_for
from gpuconform.mutants.cuda_sources import MUTATIONS
from gpuconform.operators.conv2d.layers import layers_of
from gpuconform.profile.qgemm.peers import floor_source
from gpuconform.workloads.ceilings import work as ceilings
from gpuconform.workloads.hardware.sources import atomics_source, ieee_source, mma_source
from gpuconform.workloads.soak.kernels import outputs_source, patterns_source, products_source
from gpuconform.workloads.spiking.engines import cuda_source
from gpuconform.workloads.spiking.schedule import model_program

INT4 = [KernelFormat(0, False), KernelFormat(32, True), KernelFormat(64, True), KernelFormat(128, False)]
OTHERS = [
    KernelFormat(32, True, 8),
    KernelFormat(64, False, 4, torch.bfloat16),
    KernelFormat(128, True, 8, torch.bfloat16),
]
SOURCES = [
    *(algorithm.source() for algorithm in (direct, im2col, fft, winograd, channels_last, filters_last)),
    *fused_fft.sources(),
    *(plan.source() for plan in (*direct_tiled.PLANS, *product.PLANS)),
    *winograd_tuned.sources(),
    *map(implicit.TilePlan.source, implicit.PORTABLE_TILES, (torch.float16, torch.bfloat16)),
    *(Dequant.source(format_) for format_ in (INT4[-1], *OTHERS)),
    floor_source(),
    # Each kernel meets every format and every block, but not every pair of them.
    *(
        kernel.source(kernel.block_for(m, format_.bits), format_, fused=format_ in OTHERS)
        for kernel in (Gemv, Gemm)
        for m, format_ in zip(cycle((1, 16, 128)), OTHERS + INT4)
    ),
    cuda_source(model_program()),
    ieee_source(),
    atomics_source(),
    *decoder.all_sources(),
    ceilings.source(),
    patterns_source(),
    outputs_source(),
]
FILES = {source.name: [variant for variant in SOURCES if variant.name == source.name] for source in SOURCES}
OLDEST, *LATER = COMPILED_FOR
optimized = functools.cache(compile_cubin)
FOR_HOPPER = [tile.source(INT4[-1]) for tile in TILES] + [t.source(f) for t, f in zip(TILES, OTHERS, strict=False)]
FOR_HOPPER += [narrow_plan_for(m, 4096, f, 132).source(f) for m, f in zip(cycle((1, 16)), [INT4[-1], *OTHERS])]
FOR_HOPPER += map(implicit.TilePlan.source, implicit.HOPPER_TILES, cycle((torch.float16, torch.bfloat16)))
FOR_HOPPER += [products_source(WGMMA, format_) for format_ in FORMATS] + [mma_source(WGMMA, FORMATS[3])]
STRIPS = [plan for layer in layers_of("vgg19")[:2] for plan in strips.plans(layer, 132)]
FOR_HOPPER += map(strips.StripPlan.source, STRIPS, cycle((torch.float16, torch.bfloat16)))


@functools.cache
def cubin_of(source, architecture):
    """Optimizing would take two thirds of the time, and an instruction that a card lacks is refused without it."""
    options = ProgramOptions(name=source.name, arch=architecture, std="c++17", ofast_compile="max")
    return bytes(Program(source.text, "c++", options).compile("cubin").code)


@pytest.mark.parametrize("source", [one for one in SOURCES if not needs_ampere(one)], ids=lambda source: source.name)
def test_all_that_turing_may_launch_compiles_for_it(source):
    assert cubin_of(source, OLDEST).startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", LATER)
@pytest.mark.parametrize("name", FILES)
def test_each_file_compiles_for_each_later_architecture(name, architecture):
    """A file's specializations are dealt out among them, so that each is compiled at least once."""
    variants = FILES[name]
    for source in variants[LATER.index(architecture) % len(variants) :: len(LATER)]:
        assert cubin_of(source, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", COMPILED_FOR)
def test_mma_sync_compiles_in_each_format_that_an_architecture_has(architecture):
    """The soak's product shares the instruction, so it is compiled in one format."""
    formats = [format_ for format_ in FORMATS if format_.exists_on(architecture_named(architecture))]
    soak = products_source(MMA_SYNC, formats[COMPILED_FOR.index(architecture) % len(formats) - 1], stages=2)
    for source in (soak, *(mma_source(MMA_SYNC, format_) for format_ in formats)):
        assert cubin_of(source, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("source", FOR_HOPPER, ids=lambda source: source.name)
def test_the_hopper_kernel_compiles_with_its_instructions_overlapped(source):
    """The compiler only mentions it in its log when it makes each wgmma wait for the one before."""
    options, log = ProgramOptions(arch=source.target, std="c++17", ptxas_options="-v"), io.StringIO()
    Program(source.text, "c++", options).compile("cubin", logs=log)
    assert "registers" in log.getvalue()
    assert "serialized" not in log.getvalue()


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: f"{mutation.kernel}-{mutation.name}")
def test_a_mutated_source_compiles_to_other_code(mutation):
    """It is compiled as in a run, since a change that the optimizer removes plants no fault."""
    source = mma_source(WGMMA, FORMATS[3]) if mutation.kernel == "mma" else FILES[f"{mutation.kernel}.cu"][-3:][0]
    target = source.target or "sm_90"
    assert compile_cubin(mutation.apply(source), target) != optimized(source, target)


def test_an_instruction_that_a_card_lacks_is_refused():
    with pytest.raises(Exception, match="sm_89"):
        cubin_of(mma_source(MMA_SYNC, FORMATS[3]), "sm_80")


def test_no_source_is_left_out(root):
    assert {path.name for path in (root / "src").rglob("*.cu")} <= {source.name for source in SOURCES + FOR_HOPPER}


def test_kernels_keep_the_names_that_baselines_hold(root):
    """Otherwise a run would report that other kernels ran. Beside ours, these subjects run only torch's copies."""
    entries = json.loads((root / "baselines/nvidia-h200-700-w.json").read_bytes())["entries"]
    ours = [entry for key, entry in entries.items() if re.search(r"/latency/(direct|implicit|gemv|gemm|auto)\b", key)]
    defined = {name for source in SOURCES + FOR_HOPPER for name in re.findall(r"(\w+)\(", source.text)}
    assert ours
    assert {name for entry in ours for name in entry["kernels"] if "direct_copy_kernel" not in name} - defined == set()


def test_the_workers_of_a_run_compile_each_source_once(tmp_path, monkeypatch):
    monkeypatch.setenv(RUN_FOLDER_VARIABLE, str(tmp_path))
    text = 'extern "C" __global__ void f(float* x) { x[0] = x[1] * x[2] + x[3]; }'
    asked = [(Source("f.cu", text), "sm_90"), (Source("f.cu", text), "sm_80"), (Source("f.cu", text, False), "sm_90")]
    cubins = [compile_cubin(*one) for one in asked]
    monkeypatch.setattr("cuda.core.Program", None)
    assert [compile_cubin(*one) for one in asked] == cubins
    assert len(set(cubins)) == 3


def test_fusing_can_be_switched_off():
    text = 'extern "C" __global__ void f(float* x) { x[0] = x[1] * x[2] + x[3]; }'
    assert compile_cubin(Source("f.cu", text), "sm_90") != compile_cubin(Source("f.cu", text, fuse=False), "sm_90")
    assert not cuda_source(model_program()).fuse
