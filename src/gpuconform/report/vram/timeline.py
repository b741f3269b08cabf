"""A job's predicted memory over time, by role."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from gpuconform.profile.section import Line, Timeline
from gpuconform.workloads.vram.command.card import MIB
from gpuconform.workloads.vram.command.estimate import Estimate
from gpuconform.workloads.vram.prediction.allocator import CachingAllocator
from gpuconform.workloads.vram.prediction.predict import Prediction, Role
from gpuconform.workloads.vram.prediction.trace import Allocation, Release

POINTS_PER_PHASE = 100

Snapshot = tuple[Counter[Role], int]
"""A snapshot has the requested bytes by role, and the reserved bytes."""


def timeline_of(title: str, estimate: Estimate, prediction: Prediction) -> Timeline:
    snapshots = [snapshot for phase in _snapshots_by_phase(prediction) for snapshot in _sampled(phase)]
    areas = [Line(role.value, [_mib(sizes[role]) for sizes, _ in snapshots]) for role in Role]
    lines = []
    if estimate.reserved_bytes is not None:
        lines.append(Line("reserved", [_mib(reserved) for _, reserved in snapshots], dashed=True))
    gap: list[float | None] = [None] * (POINTS_PER_PHASE - 1)
    if ends := [_mib(phase.measured.requested_bytes) for phase in estimate.phases if phase.measured]:
        lines.append(Line("requested, as measured", [value for end in ends for value in (*gap, end)]))
    return Timeline(title, list(prediction.phases), areas, lines)


def _snapshots_by_phase(prediction: Prediction) -> Iterator[list[Snapshot]]:
    allocator, sizes = CachingAllocator(), Counter[Role]()
    snapshots = [(sizes.copy(), 0)]
    for event in prediction.events:
        if isinstance(event, Allocation):
            allocator.allocate(event)
            sizes[prediction.roles[event]] += event.size_bytes
        elif isinstance(event, Release):
            allocator.release(event.allocation)
            sizes[prediction.roles[event.allocation]] -= event.allocation.size_bytes
        else:
            yield snapshots
            snapshots = []
        snapshots.append((sizes.copy(), allocator.reserved_bytes))


def _sampled(snapshots: list[Snapshot]) -> list[Snapshot]:
    """Return the highest snapshot of each interval, so that no peak is lost, and then the phase's end."""
    starts = [len(snapshots) * point // (POINTS_PER_PHASE - 1) for point in range(POINTS_PER_PHASE)]
    intervals = (snapshots[start : max(end, start + 1)] for start, end in pairwise(starts))
    return [*(max(interval, key=lambda snapshot: snapshot[0].total()) for interval in intervals), snapshots[-1]]


def _mib(size_bytes: int) -> float:
    return round(size_bytes / MIB, 3)
