"""What the runs show together: each card's series, the runs in which they changed, and since when a test fails.

A `night` is the index of a run in the history, since most histories are of nightly runs.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from gpuconform.core.outcomes import Verdict
from gpuconform.device.discovery import Device
from gpuconform.report.html.history import HistoryEntry, Quantity
from gpuconform.report.html.trend_steps import MIN_PLATEAU_RUNS, find_levels
from gpuconform.report.wording import kernel_change
from gpuconform.results.record import Unit

MIN_TIME_STEP = 0.02


@dataclass
class SeriesSegment:
    """A part of a series with one case on one hardware. `nights` index the history, and `levels` this segment."""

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
    """One measurement on one card. Nothing is compared across two segments."""

    card: str
    key: str
    unit: Unit
    segments: list[SeriesSegment] = field(default_factory=list)


@dataclass(frozen=True)
class SeriesStep:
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
class ChangeEvent:
    """The steps of one night, worse before better and large before small, and what else changed then."""

    earlier: HistoryEntry
    night: HistoryEntry
    causes: tuple[str, ...]
    steps: list[SeriesStep]


@dataclass(frozen=True)
class FailureOnset:
    """The first of an unbroken streak of failures. `passed` is the last night before it, if the test ever passed."""

    first: int
    passed: int | None


class Trends:
    """The series of a history and their steps. `events` are newest first."""

    def __init__(self, history: Sequence[HistoryEntry]) -> None:
        self.history = history
        self.series = _series(history) if len(history) > 1 else []
        segments = [segment for series in self.series for segment in series.segments]
        self.long_enough = any(len(segment.values) >= 2 * MIN_PLATEAU_RUNS for segment in segments)
        _find_levels(segments)
        self.steps = [step for series in self.series for step in _steps(series)]
        by_night: dict[tuple[int, int], list[SeriesStep]] = defaultdict(list)
        for step in sorted(self.steps, key=lambda step: (not step.worse, -step.size)):
            by_night[step.night, step.earlier].append(step)
        self.events = [
            ChangeEvent(history[earlier], history[night], self.causes(earlier, night), steps)
            for (night, earlier), steps in sorted(by_night.items(), reverse=True)
        ]

    def causes(self, earlier: int, later: int) -> tuple[str, ...]:
        """Lists what differs in the stack, and in the hardware of the cards that both nights have."""
        old, new = self.history[earlier], self.history[later]
        versions = [(name, old.stack.get(name, "none"), new.stack.get(name, "none")) for name in new.stack | old.stack]
        hardware = [
            (card.device.id, str(old.cards[name].device.hardware), str(card.device.hardware))
            for name, card in new.cards.items()
            if name in old.cards
        ]
        return tuple(f"{name} {was} → {now}" for name, was, now in versions + hardware if was != now)

    def previous(self, night: int) -> int | None:
        """Finds the last earlier run on any of the same cards. Another host's stack is no earlier state of this one."""
        cards = self.history[night].cards.keys()
        return next((n for n in reversed(range(night)) if not cards.isdisjoint(self.history[n].cards)), None)

    def stack_changes(self) -> dict[int, tuple[str, ...]]:
        pairs = ((self.previous(night), night) for night in range(len(self.history)))
        return {night: causes for old, night in pairs if old is not None and (causes := self.causes(old, night))}

    def absent(self) -> list[tuple[HistoryEntry, list[str]]]:
        """Groups the cards that the newest run lacks by their own last run. Runs that did not conform come first."""
        last = {name: night for night, run in enumerate(self.history) for name in run.cards}
        nights = set(last.values()) - {len(self.history) - 1}
        return [
            (self.history[night], [name for name in last if last[name] == night])
            for night in sorted(nights, key=lambda night: (not self.history[night].exit_code, -night))
        ]

    def onsets(self, cards: Iterable[str], name: str) -> dict[FailureOnset, list[str]]:
        """Groups the labels of the cards on which a test now fails by when that began."""
        found = defaultdict(list)
        for card in cards:
            found[self._onset(card, name)].append(self.label(card))
        return found

    def labels(self, cards: Iterable[str]) -> list[str]:
        return sorted(map(self.label, set(cards)), key=lambda label: (len(label), label))

    def label(self, card: str) -> str:
        """Returns the card's id in the newest run. A card that is not in it goes by the start of its UUID."""
        newest = self.history[-1].cards
        return newest[card].device.id if card in newest else card[: len("GPU-01234567")]

    def _onset(self, card: str, name: str) -> FailureOnset:
        """A night that did not judge the test neither ends nor begins the streak."""
        first = len(self.history) - 1
        for night in reversed(range(first)):
            if (tests := self.history[night].cards.get(card)) is None:
                continue
            at = bisect_left(tests.names, name)
            verdict = tests.verdicts[at] if tests.names[at : at + 1] == (name,) else None
            if verdict in (Verdict.CONFORMS, Verdict.KNOWN_FAULT):
                return FailureOnset(first, night)
            if verdict is Verdict.FAILED:
                first = night
        return FailureOnset(first, None)


def _series(history: Sequence[HistoryEntry]) -> list[Series]:
    found: dict[tuple[str, str, Unit], Series] = {}
    for night, run in enumerate(history):
        for name, card in run.cards.items():
            measured = zip(card.quantities, card.values, card.limits, card.kernels, strict=True)
            for quantity, value, limit, kernels in measured:
                if (identity := (name, quantity.key, quantity.unit)) not in found:
                    found[identity] = Series(*identity, [SeriesSegment(quantity, card.device)])
                segment = (segments := found[identity].segments)[-1]
                if segment.quantity.case_hash != quantity.case_hash or segment.device.hardware != card.device.hardware:
                    segments.append(segment := SeriesSegment(quantity, card.device))
                segment.nights.append(night)
                segment.values.append(value)
                segment.limits.append(limit)
                segment.kernels.append(kernels)
    repeated = (s for s in found.values() if len(s.segments) > 1 or len(s.segments[0].values) > 1)
    # If the page cannot draw all, it keeps those of the newest run.
    return sorted(repeated, key=lambda series: (series.card not in history[-1].cards, series.key))


def _find_levels(segments: Sequence[SeriesSegment]) -> None:
    """The noise of a time grows with it, so times are taken as logarithms."""
    times = [segment for segment in segments if segment.quantity.unit == "us"]
    memory = [segment for segment in segments if segment.quantity.unit == "bytes"]
    levels = find_levels([np.log(s.values) for s in times], [math.log1p(MIN_TIME_STEP)] * len(times))
    levels += find_levels([np.array(s.values) for s in memory], [max(s.quantity.floor_bytes, 1) for s in memory])
    for segment, found in zip(times + memory, levels, strict=True):
        segment.levels = found


def _steps(series: Series) -> list[SeriesStep]:
    """A step lasts if the series ends nearer to its new level than to its old one, or beyond."""
    steps = []
    for segment in series.segments:
        for old, new in pairwise(segment.levels):
            before, after, now = map(segment.median, (old, new, segment.levels[-1]))
            lasts = segment is series.segments[-1] and (now - before) * (after - before) > (after - before) ** 2 / 2
            last, first = old[1] - 1, new[0]
            kernels = kernel_change(segment.kernels[last], segment.kernels[first])
            steps.append(SeriesStep(series, segment.nights[last], segment.nights[first], before, after, lasts, kernels))
    return steps
