"""The ceilings check what they time, and tell slow memory from healthy memory with no baseline."""

import time
from dataclasses import replace

import emulator
import pytest
import torch

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import BusyOrThrottled, Inconclusive, NotApplicable
from gpuconform.device import errors, nvml
from gpuconform.measure.readings import Timing
from gpuconform.mutants.operators import truncated
from gpuconform.numerics.known_product import ProductShape, known_product
from gpuconform.workloads.ceilings import work
from gpuconform.workloads.ceilings.cases import ON_A_GPU, READ, ceilings
from gpuconform.workloads.ceilings.judgement import CeilingMeter, check_bandwidth, exact_result
from gpuconform.workloads.ceilings.work import Matrix, Read

SHAPE = ProductShape(24, 40, 256, 5, 12)
SMALL = [Read("read", 2**16), Matrix("fp32", SHAPE)]
MATRICES = [ceiling for ceiling in ON_A_GPU if isinstance(ceiling, Matrix)]


@pytest.fixture
def judge(h100, monkeypatch):
    """Takes made-up rates, as fractions of the 1,000 GB/s of a made-up bus."""
    monkeypatch.setattr(nvml, "bus_width_bits", lambda uuid: 4000)
    monkeypatch.setattr(nvml, "max_memory_clock_mhz", lambda uuid: 1000)
    monkeypatch.setattr(errors, "bytes_held_by_others", lambda: 0)

    def judged(*fractions, device=h100):
        times = (Timing((READ.size_bytes / fraction / 1e6,)) for fraction in fractions)
        return check_bandwidth(READ, device, lambda read: next(times))

    return judged


@pytest.mark.parametrize("fractions", [[0.66], [16 / 15], [0.3, 0.4, 0.9]])
def test_healthy_memory_passes_even_after_slow_attempts(judge, fractions):
    finding = judge(*fractions)
    assert (finding.failure, finding.amount) == (None, pytest.approx(fractions[-1]))


def test_memory_at_half_speed_and_a_rate_beyond_the_bus_fail(judge):
    assert "533 GB/s is 53% of the 1,000 GB/s" in judge(*[8 / 15] * 3).failure
    assert "the timer or NVML's reading is wrong" in judge(1.3).failure
    assert judge(*[float("nan")] * 3).failure


def test_what_cannot_be_judged_has_a_typed_reason(judge, h100, monkeypatch):
    with pytest.raises(NotApplicable, match="MIG"):
        judge(device=replace(h100, hardware=replace(h100.hardware, mig_profile="1g.10gb")))
    monkeypatch.setattr(errors, "bytes_held_by_others", lambda: 2**35)
    with pytest.raises(BusyOrThrottled, match="other processes"):
        judge(0.4, 0.4, 0.4)
    monkeypatch.setattr(nvml, "max_memory_clock_mhz", lambda uuid: None)
    with pytest.raises(Inconclusive, match="clock"):
        judge()


@pytest.mark.parametrize("ceiling", SMALL, ids=lambda ceiling: ceiling.id)
@pytest.mark.parametrize("lazy", [False, True])
def test_a_timing_shows_its_rate_and_fails_if_only_the_warm_up_worked(cpu, monkeypatch, ceiling, lazy):
    real, calls, findings, notes = ceiling.work(cpu.torch, 0), iter([1]), [], []
    once = replace(real, call=lambda: real.call() if next(calls, None) else time.sleep(0.002))
    monkeypatch.setattr(type(ceiling), "work", lambda self, device, seed: once if lazy else real)
    timing = CeilingMeter(cpu, findings.extend, notes.append).time(ceiling)
    assert bool(findings[0].failure) == lazy
    assert findings[1].amount == ceiling.rate(timing.median_us)
    assert notes[0].endswith(ceiling.unit)


def test_rates_have_their_units():
    assert Read("read", 10**9).rate(time_us=1e6) == 1
    assert Matrix("fp16", ProductShape(10**4, 10**4, 10**4)).rate(time_us=1e6) == 2


@pytest.mark.parametrize("ceiling", MATRICES, ids=lambda ceiling: ceiling.id)
def test_a_gpus_products_have_exact_answers(cpu, ceiling):
    assert not exact_result(replace(ceiling, shape=replace(SHAPE, k=ceiling.shape.k)), cpu, seed=0).failure


def test_tf32_does_not_pass_for_fp32():
    known = known_product(SHAPE, work.FP32_OPERAND_LIMITS, torch.float32, seed=0)
    a, b = known.operands()
    assert not torch.equal(truncated(a, 11) @ b.T, known.answer())


def test_the_kernel_adds_up_every_word(cpu):
    read = Read("read", 2**16)
    words, expected = read.rows(cpu.torch, 0)
    sums = ~expected
    with emulator.emulated():
        work.add_up_on_cuda(words, sums)
    assert torch.equal(sums, expected)


def test_no_two_rows_of_a_read_are_equal_though_the_draws_repeat(cpu):
    words, sums = Read("read", 2**23).rows(cpu.torch, 0)
    assert len(words.unique(dim=0)) == len(words) > work.DRAWN_ROWS
    assert torch.equal(words.sum(dim=1, dtype=torch.int32), sums)


def test_the_deep_level_has_every_ceiling(h100):
    assert len({ceiling.id for ceiling in ceilings(h100, Level.DEEP)}) == 8
