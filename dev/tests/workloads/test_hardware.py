"""The hardware workload's references against exact fractions, and its verdicts on made-up results."""

import dataclasses
import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import Inconclusive
from gpuconform.device.cuda import THREADS_PER_BLOCK
from gpuconform.workloads.hardware import atomics
from gpuconform.workloads.hardware.bit_patterns import generator, random_bits, specials
from gpuconform.workloads.hardware.cases import atomic_cases, scalar_cases, tensor_cases
from gpuconform.workloads.hardware.every_multiprocessor import MAX_LAUNCHES, TALLY, compare_with_host, run_everywhere
from gpuconform.workloads.hardware.formats import FP16, FP32, FP64
from gpuconform.workloads.hardware.operations import OPERATIONS
from gpuconform.workloads.hardware.sources import ieee_source

BY_ID = {operation.id: operation for operation in OPERATIONS}
TWO = Fraction(2)
EXACT = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "fma": lambda a, b, c: a * b + c,
    "divide": lambda a, b: a / b,
    # A root that is not exact here lies far further from any tie than this one lies from it.
    "sqrt": lambda a: Fraction(math.isqrt(int(a * 4**400)), 2**400),
    "nearest": round,
    "truncated": math.trunc,
}


@pytest.fixture
def random():
    return generator(0, "selftest")


def exponent_of(value, format_):
    size = abs(value)
    guess = size.numerator.bit_length() - size.denominator.bit_length()
    return max(guess - (TWO**guess > size), 1 - format_.bias)


def rounded(value, format_):
    step = TWO ** (exponent_of(value, format_) - format_.fraction_bits)
    result = round(value / step) * step
    return float(result) if abs(result) < TWO ** (format_.bias + 1) else math.inf if value > 0 else -math.inf


@pytest.mark.parametrize("format_", [FP16, FP32, FP64], ids=lambda format_: format_.name)
def test_formats_agree_with_numpy(format_, random):
    bits = np.hstack([specials(format_), random_bits(random, format_.width, 4096)])
    native = bits.astype(f"uint{format_.width}").view(f"float{format_.width}")
    numbers = ~np.isnan(native)
    assert np.isnan(format_.decode(bits[~numbers])).all()
    assert format_.decode(bits[numbers]).tobytes() == native[numbers].astype(np.float64).tobytes()
    assert np.array_equal(format_.encode(format_.decode(bits)), np.where(numbers, bits, format_.magnitude))


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.id)
def test_reference_is_the_exact_result_rounded_once(operation, random):
    operands = random.permutation(operation.operands(random, 8192), axis=1)[:, :3000]
    values = operation.source.decode(operands) if operation.source else operands.astype(np.int32)
    bits = operation.reference(operands)
    results = operation.target.decode(bits) if operation.target else bits.astype(np.int32)
    name = operation.id.rpartition("-")[2]
    defined = np.isfinite(values).all(axis=0) & {"divide": values[-1] != 0, "sqrt": values[0] >= 0}.get(name, True)
    assert defined.sum() > 1000
    for row, result in zip(values.T[defined].tolist(), results[defined].tolist(), strict=True):
        exact = EXACT.get(name, Fraction)(*map(Fraction, row))
        assert result == (
            rounded(exact, operation.target) if operation.target else min(max(exact, -(2**31)), 2**31 - 1)
        )


@pytest.mark.parametrize(
    ("operation", "operands", "result"),
    [
        ("fp32-add", [0x80000000, 0x80000000], 0x80000000),
        ("fp32-add", [0x3F800000, 0xBF800000], 0),
        ("fp32-fma", [0x7F800000, 0, 0x3F800000], 0x7FFFFFFF),
        ("fp32-fma", [0x7F7FFFFF, 0x7F7FFFFF, 0xFF800000], 0xFF800000),
        ("fp32-fma", [0x80000001, 1, 0], 0x80000000),
        ("fp16-divide", [0x3C00, 0x8000], 0xFC00),
        ("fp16-sqrt", [0x8000], 0x8000),
        ("fp32-to-int32-truncated", [0xFFC00000], 0),
        ("fp32-to-int32-nearest", [0xFF800000], 0x80000000),
    ],
)
def test_results_that_fractions_cannot_express(operation, operands, result):
    assert BY_ID[operation].reference(np.array(operands)[:, None]).tolist() == [result]


def test_operands_expose_an_fma_that_rounds_twice(random):
    fma = BY_ID["fp32-fma"]
    operands = fma.operands(random, 4096)
    twice = dataclasses.replace(fma, function=lambda a, b, c: a * b + c)
    assert (twice.reference(operands) != fma.reference(operands)).any()


@pytest.fixture
def checked(monkeypatch):
    """Checks two multiprocessors whose blocks land on `sms`, one list a launch, and have their tallies edited."""
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(multi_processor_count=2))

    def run(sms, edit=lambda tallies: None):
        def launch(kernel, blocks, threads, buffer, expected):
            tallies = buffer.numpy().view(TALLY)
            tallies["sm"], tallies["right"] = np.resize(sms.pop(0), blocks).repeat(threads), 1
            edit(tallies)

        expected = np.arange(THREADS_PER_BLOCK)
        tallies = run_everywhere(SimpleNamespace(launch=launch), "", (), expected, torch.device("cpu"))
        return compare_with_host("bits", tallies, expected, 1, "at {}".format)

    return run


def test_the_kernel_is_launched_until_every_multiprocessor_is_seen(checked):
    assert checked([[0], [0], [9]]).failure is None
    with pytest.raises(Inconclusive, match="1 of 2"):
        checked([[0]] * MAX_LAUNCHES)


def test_a_wrong_result_is_named_with_its_multiprocessor(checked):
    def spoil(tallies):
        tallies[-1] = (9, 0, 1, 255, 0xFE, 1)

    failure = checked([[0, 9]], spoil).failure
    assert "multiprocessor 9, index 255: expected 000000ff, got 000000fe; at 255" in failure


def test_a_kernel_that_does_nothing_fails(checked):
    assert checked([[0]], lambda tallies: tallies.view(np.uint32).fill(0)).failure.startswith("0 results")


@pytest.mark.parametrize("at_once", [1, 8])
def test_atomics_pass_in_any_serial_order_and_fail_in_a_race(at_once, h100, random):
    for case in atomic_cases(h100, Level.SMOKE):
        case = dataclasses.replace(case, blocks=2)
        start, values = atomics.draw_updates(case, random)
        cells, fetched = start, np.empty_like(values)
        for turn in random.permutation(values.shape[1]).reshape(-1, at_once):
            fetched[:, turn] = cells
            cells = atomics.UPDATES[case.update](cells, values[:, turn[-1:]])
        final, order = atomics.judge(case, start, values, fetched, cells.repeat(2, axis=1))
        assert bool(order.failure) == (at_once > 1), case.id
        if at_once == 1 or case.update not in ("max", "min"):
            assert bool(final.failure) == (at_once > 1), case.id


def test_cpu_has_no_cases(cpu):
    assert not any(cases(cpu, Level.DEEP) for cases in (tensor_cases, scalar_cases, atomic_cases))


def test_every_operation_has_a_kernel(h100):
    assert all(f"KERNEL({case.kernel}," in ieee_source().text for case in scalar_cases(h100, Level.SMOKE))
