"""Each kind of card collects every test, and is given only kernels that it can launch."""

import re
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import emulator
import pytest
import torch
from kinds_of_card import CARDS, needs_ampere

from gpuconform.built_in import our_convolutions, our_quantized_gemms
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError, NotApplicable
from gpuconform.device.architectures import ARCHITECTURES, OLDEST, architecture_named, architecture_of
from gpuconform.device.cuda import Source
from gpuconform.kernels.qgemm.gemm import BLOCKS, Gemm
from gpuconform.kernels.qgemm.packing import KernelFormat
from gpuconform.kernels.qgemm.plans import NARROW_ROWS, TILES, wgmma_plan_for
from gpuconform.mutants.catalogue import MUTANTS
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.operators.conv2d.case import ConvInputs
from gpuconform.operators.conv2d.layers import LAYERS
from gpuconform.operators.quantized_gemm import probe_cases, vendor
from gpuconform.operators.quantized_gemm.case import QgemmCase, random_weights
from gpuconform.operators.quantized_gemm.projections import checked_cases
from gpuconform.workloads.decode import cases as decode
from gpuconform.workloads.hardware.cases import scalar_cases, tensor_cases
from gpuconform.workloads.hardware.ieee import correctly_rounded
from gpuconform.workloads.hardware.tensor_cores import matches_the_model
from gpuconform.workloads.soak.kernels import CudaKernels

UNKNOWN = architecture_of((13, 0))
each_kind = pytest.mark.parametrize("architecture", [*ARCHITECTURES, UNKNOWN], ids=lambda row: row.name)


@contextmanager
def launches_on(architecture, name=lambda source, kernel: source.name):
    """Every tensor passes for a GPU's. A launch is held to the card's limits and listed, and does nothing."""
    launched = []

    def launch(source, kernel, blocks, threads, *_, shared_bytes=0, cluster=1, **__):
        assert 0 < blocks < 2**31, kernel
        assert 0 < threads <= min(1024, architecture.threads_per_multiprocessor), kernel
        assert shared_bytes <= architecture.block_shared_bytes, kernel
        assert architecture.has_wgmma or (source.target, cluster) == (None, 1), kernel
        assert architecture != OLDEST or not needs_ampere(source), kernel
        launched.append(name(source, kernel))

    with (
        emulator.emulated(architecture.capability),
        patch.object(Source, "launch", launch),
        patch.object(torch.Tensor, "is_cuda", True),
        patch.object(torch.cuda, "current_stream"),
    ):
        yield launched


def convolve(subject, case):
    shapes = case.x_shape, case.weight_shape, (case.out_channels,)
    operands = (torch.empty(shape, dtype=subject.dtype, device="meta") for shape in shapes)
    subject.function(*ConvInputs(*operands, case.stride, case.padding, case.dilation, case.groups))


def test_every_kind_of_card_collects_the_tests_of_an_h100(python, root, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(root / "dev/tests/support"), prepend=":")
    listed = python("-m", "pytest", "-pkinds_of_card", "--device=cuda", "--co", "-qq", cwd=root)
    assert listed.returncode == 0, listed.stdout[-2000:]
    tests = defaultdict(set)
    for test, index, case in re.findall(r"^(tests/\S+)\[cuda(\d+)(.*)\]$", listed.stdout, re.M):
        # A small card gets smaller models for its memory tests.
        tests[CARDS[int(index)].architecture].add((test, "" if "test_vram" in test else case))
    assert len(tests["sm_90"]) > 1000
    # The first card also has the tests of the links.
    tests["sm_75"] = {(test, case) for test, case in tests["sm_75"] if "test_collectives" not in test}
    assert {row.name: tests[row.name] ^ tests["sm_90"] for row in ARCHITECTURES} == {name: set() for name in tests}


@each_kind
def test_every_layer_has_a_plan_that_fits(architecture, h100):
    declined = set()
    with launches_on(architecture) as launched:
        for subject in our_convolutions(h100, Level.DEEP):
            try:
                for case in (layer for layer in LAYERS if not (subject.supports and subject.supports(layer))):
                    convolve(subject, case)
            except NotApplicable:
                declined.add(subject.id)
    portable = set() if architecture.has_wgmma else {"implicit.portable-fp16", "implicit.portable-bf16"}
    ampere = {"implicit-fp16", "implicit-bf16", "implicit.rotating-fp16"} if architecture == OLDEST else set()
    assert declined == portable | ampere
    assert ("implicit.cu" in launched) == (architecture != OLDEST)
    assert {"direct_tiled.cu", "fused_fft.cu", "winograd_tuned.cu", "product.cu"} <= set(launched)
    assert ("strips.cu" in launched) == (architecture.name == "sm_90")


@each_kind
def test_every_quantized_product_fits_or_is_not_applicable(architecture, h100):
    ours, ran = our_quantized_gemms(h100, Level.DEEP), {}
    for subject in ours:
        weights = random_weights(QgemmCase(1, 256, 256, 128, subject.bits), subject.dtype, RandomSource(0, "", HOST))
        with launches_on(architecture) as launched:
            try:
                product = subject.function(weights)
            except NotApplicable:
                continue
            for rows in (1, 16, 64, 128):
                product(torch.zeros(rows, 256, dtype=subject.dtype))
        ran[subject.id] = set(launched)
    expected = {
        "sm_75": (r"(auto|gemv|dequant).*-fp16", {"gemv.cu"}),
        "sm_90": (r".*", {"narrow.cu", "wgmma.cu"}),
    }.get(architecture.name, (r"(?!wgmma).*", {"gemm.cu"}))
    assert list(ran) == [subject.id for subject in ours if re.fullmatch(expected[0], subject.id)]
    assert ran["auto-fp16"] == expected[1]


def test_the_standard_level_on_hopper_reaches_every_product_and_every_kernel_of_the_decoder(root, h100, cpu):
    """Nearly every run is on Hopper, so a portable kernel that only other cards reach would never have run."""
    cases = [*checked_cases(h100, Level.STANDARD), *probe_cases.CASES.tails]
    with launches_on(architecture_named("sm_90"), lambda source, kernel: kernel) as launched:
        for subject in our_quantized_gemms(h100, Level.STANDARD):
            weights = random_weights(QgemmCase(1, 128, 64, 128, subject.bits), subject.dtype, RandomSource(0, "", HOST))
            product = subject.function(weights)
            for rows in {case.m for case in cases}:
                product(torch.zeros(rows, 128, dtype=subject.dtype))
        decode.generate(decode.checked_cases(cpu, Level.STANDARD)[0], cpu, seed=0)
    texts = [path.read_text() for part in ("qgemm", "decode") for path in root.glob(f"src/*/kernels/{part}/*.cu")]
    assert set(launched) == set(re.findall(r"__global__ void(?: __launch_bounds__.*)?\s+(\w+)\(", "".join(texts)))

    wide = [case for case in cases if case.m > NARROW_ROWS]
    assert {wgmma_plan_for(c.m, c.n, c.k, KernelFormat(128, False), 132).tile for c in wide} == set(TILES)
    assert {Gemm.block_for(case.m, 4) for case in cases} == set(BLOCKS[4])


@each_kind
def test_the_soaks_product_fits(architecture):
    a = torch.empty(128, 64, dtype=torch.float16)
    with launches_on(architecture) as launched:
        kernels = CudaKernels(HOST)
        for instruction in kernels.instructions:
            kernels.multiply(instruction, a, a, a, torch.empty(1, 1))
    assert launched == ["products.cu"] * (1 + architecture.has_wgmma)
    assert len(kernels.formats) == {"Turing": 2, "Ampere": 4}.get(architecture.family, 6)


def test_what_turing_lacks_is_not_applicable(h100):
    weights = random_weights(QgemmCase(1, 256, 256, 128), torch.bfloat16, RandomSource(0, "", HOST))
    to_bf16 = next(case for case in scalar_cases(h100, Level.DEEP) if "bf16" in case.id)
    with launches_on(OLDEST):
        with pytest.raises(NotApplicable, match=r"int4 kernel needs compute capability 8\.0"):
            vendor.int4(weights)
        with pytest.raises(NotApplicable, match="bf16"):
            correctly_rounded(to_bf16, HOST, 0)
        with pytest.raises(NotApplicable, match=r"sm_75 has no mma\.sync for bf16"):
            matches_the_model(tensor_cases(h100, Level.DEEP)[1], HOST, 0)


def test_the_selftest_leaves_out_faults_in_what_a_card_cannot_run(h100):
    def left_out(**changes):
        card = replace(h100, **changes)
        return {one.name for one in MUTANTS.values() if one.backend != "vulkan" and not one.is_run_with(card)}

    wgmma = {"mma.cu-one-warp-flips-a-bit-in-fp8-wgmma"}
    assert left_out() == set()
    fp8 = {"torch-claims-fp32-sums", "fast-torch-claims-fp32-sums"}
    assert left_out(architecture="sm_89") == wgmma
    assert left_out(architecture="sm_80") == wgmma | fp8
    assert left_out(architecture=UNKNOWN.name) == wgmma | fp8 | {"matrix-fp16-at-half-speed"}
    on_turing = {name.partition("-")[0] for name in left_out(architecture="sm_75") - fp8}
    assert on_turing == {"mma.cu", "gemm.cu", "ieee.cu"}
    instance = replace(h100.hardware, mig_profile="1g.10gb")
    assert left_out(hardware=instance) == {"memory-read-at-half-speed", "host-to-device-at-half-speed"}


def test_a_card_older_than_turing_is_refused():
    with pytest.raises(FatalError, match=r"this GPU is sm_70, and the oldest .* is sm_75") as stop:
        architecture_named("sm_70")
    assert stop.value.exit_code == ExitCode.NOT_JUDGED
