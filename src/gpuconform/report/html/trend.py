"""What the runs show together: each card's series, the nights on which they changed, and since when a test fails."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from gpuconform.core.outcomes import Verdict
from gpuconform.device.discovery import Device
from gpuconform.report.html.history import Night, Quantity
from gpuconform.report.html.trend_steps import MIN_LEVEL, find_levels
from gpuconform.report.notes import kernel_change
from gpuconform.results.record import Unit

MIN_TIME_STEP = 0.02


@dataclass
class Stretch:
    """A part of a series with one case on one hardware. `nights` index the history, and `levels` this stretch."""

    quantity: Quantity
    device: Device
    nights: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    limits: list[float] = field(default_factory=list)
    kernels: list[tuple[str, ...]] = field(default_factory=list)
    levels: Sequence[tuple[int, int]] = ()

    def median(self, level: tuple[int, int]) -> float:
        return float(np.median(self.values[slice(*level)]))


@dataclass(eq=False)
class Series:
    """One measurement on one card. Nothing is compared across two stretches."""

    card: str
    key: str
    unit: Unit
    stretches: list[Stretch] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """`night` is the first at the new level, and `earlier` the last at the old. `kernels` differ between the two."""

    series: Series
    earlier: int
    night: int
    before: float
    after: float
    lasts: bool
    kernels: list[tuple[str, str]]

    @property
    def worse(self) -> bool:
        return self.after > self.before

    @property
    def size(self) -> float:
        return abs(self.after - self.before) / max(abs(self.after), abs(self.before))


@dataclass(frozen=True)
class Event:
    """The steps of one night, worse before better and large before small, and what else changed then."""

    earlier: Night
    night: Night
    causes: tuple[str, ...]
    steps: list[Step]


@dataclass(frozen=True)
class Onset:
    """The first of an unbroken row of failures. `passed` is the last night before it, if the test ever passed."""

    first: int
    passed: int | None


class Trends:
    """The series of a history and their steps. `events` are newest first."""

    def __init__(self, history: Sequence[Night]) -> None:
        self.history = history
        self.series = _series(history) if len(history) > 1 else []
        stretches = [stretch for series in self.series for stretch in series.stretches]
        self.long_enough = any(len(stretch.values) >= 2 * MIN_LEVEL for stretch in stretches)
        _find_levels(stretches)
        self.steps = [step for series in self.series for step in _steps(series)]
        by_night: dict[tuple[int, int], list[Step]] = defaultdict(list)
        for step in sorted(self.steps, key=lambda step: (not step.worse, -step.size)):
            by_night[step.night, step.earlier].append(step)
        self.events = [
            Event(history[earlier], history[night], self.causes(earlier, night), steps)
            for (night, earlier), steps in sorted(by_night.items(), reverse=True)
        ]

    def causes(self, earlier: int, later: int) -> tuple[str, ...]:
        """What differs in the stack, and in the hardware of the cards that both nights have."""
        old, new = self.history[earlier], self.history[later]
        versions = [(name, old.stack.get(name, "none"), new.stack.get(name, "none")) for name in new.stack | old.stack]
        hardware = [
            (card.device.id, str(old.cards[name].device.hardware), str(card.device.hardware))
            for name, card in new.cards.items()
            if name in old.cards
        ]
        return tuple(f"{name} {was} → {now}" for name, was, now in versions + hardware if was != now)

    def previous(self, night: int) -> int | None:
        """The last run before it on any of the same cards. Another host's stack is no earlier state of this one."""
        cards = self.history[night].cards.keys()
        return next((n for n in reversed(range(night)) if not cards.isdisjoint(self.history[n].cards)), None)

    def stack_changes(self) -> dict[int, tuple[str, ...]]:
        pairs = ((self.previous(night), night) for night in range(len(self.history)))
        return {night: causes for old, night in pairs if old is not None and (causes := self.causes(old, night))}

    def absent(self) -> list[tuple[Night, list[str]]]:
        """The cards that the newest run lacks, by their own last run, those whose run did not conform first."""
        last = {name: night for night, run in enumerate(self.history) for name in run.cards}
        nights = set(last.values()) - {len(self.history) - 1}
        return [
            (self.history[night], [name for name in last if last[name] == night])
            for night in sorted(nights, key=lambda night: (not self.history[night].exit_code, -night))
        ]

    def onsets(self, cards: Iterable[str], name: str) -> dict[Onset, list[str]]:
        """For a test that fails on these cards in the newest run: their labels, by when it began."""
        found = defaultdict(list)
        for card in cards:
            found[self._onset(card, name)].append(self.label(card))
        return found

    @staticmethod
    def series_of(steps: Iterable[Step]) -> set[Series]:
        return {step.series for step in steps}

    def labels(self, cards: Iterable[str]) -> list[str]:
        return sorted(map(self.label, set(cards)), key=lambda label: (len(label), label))

    def label(self, card: str) -> str:
        """The card's id in the newest run. A card that is not in it goes by the start of its UUID."""
        newest = self.history[-1].cards
        return newest[card].device.id if card in newest else card[: len("GPU-01234567")]

    def _onset(self, card: str, name: str) -> Onset:
        """A night that did not judge the test neither ends nor begins the row."""
        first = len(self.history) - 1
        for night in reversed(range(first)):
            if (tests := self.history[night].cards.get(card)) is None:
                continue
            at = bisect_left(tests.names, name)
            verdict = tests.verdicts[at] if tests.names[at : at + 1] == (name,) else None
            if verdict in (Verdict.CONFORMS, Verdict.KNOWN_FAULT):
                return Onset(first, night)
            if verdict is Verdict.FAILED:
                first = night
        return Onset(first, None)


def _series(history: Sequence[Night]) -> list[Series]:
    found: dict[tuple[str, str, Unit], Series] = {}
    for night, run in enumerate(history):
        for name, card in run.cards.items():
            measured = zip(card.quantities, card.values, card.limits, card.kernels, strict=True)
            for quantity, value, limit, kernels in measured:
                if (identity := (name, quantity.key, quantity.unit)) not in found:
                    found[identity] = Series(*identity, [Stretch(quantity, card.device)])
                stretch = (stretches := found[identity].stretches)[-1]
                if stretch.quantity.case_hash != quantity.case_hash or stretch.device.hardware != card.device.hardware:
                    stretches.append(stretch := Stretch(quantity, card.device))
                stretch.nights.append(night)
                stretch.values.append(value)
                stretch.limits.append(limit)
                stretch.kernels.append(kernels)
    repeated = (s for s in found.values() if len(s.stretches) > 1 or len(s.stretches[0].values) > 1)
    # If the page cannot draw all, it keeps those of the newest run.
    return sorted(repeated, key=lambda series: (series.card not in history[-1].cards, series.key))


def _find_levels(stretches: Sequence[Stretch]) -> None:
    """The noise of a time grows with it, so times are taken as logarithms."""
    times = [stretch for stretch in stretches if stretch.quantity.unit == "us"]
    memory = [stretch for stretch in stretches if stretch.quantity.unit == "bytes"]
    levels = find_levels([np.log(s.values) for s in times], [math.log1p(MIN_TIME_STEP)] * len(times))
    levels += find_levels([np.array(s.values) for s in memory], [max(s.quantity.floor_bytes, 1) for s in memory])
    for stretch, found in zip(times + memory, levels, strict=True):
        stretch.levels = found


def _steps(series: Series) -> list[Step]:
    """A step lasts if the series ends nearer to its new level than to its old one, or beyond."""
    steps = []
    for stretch in series.stretches:
        for old, new in pairwise(stretch.levels):
            before, after, now = map(stretch.median, (old, new, stretch.levels[-1]))
            lasts = stretch is series.stretches[-1] and (now - before) * (after - before) > (after - before) ** 2 / 2
            last, first = old[1] - 1, new[0]
            kernels = kernel_change(stretch.kernels[last], stretch.kernels[first])
            steps.append(Step(series, stretch.nights[last], stretch.nights[first], before, after, lasts, kernels))
    return steps
