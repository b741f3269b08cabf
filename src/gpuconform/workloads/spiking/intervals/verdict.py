"""Holding what an engine left in its buffers against the outcomes that are allowed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuconform.workloads.spiking.intervals.memory import Place, Stack, Writes, joined, paired
from gpuconform.workloads.spiking.intervals.outcomes import Outcomes
from gpuconform.workloads.spiking.intervals.ranges import MIN_INT, Column, UnjudgeableError, wrapped
from gpuconform.workloads.spiking.intervals.reals import MIN_NORMAL

HALF_PRECISION = 2.0**-11


class Miss(NamedTuple):
    """`launch` is its place among those that were judged together."""

    launch: int
    text: str


@dataclass
class Tally:
    """`loose` counts the stored reals whose range is so wide that half precision would fit. Zeros are left out."""

    share: float = 0.0
    thresholds: int = 0
    undecided: int = 0
    reals: Counter[Place] = field(default_factory=Counter)
    loose: Counter[Place] = field(default_factory=Counter)


class Verdict:
    """Of one launch from each of the states `before`. `got` and `cpu` hold the buffers that it may write."""

    def __init__(self, outcomes: Outcomes, before: Stack, got: Stack, cpu: Stack) -> None:
        self._outcomes, self._before, self._got, self._cpu = outcomes, before, got, cpu
        self._owners = np.concatenate(outcomes.owners)
        self._stores = {place: joined(parts) for place, parts in outcomes.stores.items()}
        self._taken = self._best_outcomes()
        self._rivals = np.bincount(self._owners[self._taken])
        self._explained: dict[Place, list[Column]] = {}

    def misses(self) -> Iterator[Miss]:
        """The first of each field."""
        for place, writes in self._stores.items():
            yield from self._within(place, *writes.at(self._taken[writes.thread])[1:])
        for (place, operation), parts in self._outcomes.atomics.items():
            yield from self._accumulated(place, operation, joined(parts))
        for (place, counter), parts in self._outcomes.appended.items():
            yield from self._listed(place, counter, joined(parts))
        for buffer, values in self._got.states[0].items():
            for place in (Place(buffer, name) for name in values.dtype.names or (None,)):
                changed = self._changed(place, slice(None))
                for cells in self._explained.get(place, ()):
                    changed[cells] = False
                for cell in np.flatnonzero(changed)[:1]:
                    yield self._miss(place, cell, f"but nothing may change it from {shown(self._before[place][cell])}")

    def add_to(self, tally: Tally) -> None:
        """The share is of the way from the CPU's value to the range's end on that side. A flush counts as none."""
        tally.thresholds += self._outcomes.thresholds
        tally.undecided += self._outcomes.undecided
        for place, writes in self._stores.items():
            if writes.low.dtype.kind == "f":
                _, cells, low, high = writes.at(self._taken[writes.thread])
                got, cpu = (stack[place][cells].astype(np.float64) for stack in (self._got, self._cpu))
                moved = (np.abs(got - cpu) >= MIN_NORMAL) & (low <= cpu) & (cpu <= high)
                with np.errstate(all="ignore"):
                    shares = ((got - cpu) / (np.where(got > cpu, high, low) - cpu))[moved]
                tally.share = max(tally.share, float(shares[np.isfinite(shares)].max(initial=0)))
                normal = np.abs(cpu) >= MIN_NORMAL
                tally.reals[place] += int(normal.sum())
                tally.loose[place] += int((normal & (high - low > HALF_PRECISION * np.abs(cpu))).sum())

    def _best_outcomes(self) -> Column:
        """A thread's outcomes that explain all of its stores, or else the one that explains the most."""
        faults = np.zeros(len(self._owners), np.int64)
        for place, (outcome, cells, low, high) in self._stores.items():
            np.add.at(faults, outcome[self._outside(place, cells, low, high)], 1)
            # What only another outcome stores to must be as it was: the fewer changes explained, the worse.
            np.subtract.at(faults, outcome[self._changed(place, cells)], 1)
        least = np.full(self._owners.max(initial=0) + 1, np.iinfo(np.int64).max)
        np.minimum.at(least, self._owners, faults)
        return faults == least[self._owners]

    def _within(self, place: Place, cells: Column, low: Column, high: Column) -> Iterator[Miss]:
        self._explained.setdefault(place, []).append(cells)
        if len(outside := np.flatnonzero(self._outside(place, cells, low, high))):
            first = outside[cells[outside].argmin()]
            ends = [self._got[place].dtype.type(end[first]) for end in (low, high)]
            yield self._miss(place, cells[first], f"allowed [{ends[0]!s}, {ends[1]!s}]")

    def _accumulated(self, place: Place, operation: str, writes: Writes) -> Iterator[Miss]:
        """Each thread gives between the least and the most that any of its fitting outcomes does."""
        if place in self._explained:
            raise UnjudgeableError(f"{place} is updated in two ways in one launch")
        combine, nothing = (np.add, 0) if operation == "add" else (np.maximum, MIN_INT)
        writes, _ = _grouped(writes.at(self._taken[writes.thread]), combine, combine)
        writes, givers = _grouped(writes._replace(thread=self._owners[writes.thread]), np.minimum, np.maximum)
        optional = givers < self._rivals[writes.thread]
        low, high = np.where(optional, np.minimum(writes.low, nothing), writes.low), writes.high
        high = np.where(optional, np.maximum(high, nothing), high)
        total, _ = _grouped(Writes(0 * writes.thread, writes.cell, low, high), combine, combine)
        start = self._before[place][total.cell].astype(np.int64)
        yield from self._within(place, total.cell, *wrapped(combine(start, total.low), combine(start, total.high)))

    def _listed(self, place: Place, counter: Place, writes: Writes) -> Iterator[Miss]:
        """Items put at the places that a counter deals out may come in any order."""
        if self._before.count(counter.buffer) != 1 or np.any(writes.low != writes.high):
            raise UnjudgeableError(f"{place} must be a list of exact items, with one counter")
        writes, count = writes.at(self._taken[writes.thread]), self._before.count(place.buffer)
        for launch, (start, end) in enumerate(zip(self._before[counter], self._got[counter], strict=True)):
            own = writes.at(writes.cell == launch)
            offers = Counter(zip(self._owners[own.thread].tolist(), own.low.tolist(), strict=True))
            due = Counter(item for (owner, item), times in offers.items() if times == self._rivals[owner])
            cells = launch * count + np.arange(start, min(end, count))
            self._explained.setdefault(place, []).append(cells)
            got = Counter(self._got[place][cells].tolist())
            missing, foreign = due - got, got - Counter(item for _, item in offers)
            if missing or foreign:
                text = f"lacks {sorted(missing)[:8]} and should not have {sorted(foreign)[:8]}"
                yield Miss(launch, f"field {place}, indexes {start} up to {end}, in any order: {text}")

    def _outside(self, place: Place, cells: Column, low: Column, high: Column) -> Column:
        got = self._got[place][cells]
        return ~((low <= got) & (got <= high) & np.isfinite(got))

    def _changed(self, place: Place, cells: Column) -> Column:
        return self._got[place].view(np.int32)[cells] != self._before[place].view(np.int32)[cells]

    def _miss(self, place: Place, cell: int, allowed: str) -> Miss:
        launch, index = divmod(int(cell), self._before.count(place.buffer))
        return Miss(launch, f"field {place}, index {index}: got {shown(self._got[place][cell])}, {allowed}")


def shown(value: np.generic) -> str:
    return f"{value!s} (0x{value.view(np.uint32):08x})"


def _grouped(writes: Writes, lows: np.ufunc, highs: np.ufunc) -> tuple[Writes, Column]:
    """One write for each thread and cell, and of how many it was made."""
    keys = paired(writes.thread, writes.cell)
    order = np.argsort(keys, kind="stable")
    _, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    thread, cell, low, high = writes.at(order)
    return Writes(thread[starts], cell[starts], lows.reduceat(low, starts), highs.reduceat(high, starts)), counts
