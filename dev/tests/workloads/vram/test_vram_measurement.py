"""Measuring a job, judging it against its prediction, and the workloads' peaks."""

import contextlib
import math
import os
from dataclasses import replace

import pytest
import torch

from gpuconform.built_in import our_convolutions
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import BusyOrThrottled, Inconclusive, NotApplicable
from gpuconform.kernels.conv.algorithm import ConvAlgorithm
from gpuconform.measure import allocations
from gpuconform.measure.usage import Usage, usage_of
from gpuconform.operators.conv2d.probe_cases import ALIGNED
from gpuconform.workloads import conv_workspace
from gpuconform.workloads.vram import measurement
from gpuconform.workloads.vram.job import BUILT_IN, Attention, Optimizer, Precision
from gpuconform.workloads.vram.measurement import JobMeasurement, MeasuredPhase
from gpuconform.workloads.vram.prediction.predict import replay
from gpuconform.workloads.vram.prediction.trace import Allocation, Release
from gpuconform.workloads.vram.validation import judgement, runs
from gpuconform.workloads.vram.validation.differences import first_mismatches
from gpuconform.workloads.vram.validation.jobs import jobs
from gpuconform.workloads.vram.validation.judgement import MemoryPair

MIB, GIB = 2**20, 2**30


def trace(workspace=32 * MIB, kept=(), transient=()):
    spikes = [Allocation(size, "spike") for size in transient]
    forward = [Allocation(GIB, "mm"), *(Allocation(size, "clone") for size in kept), *spikes, *map(Release, spikes)]
    return Allocation(workspace, "workspace"), "libraries", Allocation(GIB, "empty"), "load", *forward, "forward 1"


def paired(**changes):
    run = replay(trace(**changes))
    phases = {n: MeasuredPhase(p.requested_bytes, p.peak_bytes, p.reserved_bytes, None) for n, p in run.phases.items()}
    return MemoryPair(JobMeasurement(phases, None, run.events), replay(trace()), exact=False)


def with_three_holes(wanted, addresses, reserved_mib):
    """A tensor takes one of three equal holes. If that is in the `wanted` segment, the last needs a fourth."""
    wholes, parts = ([Allocation(size * MIB, "empty") for _ in range(3)] for size in (100, 60))
    filled = [event for whole, part in zip(wholes, parts, strict=True) for event in (whole, Release(whole), part)]
    events = *filled, Allocation(40 * MIB, "empty"), Release(parts[wanted]), Allocation(100 * MIB, "empty"), "load"
    segments = tuple(allocations.Segment(address * GIB, 100 * MIB) for address in addresses)
    measured = JobMeasurement({"load": MeasuredPhase(0, 0, reserved_mib * MIB, None)}, None, events, segments=segments)
    return MemoryPair(measured, replay(events), exact=False)


def stepping(*readings):
    """Makes a measurement from the (reserved, NVML) bytes after each update."""
    return JobMeasurement({f"update {n}": MeasuredPhase(0, 0, *two) for n, two in enumerate(readings, 1)}, 5)


def test_the_jobs_cover_every_model_and_setting_and_the_standard_level_every_model(h100):
    chosen = jobs(h100, Level.DEEP)
    assert len({job.id for job in chosen}) == len(chosen) >= 30
    kinds = {word.rstrip("0123456789") for job in chosen for word in job.techniques}
    assert kinds == {"generate", "awq", "bnb", "lora", "checkpointing", "fsdp", "tp"}
    assert {job.optimizer for job in chosen} == set(Optimizer)
    chosen, optimizers = [job for job in chosen if not job.techniques], set(Optimizer) - {Optimizer.ADAMW_8BIT}
    assert {(job.model, job.trains) for job in chosen} == {(m, trains) for m in BUILT_IN for trains in (True, False)}
    assert {(job.model, job.attention) for job in chosen} == {(m, how) for m in BUILT_IN for how in Attention}
    assert {(job.precision, job.optimizer) for job in chosen} == {(p, o) for p in Precision for o in optimizers}
    assert [job.model for job in jobs(h100, Level.STANDARD)] == list(BUILT_IN)


def test_a_boundary_may_be_off_by_1_mib_and_by_the_workspaces():
    assert judgement.boundaries_as_predicted(paired(workspace=8 * MIB, kept=[MIB])).failure is None
    failure = judgement.boundaries_as_predicted(paired(kept=[MIB + 1])).failure
    assert "after forward 1, +1,048,577 bytes" in failure
    assert failure.endswith("extra: 1 × 1,048,577 bytes, clone (forward 1)")
    assert judgement.boundaries_as_predicted(replace(paired(kept=[1]), exact=True)).failure


@pytest.mark.parametrize(
    ("judge", "within", "beyond"), [(judgement.peak_as_predicted, 10, 11), (judgement.reserved_as_predicted, 40, 42)]
)
def test_a_transient_tensor_is_named_once_it_exceeds_the_bound(judge, within, beyond):
    assert judge(paired(transient=[within * MIB])).failure is None
    failure = judge(paired(transient=[beyond * MIB])).failure
    assert "in forward 1" in failure
    assert f"extra: 1 × {beyond * MIB:,} bytes, spike" in failure


def test_using_less_than_predicted_fails_too():
    pair = replace(paired(), predicted=replay(trace(kept=[GIB])))
    for judge in (judgement.boundaries_as_predicted, judgement.peak_as_predicted, judgement.reserved_as_predicted):
        assert "missing: 1 × 1,073,741,824 bytes, clone" in judge(pair).failure


@pytest.mark.parametrize(
    ("addresses", "reserved_mib", "conforms"),
    [((3, 2, 1), 300, True), ((2, 1, 3), 400, True), ((3, 2, 1), 400, False), ((2, 1, 3), 500, False)],
)
def test_reserved_memory_is_held_to_the_addresses_that_the_run_was_given(addresses, reserved_mib, conforms):
    pair = with_three_holes(wanted=1, addresses=addresses, reserved_mib=reserved_mib)
    assert (judgement.reserved_as_predicted(pair).failure is None) == conforms


def test_reserved_memory_may_follow_the_age_of_segments():
    pair = with_three_holes(wanted=0, addresses=(3, 2, 1), reserved_mib=400)
    assert pair.predicted.reserved_bytes == 300 * MIB
    assert judgement.reserved_as_predicted(pair).failure is None


@pytest.mark.parametrize("field", range(4))
@pytest.mark.parametrize("reading", [math.nan, math.inf, -math.inf])
def test_a_reading_that_is_not_finite_gives_no_answer(field, reading):
    with pytest.raises(Inconclusive, match="not a number of bytes"):
        MeasuredPhase(*(reading if position == field else 1 for position in range(4)))


@pytest.mark.parametrize("reading", [math.nan, math.inf])
def test_a_usage_that_is_not_finite_fails(reading):
    usage = Usage(reading, reading, [])
    assert usage.keeps("", 0).failure
    assert usage.peaks_within("", GIB).failure


def test_a_meter_that_counts_nothing_passes_no_check(h100, monkeypatch):
    with pytest.raises(Inconclusive, match="nothing held"):
        judgement.no_growth(stepping((10, 15), (10, 15), (10, 15)))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: torch.zeros(1))
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda: {"requested_bytes.all.current": 0})
    with pytest.raises(Inconclusive, match="PYTORCH_NO_CUDA_MEMORY_CACHING"), allocations.track_allocations(h100):
        pass


def test_the_first_allocation_that_differs_is_found():
    assert first_mismatches(trace(kept=[4]), trace()) == {
        "forward 1": "allocation 1 is 4 bytes, clone; predicted: none"
    }


def test_growth_outside_the_allocator_is_told_from_a_new_segment_and_from_warming_up():
    assert judgement.no_hidden_growth(stepping((10, 12), (10, 15), (30, 35))).failure is None
    assert "after update 3, +2 bytes" in judgement.no_hidden_growth(stepping((10, 15), (10, 15), (10, 17))).failure
    with pytest.raises(ValueError, match="more than 2 steps"):
        judgement.no_growth(stepping((10, 15), (10, 15)))


def test_nvml_gives_no_answer_if_unread_or_disturbed():
    with pytest.raises(Inconclusive):
        judgement.driver_bytes(stepping((10, None)))
    with pytest.raises(BusyOrThrottled, match="freed some"):
        judgement.driver_bytes(stepping((10, 9)))
    with pytest.raises(BusyOrThrottled, match="moved"):
        judgement.context_bytes(replace(stepping((10, 15)), disturbance=BusyOrThrottled("moved")))


def test_an_update_that_the_scaler_skips_is_an_error(cpu, monkeypatch):
    monkeypatch.setattr(
        torch.GradScaler, "scale", lambda self, loss, scale=torch.GradScaler.scale: scale(self, loss) / 0
    )
    with pytest.raises(FloatingPointError, match="skipped 2 of 2 updates"):
        measurement.measure(jobs(cpu, Level.STANDARD)[0], cpu)


def test_jobs_go_on_in_another_process_after_one_that_leaves_something(h100, monkeypatch):
    processes, cleanings = [], iter([True, True, False, True, RuntimeError("illegal address"), True, True])

    def in_process(environment, function, *arguments):
        processes.append(environment)
        return function(*arguments)

    def release():
        if isinstance(outcome := next(cleanings), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(measurement, "in_fresh_process_with", in_process)
    monkeypatch.setattr(measurement, "release_everything", release)
    monkeypatch.setattr(measurement, "_attempt", lambda job, *_: (job, len(processes)))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    assert measurement.measure_all("abcd", h100, loading="eager") == [("a", 1), ("b", 1), ("c", 2), ("d", 3)]
    assert (processes[0]["CUDA_MODULE_LOADING"], processes[0]["PYTORCH_ALLOC_CONF"]) == ("EAGER", None)


@pytest.mark.parametrize(
    ("free", "total", "outcome"), [(3, 4, NotApplicable), (3, 80, BusyOrThrottled), (5, 80, type(None))]
)
def test_a_job_that_does_not_fit_gets_both_figures(h100, monkeypatch, free, total, outcome):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GIB, total * GIB))
    problem = runs.shortage_for(jobs(h100, Level.DEEP)[0], replay(trace()), h100)
    assert type(problem) is outcome
    assert problem is None or f"needs 4.0 GiB, and 3.0 of {total}.0 are free" in str(problem)


def test_the_allocators_history_is_read_with_the_innermost_frame_outside_torch():
    frames = [
        {"filename": torch.nn.functional.__file__, "line": 1, "name": "linear"},
        {"filename": "/models/modeling_phi.py", "line": 7, "name": "forward"},
    ]
    entries = [("segment_alloc", frames), ("alloc", frames), ("free_requested", []), ("free_completed", [])]
    history = [{"action": action, "addr": 1, "size": 8, "frames": of} for action, of in entries]
    assert allocations.events_in(history) == [(1, 8, "forward at modeling_phi.py:7"), (1, -8, "")]
    assert allocations.segments_in(history) == ((1, 8),)


def test_a_call_that_holds_too_much_is_explained(cpu):
    with allocations.track_allocations(cpu) as tracker:
        _, usage = usage_of(lambda: torch.ones(100)[:10].half(), tracker)
    assert (usage.keeps("", 20).failure, usage.peaks_within("", 420).failure) == (None, None)
    assert usage.keeps("", 0).failure.endswith("(+20): 1 × 20 bytes, float16 [10] from _to_copy")
    assert "400 bytes, float32 [100] from ones" in usage.peaks_within("", 419).failure


@pytest.mark.parametrize(("declared_bytes", "conforms"), [(4000, True), (3999, False)])
def test_a_convolution_is_held_to_its_declaration(cpu, declared_bytes, conforms):
    class Implementation:
        def workspace_bytes(self, case):
            return declared_bytes

        def on_cpu(self, inputs):
            with contextlib.nullcontext(torch.empty(1000)):
                return torch.empty(inputs.case.out_shape)

    subject = replace(our_convolutions(cpu, Level.STANDARD)[0], function=ConvAlgorithm(Implementation()))
    assert [not finding.failure for finding in conv_workspace.within_workspace(subject, ALIGNED, cpu)] == [
        True,
        conforms,
    ]
