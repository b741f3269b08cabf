"""The soak finds and locates what goes wrong, in its CPU implementation and in its CUDA sources on the emulator."""

import re
from dataclasses import replace

import emulator
import numpy as np
import pytest
import torch

from gpuconform.core.outcomes import BusyOrThrottled
from gpuconform.device import errors, nvml
from gpuconform.device.tensor_cores import FORMATS, MMA_SYNC, WGMMA
from gpuconform.mutants.soak import FLIPS
from gpuconform.numerics.known_product import ProductShape, known_product
from gpuconform.workloads.hardware.formats import FP32
from gpuconform.workloads.hardware.mma_table import MODELS
from gpuconform.workloads.hardware.tensor_cores import FLOAT_FORMATS
from gpuconform.workloads.soak import kernels, loop, memory
from gpuconform.workloads.soak.case import ON_A_GPU, ON_THE_CPU
from gpuconform.workloads.soak.kernels import POISON, CpuKernels, CudaKernels
from gpuconform.workloads.soak.memory import PatternMemory
from gpuconform.workloads.soak.patterns import CYCLE, Pattern
from gpuconform.workloads.soak.products import OPERAND_LIMITS, Products
from gpuconform.workloads.soak.result import ActivityTotals, SoakResult

HOST = torch.device("cpu")
SMALL = replace(ON_THE_CPU, shape=ProductShape(128, 256, 256, 61, 68), chunk_bytes=2**12, turn_s=0.001)
SETS = [(one, limits) for one in FORMATS for limits in OPERAND_LIMITS[one.name]]
GIB = 2**30


def run(device, duration_s=0.0):
    return loop.soak(SMALL, device, 0, duration_s, heartbeat=lambda: None, report=lambda line: None)


def amounts(result):
    return {finding.check: finding.amount for finding in result.findings()}


@pytest.fixture
def on_cuda(monkeypatch):
    monkeypatch.setattr(kernels, "BLOCKS_PER_MULTIPROCESSOR", 1)
    monkeypatch.setattr("gpuconform.workloads.soak.products.RETRIES", 1)
    with emulator.emulated(multiprocessors=3):
        yield CudaKernels(HOST)


def test_the_shortest_soak_meets_every_pattern_and_every_set_of_operands_both_ways(cpu):
    result = run(cpu)
    assert not any(finding.failure for finding in result.findings())
    assert (result.memory.turns, result.by_library.turns, result.by_our_kernel.turns) == (CYCLE, 11, len(SETS))
    turns = {name: totals.turns for name, totals in result.by_format.items()}
    assert turns == {"fp16": 6, "bf16": 4, "tf32": 4, "e4m3": 6, "e5m2": 2, "int8": 2}
    assert amounts(result)["TFLOP/s sustained in e5m2"] > 0
    assert amounts(result)["outputs checked"] == result.products * 128 * 256


def test_it_lasts_as_long_as_asked(cpu):
    result = run(cpu, 0.2)
    assert result.time_s + result.unchecked.time_s >= 0.2 - 1e-9


def test_the_sustained_rate_pays_for_the_memory_and_not_for_the_unchecked_products():
    totals = (
        ActivityTotals(1, 80, 8.0),
        ActivityTotals(1, 5, 1.0),
        ActivityTotals(1, 30, 3.0),
        ActivityTotals(1, 2, 1.0),
    )
    by_format = {"fp16": ActivityTotals(1, 17, 1.8), "int8": ActivityTotals(1, 68, 7.2)}
    found = amounts(SoakResult(ON_A_GPU, "cuBLAS", GIB, *totals, by_format))
    assert found["part of the bare library's rate"] == pytest.approx(0.85)


def test_no_work_is_no_pass():
    assert SoakResult(SMALL, "torch", 0).findings()[0].failure


@pytest.mark.parametrize("name", FLIPS)
def test_one_flipped_bit_is_located_and_does_not_repeat(cpu, name):
    with FLIPS[name](cpu) as flipped:
        failure = run(cpu).failure.failure
    assert f"address {flipped[0]:#x}" in failure
    assert "(bit 5 differs)" in failure
    assert failure.endswith("does not repeat it")
    assert ("byte 16,360 of" if "memory" in name else "row 126, column 129") in failure
    assert ("Reading again repeats it at the same address" in failure) == ("memory" in name)


@pytest.mark.parametrize("step", ["write_pattern", "check_pattern", "multiply", "check_outputs"])
def test_a_step_that_stops_doing_anything_fails(cpu, monkeypatch, step):
    original, calls = getattr(CpuKernels, step), iter(range(SMALL.chunks if "pattern" in step else 1))
    monkeypatch.setattr(CpuKernels, step, lambda *given: next(calls, None) is None or original(*given))
    assert run(cpu).findings()[0].failure


def test_a_failed_allocation_is_no_pass(cpu):
    with pytest.raises(RuntimeError) as raised:
        PatternMemory(replace(SMALL, chunk_bytes=2**60), CpuKernels(), 0)
    assert errors.is_out_of_memory(raised.value)


@pytest.mark.parametrize(
    ("free_gib", "others_gib", "integrated", "taken"),
    [(80, 0, 0, 72), (80, 0, 1, 40), (5, 0, 0, 4), (1, 0, 0, "too little"), (40, 40, 0, "other processes hold 40")],
)
def test_most_of_the_free_memory_is_taken_or_the_gpu_is_unfit(monkeypatch, free_gib, others_gib, integrated, taken):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gib * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: type("", (), {"is_integrated": integrated}))
    monkeypatch.setattr(errors, "bytes_held_by_others", lambda: others_gib * GIB)
    if isinstance(taken, int):
        assert memory.chunks_that_fit(GIB, HOST) == taken
    else:
        with pytest.raises(BusyOrThrottled, match=taken):
            memory.chunks_that_fit(GIB, HOST)


def test_progress_shows_time_left_heat_and_power(cpu, monkeypatch):
    monkeypatch.setattr(nvml, "temperature_c", lambda uuid: 71)
    monkeypatch.setattr(nvml, "power_w", lambda uuid: None)
    lines = []

    def report(line):
        lines.append(line)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loop.soak(SMALL, replace(cpu, uuid="GPU-0"), 0, 7384, lambda: None, report)
    assert lines == ["soak on cpu: 2:03:04 left, 71 °C, power unknown, 0 products checked"]


@pytest.mark.parametrize(("format_", "limits"), SETS, ids=lambda value: getattr(value, "name", str(value)))
def test_the_answers_are_exact_at_a_gpus_length_of_sum(format_, limits):
    shape = replace(ON_A_GPU.shape, m=9, n=14, a_period=5, b_period=12)
    known = known_product(shape, limits, format_.dtype, seed=1)
    a, b = ((operand.double() * 2**7).long() for operand in known.operands())
    assert torch.equal((known.answer().double() * 2**14).long(), a @ b.T)
    if format_.dtype.itemsize > 1:
        assert (a.abs() @ b.abs().T).max() < 2**24 * 2**8
    if format_.name == "tf32":
        assert not (known.a_rows.view(torch.int32) % 2**13).any()


@pytest.mark.parametrize(("name", "row"), [("e4m3", "sm_89"), ("e4m3", "sm_90"), ("e5m2", "sm_90")])
def test_a_short_fp8_accumulator_loses_nothing_of_the_sums(name, row):
    (format_,) = (one for one in FORMATS if one.name == name)
    summation = MODELS[row][WGMMA if row == "sm_90" else MMA_SYNC, name].summation
    known = known_product(ProductShape(8, 8, ON_A_GPU.shape.k, 8, 8), OPERAND_LIMITS[name][0], format_.dtype, seed=2)
    a, b = (rows.view(torch.uint8).long().numpy() for rows in (known.a_rows, known.b_rows))
    sums = summation.dot(a, b, np.zeros(8, np.int64), FLOAT_FORMATS[name])
    assert FP32.decode(sums).tolist() == known.table.diagonal().tolist()


@pytest.mark.parametrize(("dtype", "limits"), [(torch.float16, (63, 63)), (torch.float8_e4m3fn, (7, 7))])
def test_operands_whose_sums_could_round_are_refused(dtype, limits):
    with pytest.raises(ValueError, match="may not be exact"):
        known_product(ProductShape(4, 4, 16384, 4, 4), limits, dtype, seed=0)


def test_the_kernels_write_the_hosts_patterns_and_pass_them(on_cuda):
    tested, seen = PatternMemory(replace(SMALL, chunk_bytes=2**14, chunks=1), on_cuda, seed=3), set()
    for number in range(2 * CYCLE):
        pattern, (chunk,) = Pattern(number, 3), tested.chunks
        assert chunk.tolist() == pattern.words(pattern.origin(chunk.data_ptr(), 0), len(chunk)).tolist()
        seen.add(chunk.numpy().tobytes())
        assert tested.check_and_advance() is None
    # Only the addresses, and their inverses, come twice.
    assert len(seen) == 2 * CYCLE - 2


def test_the_kernels_locate_a_stuck_bit_and_name_only_its_reader(on_cuda):
    tested = PatternMemory(replace(SMALL, chunk_bytes=2**14, chunks=2), on_cuda, seed=0)
    write, word = tested.write, tested.chunks[1][515]
    tested.write = lambda: (write(), word.bitwise_or_(1 << 62))
    tested.write()
    failure = tested.check_and_advance().failure
    assert f"address {word.data_ptr():#x}, byte 20,504 of those tested: expected {word.data_ptr():#018x}" in failure
    assert "(bit 62 differs); read by multiprocessor 1, its writer is unknown" in failure
    assert "Writing and reading again repeats it at the same address: 1 of 4,096" in failure


def test_our_product_is_exact_and_its_check_leaves_poison(on_cuda):
    products = Products(replace(SMALL, shape=ProductShape(256, 256, 256, 61, 68)), on_cuda, seed=0)
    assert products.checked(1, MMA_SYNC) is None
    assert products.y.isnan().all()
    products.multiply = lambda instruction: None
    assert "65,536 of 65,536 are wrong" in products.checked(1, None).failure


@pytest.mark.parametrize(("capability", "instruction", "name"), [((7, 5), MMA_SYNC, "int8"), ((9, 0), WGMMA, "e5m2")])
def test_our_product_is_exact_by_other_instructions(capability, instruction, name):
    """Turing has other copies, shorter tensor-core instructions, and room for two stages."""
    with emulator.emulated(capability, multiprocessors=1):
        products = Products(replace(SMALL, shape=ProductShape(128, 128, 512, 61, 68)), CudaKernels(HOST), seed=0)
        products.take_operands(next(one for one in products.sets if one.format.name == name))
        assert products.checked(1, instruction) is None


def test_a_retry_names_the_multiprocessor_that_the_library_does_not(on_cuda):
    """The second tile's is at fault, and the third checks that row."""
    products = Products(replace(SMALL, shape=ProductShape(128, 256, 64, 61, 68)), on_cuda, seed=0)
    multiply = products.multiply
    products.multiply = lambda by: (multiply(by and MMA_SYNC), by == MMA_SYNC or products.y[5, 200].neg_())
    summary, first, by_library, by_mma_sync, by_wgmma = products.checked(1, None).failure.splitlines()
    assert re.search(r"row 5, column 200: .*bit 31 .* an unknown multiprocessor .* checked by multiprocessor 2$", first)
    assert by_library.endswith("repeats it at the same address: 1 of 32,768 are wrong")
    assert "a product in fp16 by torch" in summary
    assert by_mma_sync.endswith("by our mma.sync kernel does not repeat it")
    assert re.search(r"by our wgmma kernel .* from multiprocessor 1, going by the 1 kept$", by_wgmma)


@pytest.mark.parametrize(("dtype", "wrong"), [(torch.float32, 0), (torch.int32, 1)])
def test_the_sign_bit_of_a_zero_counts_only_in_an_integer(on_cuda, dtype, wrong):
    y = torch.tensor([[0, -(2**31), 0, 0]], dtype=torch.int32)
    on_cuda.check_outputs(y.view(dtype), torch.zeros_like(y, dtype=dtype), None)
    assert on_cuda.log.take(4).wrong == wrong
    assert (y == POISON).all()


def test_a_damaged_operand_is_not_blamed_on_the_arithmetic():
    products = Products(SMALL, CpuKernels(), seed=0)
    products.b[3, 7] += 1
    assert "In memory, operand b is no longer as the host made it" in products.checked(1, None).failure


@pytest.mark.parametrize("column", [0, 1029, 3075, 4096, 5247])
def test_the_check_on_cuda_reaches_every_output_of_a_long_row(on_cuda, column):
    known = known_product(ProductShape(2, 5248, 64, 2, 68), (63, 31), torch.float16, seed=0)
    y = known.answer()
    y[1, column] += 1
    on_cuda.check_outputs(y, known.table, None)
    outcome = on_cuda.log.take(y.numel())
    assert [one.address for one in outcome.mismatches] == [y[1, column].data_ptr()]
    assert y.isnan().all()
    y = known.answer()
    on_cuda.check_outputs(y, known.table, None)
    assert on_cuda.log.take(y.numel()).is_clean
