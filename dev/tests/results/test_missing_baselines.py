"""Which entries apply to a device, and what becomes of a test that has none."""

import math
from dataclasses import replace

import pytest

from gpuconform.core.outcomes import BusyOrThrottled, CheckSkipped, Inconclusive, Verdict
from gpuconform.device.discovery import Device, Hardware
from gpuconform.measure.readings import ALLOCATOR, Timing
from gpuconform.report.terminal.verdict import verdict_lines
from gpuconform.results.baselines.gate import Gate
from gpuconform.results.baselines.lookup import DeviceBaselines
from gpuconform.results.baselines.storage import Baseline, Entry, Provenance, merge_into
from gpuconform.results.record import CheckRecord, RunRecord, exit_code_of

CARD = Device("cuda", Hardware("NVIDIA L40", None, 300), 0, "GPU-a")
SIBLING = replace(CARD, uuid="GPU-b")
CAPPED = replace(CARD, hardware=Hardware("NVIDIA L40", None, 250))
CPU, OTHER_CPU = (Device("cpu", Hardware(f"Xeon ({count} threads)")) for count in (2, 4))
STACK = {"torch": "2.11.0", "driver": "580.1", "transformers": "5.1"}


def steady(us):
    return lambda: Timing((us,) * 7)


@pytest.fixture
def store(tmp_path):
    """Store an entry of 100 µs."""

    def write(device, name="a", workload="toy", shipped=False, pinned=False, **fields):
        gate = Gate(workload, name, device, {}, "", recording=True)
        gate.latency("case", steady(100.0))
        entry = replace(Entry(100.0, 0.0, 12.0, "us", gate.measurement.case_hash, "then"), **fields)
        source = Provenance("1", 3, (device.uuid,) if device.uuid else (), STACK, shipped=shipped)
        card = device.uuid if pinned else None
        merge_into(tmp_path, Baseline(device.hardware, {gate.measurement.key: entry}, {"then": source}, card))

    return write


@pytest.fixture
def judge(tmp_path):
    """Make the record of a test that is eight times slower than that entry."""

    def record(device, measure=None, name="a", workload="toy", stack=None, named=False, required=False, **kind):
        baselines = DeviceBaselines([tmp_path], device, STACK | (stack or {}), named, required)
        gate = Gate(workload, name, device, baselines.expected, "REMEDY", False, why_missing=baselines.why_missing)
        try:
            reason = gate.latency("case", measure or steady(800.0), **kind).failure
            verdict = Verdict.FAILED if reason else Verdict.CONFORMS
        except CheckSkipped as skipped:
            verdict, reason = skipped.verdict, str(skipped)
        return CheckRecord(name, verdict, device.id, workload, reason=reason, measurement=gate.measurement)

    return record


def test_a_card_with_no_baseline_is_measured_and_green_and_told_what_one_would_add(store, judge):
    store(CAPPED, shipped=True)
    store(CPU)
    tests = (CheckRecord("values", Verdict.CONFORMS), judge(CARD), judge(CARD, name="b"))
    assert {(t.verdict, t.reason, t.measurement.value) for t in tests[1:]} == {
        ("not-applicable", "no baseline for NVIDIA L40, 300 W", 800)
    }
    run = RunRecord("1", "now", 1, "standard", 0, (CARD,), {}, "REFRESH", exit_code_of(t.verdict for t in tests), tests)
    (line,) = (line for line in verdict_lines(run) if "REFRESH" in line)
    assert (run.exit_code, "2 measurements" in line, "slowdown of 12%" in line) == (0, True, True)


@pytest.mark.parametrize(
    "problem", [BusyOrThrottled("hot"), Inconclusive("noisy"), MemoryError(), (), (1, 1, math.inf), (0,)]
)
def test_a_timing_that_nothing_rests_on_raises_no_alarm(store, judge, problem):
    def measure():
        if isinstance(problem, Exception):
            raise problem
        return Timing(problem)

    record = judge(CARD, measure)
    assert (record.verdict, record.reason, record.measurement) == ("not-applicable", judge(CARD).reason, None)
    if not isinstance(problem, MemoryError):
        store(CARD)
        assert judge(CARD, measure).verdict in ("unfit", "inconclusive", "failed")


def test_any_other_error_of_such_a_timing_is_still_one(judge):
    with pytest.raises(ZeroDivisionError):
        judge(CARD, lambda: 1 / 0)


@pytest.mark.parametrize("built_in", [True, False])
@pytest.mark.parametrize(
    ("then", "now", "pinned"), [(CAPPED, CARD, False), (OTHER_CPU, CPU, False), (SIBLING, CARD, True)]
)
def test_the_users_baseline_that_no_longer_matches_is_missed(store, judge, then, now, pinned, built_in):
    store(then, pinned=pinned)
    for name in ("a", "never recorded"):
        record = judge(now, name=name, built_in=built_in)
        assert (record.verdict, record.measurement.value) == ("no-baseline", 800)
        assert f"no baseline for {now.hardware}: yours are for {then.hardware}" in record.reason


def test_a_shipped_match_does_not_hide_that_the_users_own_entry_is_lost(store, judge):
    store(CARD, "built-in", shipped=True)
    store(CAPPED, "mine")
    assert judge(CARD, name="mine", built_in=False).verdict == "no-baseline"


def test_a_gpus_baseline_asks_nothing_of_the_cpu_and_other_json_is_no_baseline(store, judge, tmp_path):
    store(CARD)
    (tmp_path / "notes.json").write_text("{")
    assert judge(CPU).verdict == "not-applicable"


@pytest.mark.parametrize("device", [CARD, CPU])
def test_a_named_folder_must_match_and_a_required_baseline_must_be_whole(store, judge, device):
    assert judge(device, named=True).verdict == judge(device, required=True).verdict == "no-baseline"
    store(device, "another")
    assert judge(device, named=True).verdict == judge(device).verdict == "not-applicable"
    assert judge(device, required=True).verdict == "no-baseline"


@pytest.mark.parametrize(
    ("workload", "stack", "holds"),
    [
        ("toy", {}, True),
        ("toy", {"torch": "2.14.1"}, False),
        ("toy", {"transformers": "5.2", "driver": "590.1"}, True),
        ("vram", {"transformers": "5.2"}, False),
        ("vram", {"driver": "590.1"}, False),
        ("vram", {"driver": "580.9"}, True),
    ],
)
def test_shipped_entries_hold_on_their_own_stack_or_if_asked_for(store, judge, workload, stack, holds):
    store(CARD, workload=workload, shipped=True)
    record = judge(CARD, workload=workload, stack=stack)
    assert (record.verdict, "the shipped one is of" in record.reason) == (
        ("failed", False) if holds else ("not-applicable", True)
    )
    for asked in ("named", "required"):
        assert judge(CARD, workload=workload, stack=stack, **{asked: True}).verdict == "failed"
    store(CARD, workload=workload)
    assert judge(CARD, workload=workload, stack=stack).verdict == "failed"


@pytest.mark.parametrize("flaw", [{"case_hash": "earlier"}, {"tolerance": 900.0}, {"spread": 300.0}])
def test_an_outdated_or_loose_entry_passes_nothing(store, judge, flaw):
    store(CARD, shipped=True, **flaw)
    assert judge(CARD).verdict == "not-applicable"
    store(CARD, **flaw)
    assert judge(CARD).verdict == "no-baseline"


def test_a_transfer_is_held_only_to_what_the_user_measured_on_that_card(store, judge):
    store(CARD, shipped=True)
    assert judge(CARD, host_dependent=True).verdict == "not-applicable"
    store(CARD)
    assert judge(CARD, host_dependent=True).verdict == "failed"
    assert judge(SIBLING, host_dependent=True, required=True).verdict == "not-applicable"
    store(CARD, cards={"GPU-a": 80.0, "GPU-b": 120.0})
    verdicts = [judge(card, steady(us), host_dependent=True).verdict for card, us in ((CARD, 100), (SIBLING, 125))]
    assert verdicts == ["failed", "conforms"]


@pytest.mark.parametrize("reading", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("recording", [False, True])
def test_memory_that_is_no_number_fails(reading, recording):
    assert Gate("toy", "a", CARD, {}, "", recording).memory("case", reading, ALLOCATOR).failure
