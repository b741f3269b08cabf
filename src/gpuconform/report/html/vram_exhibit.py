"""A job's predicted memory for the HTML page."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from gpuconform.report.html.profile_exhibit import Exhibit, Line, Statement, Timeline
from gpuconform.report.terminal.vram_estimate import conclusions, formula_conclusions, title
from gpuconform.workloads.vram.command.card import MIB
from gpuconform.workloads.vram.command.estimate import Estimate
from gpuconform.workloads.vram.prediction.allocator import CachingAllocator
from gpuconform.workloads.vram.prediction.predict import Prediction, Role
from gpuconform.workloads.vram.prediction.trace import Allocation, Release

POINTS_A_PHASE, LISTED_GAPS = 100, 4

Moment = tuple[Counter[Role], int]
"""What is requested by role, and what is reserved."""


def exhibit_of(estimate: Estimate, prediction: Prediction) -> Exhibit:
    statements = [Statement(*said) for said in (*conclusions(estimate), *formula_conclusions(estimate))]
    timeline = timeline_of(estimate, prediction)
    return Exhibit(timeline.title, [*statements, *_largest_gaps(estimate)], [], timelines=[timeline])


def _largest_gaps(estimate: Estimate) -> Iterator[Statement]:
    if not (gaps := estimate.formulas):
        return
    for name in gaps.formulas:
        errors = [(saved.counts[name].size_bytes - saved.size_bytes, saved) for saved in gaps.tensors]
        listed = [
            f"{saved.tensor}: {saved.counts[name].verdict} ({error / MIB:+,.1f} MiB)"
            for error, saved in sorted(errors, key=lambda pair: -abs(pair[0]))[:LISTED_GAPS]
            if error
        ]
        if listed:
            yield Statement(f"{name}, largest errors in a layer", "; ".join(listed) + ".")


def timeline_of(estimate: Estimate, prediction: Prediction) -> Timeline:
    moments = [moment for phase in _moments_by_phase(prediction) for moment in _sampled(phase)]
    areas = [Line(role.value, [_mib(sizes[role]) for sizes, _ in moments]) for role in Role]
    lines = []
    if estimate.reserved_bytes is not None:
        lines.append(Line("reserved", [_mib(reserved) for _, reserved in moments], dashed=True))
    gap: list[float | None] = [None] * (POINTS_A_PHASE - 1)
    if ends := [_mib(phase.measured.requested_bytes) for phase in estimate.phases if phase.measured]:
        lines.append(Line("requested, as measured", [value for end in ends for value in (*gap, end)]))
    return Timeline(f"{title(estimate)}, predicted for {estimate.predicted_for}", list(prediction.phases), areas, lines)


def _moments_by_phase(prediction: Prediction) -> Iterator[list[Moment]]:
    allocator, sizes = CachingAllocator(), Counter[Role]()
    moments = [(sizes.copy(), 0)]
    for event in prediction.events:
        if isinstance(event, Allocation):
            allocator.allocate(event)
            sizes[prediction.roles[event]] += event.size_bytes
        elif isinstance(event, Release):
            allocator.release(event.allocation)
            sizes[prediction.roles[event.allocation]] -= event.allocation.size_bytes
        else:
            yield moments
            moments = []
        moments.append((sizes.copy(), allocator.reserved_bytes))


def _sampled(moments: list[Moment]) -> list[Moment]:
    """The highest of each stretch, so that no peak is lost, and then the phase's end."""
    starts = [len(moments) * point // (POINTS_A_PHASE - 1) for point in range(POINTS_A_PHASE)]
    stretches = (moments[start : max(end, start + 1)] for start, end in pairwise(starts))
    return [*(max(stretch, key=lambda moment: moment[0].total()) for stretch in stretches), moments[-1]]


def _mib(size_bytes: int) -> float:
    return round(size_bytes / MIB, 3)
