"""Comparing a measurement with its baseline."""

import math
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gpuconform.core.outcomes import BusyOrThrottled, Inconclusive, NoBaseline, NotApplicable
from gpuconform.measure.readings import ALLOCATOR, NVML, Timing
from gpuconform.measure.timer import sample_unthrottled, time_calls
from gpuconform.operators.timing import copies_of
from gpuconform.results.baselines.gate import MIB, Gate
from gpuconform.results.baselines.lookup import MissingBaseline
from gpuconform.results.baselines.storage import Entry, Expected, Provenance


def gate_with(device, expected=None, recording=False, **more):
    return Gate("toy", "case", device, expected or {}, "REMEDY", recording, **more)


def timings(*medians, **fields):
    queue = iter(medians)
    return lambda: Timing(samples if isinstance(samples := next(queue), tuple) else (samples,) * 3, **fields)


def recorded(device, measure, entry=None, pinned=False, **more):
    """Make a gate whose baseline is what `measure` gives to a recording gate, but for the fields in `entry`."""
    recorder = gate_with(device, recording=True)
    measure(recorder)
    m = recorder.measurement
    stored = replace(Entry(m.value, 0, m.floor, m.unit, m.case_hash, "then"), **entry or {})
    return gate_with(device, {m.key: Expected(stored, Provenance("1", 8, (), {}), pinned)}, **more)


def judged(device, medians, kernels=(), **more):
    """Judge these times by a baseline of 100 µs. The third and fourth medians are those of fresh processes."""
    here, elsewhere = timings(*medians[:2], kernels=kernels), timings(*medians[2:], kernels=kernels)
    gate = recorded(device, lambda gate: gate.latency("work", timings(100.0)), fresh=[elsewhere] * 2, **more)
    return gate.latency("work", here), gate.measurement


@pytest.fixture
def gate(h100):
    return recorded(h100, lambda gate: gate.latency("work", timings(100.0)))


@pytest.mark.parametrize(
    ("medians", "comparison"),
    [
        ((111,), "same"),
        ((95,), "same"),
        ((80,), "faster"),
        ((130, 101), "same"),
        ((130, 130, 101), "same"),
        ((130, 130, 130, 101), "same"),
        ((120, 121, 122, 123), "slower"),
    ],
)
def test_a_time_fails_only_if_it_is_slow_in_every_process(h100, medians, comparison):
    finding, measured = judged(h100, medians)
    assert (measured.comparison, bool(finding.failure)) == (comparison, comparison == "slower")
    assert ([samples[0] for samples in measured.earlier], measured.value) == (list(medians[:-1]), medians[-1])
    assert measured.fresh == medians[2:]


def test_samples_on_both_sides_of_the_limit_are_inconclusive(h100):
    with pytest.raises(Inconclusive, match="too noisy"):
        judged(h100, [(100, 130, 150)] * 4)


def test_the_more_tests_a_run_has_the_more_evidence_a_slowdown_needs(h100):
    noisy = {"spread": 1.5, "tolerance": 4.9}
    finding, measured = judged(h100, [106] * 4, entry=noisy, tests=1)
    assert (finding.failure.startswith("slower"), measured.tolerance) == (True, 4.9)
    with pytest.raises(Inconclusive, match=r"tolerance of 6\.28 µs"):
        judged(h100, [106] * 4, entry=noisy, tests=250)


def test_a_changed_kernel_is_named_as_the_cause(h100):
    before = {"kernels": ("pad", "winograd")}
    finding, measured = judged(h100, [150] * 4, kernels=("implicit_gemm", "pad"), entry=before)
    assert "other kernels ran: now implicit_gemm; no longer winograd" in finding.failure
    assert measured.baseline_kernels == ("pad", "winograd")
    assert "the same kernels ran" in judged(h100, [150] * 4, kernels=("pad", "winograd"), entry=before)[0].failure
    assert "could not be compared" in judged(h100, [150] * 4, entry=before)[0].failure


def test_samples_next_to_a_slowdown_are_dropped():
    samples, readings = iter([1, 2, 3, 4, 5]), iter([None, None, "thermal slowdown", None, None, None])
    assert sample_unthrottled(samples.__next__, readings.__next__, 3) == Timing((1, 4, 5), dropped=2)
    with pytest.raises(BusyOrThrottled, match="power brake"):
        sample_unthrottled(lambda: 1, lambda: "power brake", 3)


@pytest.mark.parametrize("samples", [(100, 100, math.nan), (0, 0, 0), (math.inf,) * 3])
def test_a_time_that_is_no_number_fails(gate, samples):
    assert "not a usable number" in gate.latency("work", timings(*[samples] * 3)).failure


def test_a_missing_or_outdated_entry_is_not_judged(gate, h100):
    with pytest.raises(NoBaseline, match=r"lost.* REMEDY"):
        gate_with(h100, why_missing=lambda key: MissingBaseline("lost", required=True)).latency("work", timings(100))
    with pytest.raises(NoBaseline, match="since changed"):
        gate.latency("other work", timings(100))
    with pytest.raises(NoBaseline, match="REMEDY --pin"):
        recorded(h100, lambda gate: gate.latency("work", timings(100)), pinned=True).latency("other", timings(100))


def test_the_cpu_and_a_users_subject_wait_for_a_baseline(cpu, h100):
    with pytest.raises(NotApplicable):
        gate_with(cpu).latency("work", timings())
    with pytest.raises(NotApplicable):
        gate_with(h100).latency("work", timings(), built_in=False)
    assert (
        recorded(cpu, lambda gate: gate.latency("work", timings(100))).latency("work", timings(150, 150, 150)).failure
    )


@pytest.mark.parametrize("meter", [ALLOCATOR, NVML])
@pytest.mark.parametrize(("change_mib", "comparison"), [(0, "same"), (64, "larger"), (-64, "smaller")])
def test_memory_fails_only_by_growing(h100, meter, change_mib, comparison):
    gate = recorded(h100, lambda gate: gate.memory("work", 5000 * MIB, meter))
    finding = gate.memory("work", (5000 + change_mib) * MIB, meter)
    assert (gate.measurement.comparison, bool(finding.failure)) == (comparison, comparison == "larger")


def test_the_timer_leaves_out_the_first_call_and_divides_by_the_rotation(cpu, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def call():
        clock[0] += 0.001 if clock[0] else 5

    timing = time_calls([call, call], cpu)
    assert (*timing.samples_us, timing.first_call_us) == pytest.approx([1000] * 7 + [5e6])


@pytest.mark.parametrize("cache_mib", [4, 50, 126])
def test_timed_operands_are_far_too_many_for_the_cache_or_far_too_few(h100, monkeypatch, cache_mib):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=cache_mib * MIB))
    for size in (0, *(2**power for power in range(32))):
        assert not 1 / 64 < size * copies_of(size, h100) / (cache_mib * MIB) < 6
