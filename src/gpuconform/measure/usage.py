"""Checking the memory of one call against what its workload declares."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from gpuconform.core.finding import Finding
from gpuconform.measure.allocations import AllocationTracker, AllocatorEvent

T = TypeVar("T")

MAX_NAMED = 4


@dataclass(frozen=True)
class Usage:
    """The bytes that a call added to those held before it: at its end, and at its peak."""

    kept_bytes: int
    peak_bytes: int
    changes: list[AllocatorEvent]

    def keeps(self, check: str, expected_bytes: int) -> Finding:
        if self.kept_bytes == expected_bytes:
            return Finding(check)
        seen = f"{self.kept_bytes:,} bytes are kept, expected {expected_bytes:,}"
        return Finding(check, failure=f"{seen} ({self.kept_bytes - expected_bytes:+,}): {_held_after(self.changes)}")

    def peaks_within(self, check: str, limit_bytes: int) -> Finding:
        """Check the peak. A pass reports no share: many limits are met to the byte, and would hide the worst error."""
        if self.peak_bytes <= limit_bytes:
            return Finding(check)
        share = self.peak_bytes / limit_bytes if limit_bytes else None
        totals = list(itertools.accumulate((change.size_bytes for change in self.changes), initial=0))
        held = _held_after(self.changes[: totals.index(max(totals))])
        return Finding(check, share, f"a peak of {self.peak_bytes:,} bytes, over the limit of {limit_bytes:,}: {held}")


def usage_of(call: Callable[[], T], tracker: AllocationTracker) -> tuple[T, Usage]:
    """Make the call, and return its result and its memory. The result counts as kept."""
    before = tracker.snapshot().requested_bytes
    result = call()
    snapshot = tracker.snapshot()
    return result, Usage(snapshot.requested_bytes - before, snapshot.peak_bytes - before, snapshot.changes)


def _held_after(changes: list[AllocatorEvent]) -> str:
    last = {change.key: change for change in changes}
    kinds = Counter((change.size_bytes, change.origin) for change in last.values() if change.size_bytes > 0)
    largest = sorted(kinds.items(), key=lambda kind: -kind[1] * kind[0][0])[:MAX_NAMED]
    return " | ".join(f"{count} × {size:,} bytes, {origin}" for (size, origin), count in largest) or "no new tensor"
