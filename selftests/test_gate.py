"""Holding a measurement against its baseline."""

import math
import time

import pytest

from gpuconform.measure.readings import ALLOCATOR, NVML, Timing
from gpuconform.measure.timer import time_calls
from gpuconform.outcomes import Inconclusive, NoBaseline, NotApplicable, Unfit
from gpuconform.results.baseline import Entry
from gpuconform.results.gate import MIB, Gate


def gate_with(device, entries=None, recording=False):
    return Gate("toy", "case", device, entries or {}, "REMEDY", recording)


def timings(*medians, slowdown=None):
    queue = iter(medians)
    return lambda: Timing(samples if isinstance(samples := next(queue), tuple) else (samples,) * 3, slowdown)


def recorded(device, measure):
    """A gate whose baseline is what `measure` gives to a recording gate."""
    recorder = gate_with(device, recording=True)
    measure(recorder)
    m = recorder.measurement
    return gate_with(device, {m.key: Entry(m.value, 0, m.floor, m.unit, m.case_hash, "then")})


@pytest.fixture
def gate(h100):
    return recorded(h100, lambda gate: gate.latency("work", timings(100.0)))


@pytest.mark.parametrize(
    ("medians", "comparison"),
    [((111,), "same"), ((95,), "same"), ((80,), "faster"), ((130, 130, 101), "same"), ((120, 120, 120), "slower")],
)
def test_a_time_fails_only_if_it_is_slow_each_time_it_is_measured(gate, medians, comparison):
    finding = gate.latency("work", timings(*medians))
    assert gate.measurement.comparison == comparison
    assert bool(finding.failure) == (comparison == "slower")


def test_samples_on_both_sides_of_the_limit_are_inconclusive(gate):
    with pytest.raises(Inconclusive, match="too noisy"):
        gate.latency("work", timings(*[(100, 130, 150)] * 3))
    assert gate.measurement.comparison == "inconclusive"


def test_a_throttled_gpu_is_unfit_and_cannot_give_a_baseline(gate, h100):
    for any_gate in (gate, gate_with(h100, recording=True)):
        with pytest.raises(Unfit, match="power brake"):
            any_gate.latency("work", timings(200, 200, 200, slowdown="power brake"))


@pytest.mark.parametrize("samples", [(100, 100, math.nan), (0, 0, 0), (math.inf,) * 3])
def test_a_time_that_is_no_number_fails(gate, samples):
    assert "not a usable number" in gate.latency("work", timings(*[samples] * 3)).failure


def test_a_missing_or_outdated_entry_is_not_judged(gate, h100):
    with pytest.raises(NoBaseline, match=r"no baseline .* REMEDY"):
        gate_with(h100).latency("work", timings(100))
    with pytest.raises(NoBaseline, match="since changed"):
        gate.latency("other work", timings(100))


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

    assert time_calls([call, call], cpu).samples_us == pytest.approx([1000] * 7)
