"""Finds the tensors by which two traces of allocations differ."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuconform.workloads.vram.prediction.trace import Allocation, Event, Release

MAX_NAMED = 4


class LiveTensor(NamedTuple):
    """A tensor that is allocated. `description` leaves out the module, which only a prediction knows."""

    size_bytes: int
    description: str
    phase: str
    module: str


def by_phase(events: Sequence[Event]) -> dict[str, list[Allocation | Release]]:
    phases, changes = {}, list[Allocation | Release]()
    for event in events:
        if isinstance(event, str):
            phases[event], changes = changes, []
        else:
            changes.append(event)
    return phases


def held_in(events: Sequence[Event], phase: str, at_peak: bool = False) -> list[LiveTensor]:
    """Lists the tensors that are allocated at the phase's end, or at the first moment of its peak."""
    held: dict[Allocation, str] = {}
    for name, changes in by_phase(events).items():
        if name == phase and at_peak:
            totals = list(itertools.accumulate(map(signed_bytes, changes), initial=0))
            changes = changes[: totals.index(max(totals))]
        for change in changes:
            if isinstance(change, Allocation):
                held[change] = name
            else:
                del held[change.allocation]
        if name == phase:
            break
    return [LiveTensor(one.size_bytes, str(replace(one, module="")), made, one.module) for one, made in held.items()]


def first_mismatches(found: Sequence[Event], expected: Sequence[Event]) -> dict[str, str]:
    """Describes, for each phase, the first allocation whose size is not the expected one."""
    first, wanted = {}, by_phase(expected)
    for phase, changes in by_phase(found).items():
        made = ([one for one in some if isinstance(one, Allocation)] for some in (changes, wanted[phase]))
        for position, pair in enumerate(itertools.zip_longest(*made)):
            if not all(pair) or pair[0].size_bytes != pair[1].size_bytes:
                seen, due = (f"{one.size_bytes:,} bytes, {one}" if one else "none" for one in pair)
                first[phase] = f"allocation {position} is {seen}; predicted: {due}"
                break
    return first


def signed_bytes(change: Allocation | Release) -> int:
    return change.size_bytes if isinstance(change, Allocation) else -change.allocation.size_bytes


def difference(found: list[LiveTensor], expected: list[LiveTensor]) -> str:
    """Tensors are paired by size, and first with those that were made in the same phase and in the same way."""
    keys: tuple[Callable[[LiveTensor], object], ...] = (
        lambda one: (one.size_bytes, one.phase, one.description),
        lambda one: (one.size_bytes, one.description),
        lambda one: (one.size_bytes, one.phase),
        lambda one: one.size_bytes,
    )
    for key in keys:
        found, expected = list(_unpaired(found, expected, key)), list(_unpaired(expected, found, key))
    return "; ".join(
        f"{word}: {describe_tensors(some)}" for word, some in (("extra", found), ("missing", expected)) if some
    )


def describe_tensors(tensors: list[LiveTensor]) -> str:
    """Names the kinds of tensor that take the most memory, each by its first member."""
    kinds: dict[tuple[int, str], list[LiveTensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.size_bytes, tensor.description), []).append(tensor)
    ordered = sorted(kinds.values(), key=lambda kind: -len(kind) * kind[0].size_bytes)
    words = [
        f"{len(kind)} × {size_bytes:,} bytes, {description}{module and f' in {module}'} ({phase})"
        for kind in ordered[:MAX_NAMED]
        for size_bytes, description, phase, module in kind[:1]
    ]
    more = sum(map(len, ordered[MAX_NAMED:]))
    return " | ".join(words + [f"{more} more"] * bool(more))


def _unpaired(
    these: list[LiveTensor], those: list[LiveTensor], key: Callable[[LiveTensor], object]
) -> Iterator[LiveTensor]:
    partners = Counter(map(key, those))
    for one in these:
        partners[key(one)] -= 1
        if partners[key(one)] < 0:
            yield one
