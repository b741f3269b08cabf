"""Matching what an engine left in its buffers against the outcomes that WGSL allows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuconform.workloads.spiking.intervals.memory import BufferField, StateBatch, Writes, cell_keys, concatenated
from gpuconform.workloads.spiking.intervals.outcomes import Outcomes
from gpuconform.workloads.spiking.intervals.ranges import MIN_INT, Column, UnjudgeableError, wrapped
from gpuconform.workloads.spiking.intervals.reals import MIN_NORMAL

FP16_ROUNDOFF = 2.0**-11


class Violation(NamedTuple):
    """A value that no outcome allows. `launch` is an index into the batch of launches that were judged together."""

    launch: int
    text: str


@dataclass
class RangeStatistics:
    """How wide the ranges were. `loose` counts the normal floats stored whose range would admit an error of fp16."""

    share: float = 0.0
    thresholds: int = 0
    undecided: int = 0
    reals: Counter[BufferField] = field(default_factory=Counter)
    loose: Counter[BufferField] = field(default_factory=Counter)


class OutcomeMatcher:
    """Judges one launch from each of the states `before`. `got` and `cpu` hold the buffers that it may write."""

    def __init__(self, outcomes: Outcomes, before: StateBatch, got: StateBatch, cpu: StateBatch) -> None:
        self._outcomes, self._before, self._got, self._cpu = outcomes, before, got, cpu
        self._owners = np.concatenate(outcomes.owners)
        self._stores = {place: concatenated(parts) for place, parts in outcomes.stores.items()}
        self._selected = self._best_matching_outcomes()
        self._outcome_counts = np.bincount(self._owners[self._selected])
        self._explained: dict[BufferField, list[Column]] = {}

    def violations(self) -> Iterator[Violation]:
        """Yield the first violation in each field."""
        for place, writes in self._stores.items():
            yield from self._within(place, *writes.at(self._selected[writes.thread])[1:])
        for (place, operation), parts in self._outcomes.atomics.items():
            yield from self._accumulated(place, operation, concatenated(parts))
        for (place, counter), parts in self._outcomes.appended.items():
            yield from self._appended(place, counter, concatenated(parts))
        for buffer, values in self._got.states[0].items():
            for place in (BufferField(buffer, name) for name in values.dtype.names or (None,)):
                changed = self._changed(place, slice(None))
                for cells in self._explained.get(place, ()):
                    changed[cells] = False
                for cell in np.flatnonzero(changed)[:1]:
                    yield self._violation(
                        place, cell, f"but nothing may change it from {shown(self._before[place][cell])}"
                    )

    def add_to(self, statistics: RangeStatistics) -> None:
        """Add these launches' counts. A share is the fraction of the way from the CPU's value to the range's end.

        A flush to zero counts as no share.
        """
        statistics.thresholds += self._outcomes.thresholds
        statistics.undecided += self._outcomes.undecided
        for place, writes in self._stores.items():
            if writes.low.dtype.kind == "f":
                _, cells, low, high = writes.at(self._selected[writes.thread])
                got, cpu = (stack[place][cells].astype(np.float64) for stack in (self._got, self._cpu))
                moved = (np.abs(got - cpu) >= MIN_NORMAL) & (low <= cpu) & (cpu <= high)
                with np.errstate(all="ignore"):
                    shares = ((got - cpu) / (np.where(got > cpu, high, low) - cpu))[moved]
                statistics.share = max(statistics.share, float(shares[np.isfinite(shares)].max(initial=0)))
                normal = np.abs(cpu) >= MIN_NORMAL
                statistics.reals[place] += int(normal.sum())
                statistics.loose[place] += int((normal & (high - low > FP16_ROUNDOFF * np.abs(cpu))).sum())

    def _best_matching_outcomes(self) -> Column:
        """Select each thread's outcomes that explain all of its stores, or else those that explain the most."""
        penalty = np.zeros(len(self._owners), np.int64)
        for place, (outcome, cells, low, high) in self._stores.items():
            np.add.at(penalty, outcome[self._outside(place, cells, low, high)], 1)
            # What only another outcome stores to must be as it was: the fewer changes explained, the worse.
            np.subtract.at(penalty, outcome[self._changed(place, cells)], 1)
        best = np.full(self._owners.max(initial=0) + 1, np.iinfo(np.int64).max)
        np.minimum.at(best, self._owners, penalty)
        return penalty == best[self._owners]

    def _within(self, place: BufferField, cells: Column, low: Column, high: Column) -> Iterator[Violation]:
        self._explained.setdefault(place, []).append(cells)
        if len(outside := np.flatnonzero(self._outside(place, cells, low, high))):
            first = outside[cells[outside].argmin()]
            ends = [self._got[place].dtype.type(end[first]) for end in (low, high)]
            yield self._violation(place, cells[first], f"allowed [{ends[0]!s}, {ends[1]!s}]")

    def _accumulated(self, place: BufferField, operation: str, writes: Writes) -> Iterator[Violation]:
        """Check an atomic's result. Each thread adds between the least and the most of its selected outcomes."""
        if place in self._explained:
            raise UnjudgeableError(f"{place} is updated in two ways in one launch")
        combine, identity = (np.add, 0) if operation == "add" else (np.maximum, MIN_INT)
        writes, _ = _grouped(writes.at(self._selected[writes.thread]), combine, combine)
        writes, contributors = _grouped(writes._replace(thread=self._owners[writes.thread]), np.minimum, np.maximum)
        optional = contributors < self._outcome_counts[writes.thread]
        low, high = np.where(optional, np.minimum(writes.low, identity), writes.low), writes.high
        high = np.where(optional, np.maximum(high, identity), high)
        total, _ = _grouped(Writes(0 * writes.thread, writes.cell, low, high), combine, combine)
        start = self._before[place][total.cell].astype(np.int64)
        yield from self._within(place, total.cell, *wrapped(combine(start, total.low), combine(start, total.high)))

    def _appended(self, place: BufferField, counter: BufferField, writes: Writes) -> Iterator[Violation]:
        """Check a list whose slots an atomic counter hands out, so that its items may come in any order."""
        if self._before.count(counter.buffer) != 1 or np.any(writes.low != writes.high):
            raise UnjudgeableError(f"{place} must be a list of exact items, with one counter")
        writes, count = writes.at(self._selected[writes.thread]), self._before.count(place.buffer)
        for launch, (start, end) in enumerate(zip(self._before[counter], self._got[counter], strict=True)):
            own = writes.at(writes.cell == launch)
            candidates = Counter(zip(self._owners[own.thread].tolist(), own.low.tolist(), strict=True))
            required = Counter(
                item for (owner, item), times in candidates.items() if times == self._outcome_counts[owner]
            )
            cells = launch * count + np.arange(start, min(end, count))
            self._explained.setdefault(place, []).append(cells)
            got = Counter(self._got[place][cells].tolist())
            missing, extra = required - got, got - Counter(item for _, item in candidates)
            if missing or extra:
                text = f"lacks {sorted(missing)[:8]} and should not have {sorted(extra)[:8]}"
                yield Violation(launch, f"field {place}, indexes {start} up to {end}, in any order: {text}")

    def _outside(self, place: BufferField, cells: Column, low: Column, high: Column) -> Column:
        got = self._got[place][cells]
        return ~((low <= got) & (got <= high) & np.isfinite(got))

    def _changed(self, place: BufferField, cells: Column) -> Column:
        return self._got[place].view(np.int32)[cells] != self._before[place].view(np.int32)[cells]

    def _violation(self, place: BufferField, cell: int, allowed: str) -> Violation:
        launch, index = divmod(int(cell), self._before.count(place.buffer))
        return Violation(launch, f"field {place}, index {index}: got {shown(self._got[place][cell])}, {allowed}")


def shown(value: np.generic) -> str:
    return f"{value!s} (0x{value.view(np.uint32):08x})"


def _grouped(writes: Writes, lows: np.ufunc, highs: np.ufunc) -> tuple[Writes, Column]:
    """Reduce the writes to one for each thread and cell, and count how many went into each."""
    keys = cell_keys(writes.thread, writes.cell)
    order = np.argsort(keys, kind="stable")
    _, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    thread, cell, low, high = writes.at(order)
    return Writes(thread[starts], cell[starts], lows.reduceat(low, starts), highs.reduceat(high, starts)), counts
