"""The geometry of the page's charts. The templates draw them as SVG, since a page holds thousands."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gpuconform.report.html.trend import Series
from gpuconform.report.shares import bar_length

WIDTH, HEIGHT = 1000, 100
BAND_AXIS_TOLERANCES = 2
MIN_RANGE = 0.1
"""Of the largest figure. On a narrower axis, harmless noise would look like an event."""


class Outline(str):
    """The `d` of an SVG path. Unlike other text on the page, it is never cut short."""


@dataclass(frozen=True)
class Plot:
    """A series on WIDTH by HEIGHT, with a slot for each run. The axis goes from `low` to `high`."""

    low: float
    high: float
    line: Outline
    levels: Outline
    limits: Outline
    steps: Outline
    breaks: Outline


def band_percent(tolerances: float) -> float:
    """Where a figure lies on an axis with the baseline in the middle. What is off the axis stays at its end."""
    return round(50 + 48 * min(max(tolerances / BAND_AXIS_TOLERANCES, -1), 1), 1)


def share_percent(share: float) -> float:
    return round(100 * bar_length(share), 1)


def uprights(nights: Iterable[int], runs: int) -> Outline:
    """A line where each of these nights begins."""
    return _joined(f"M{round(night * WIDTH / runs)} 0V{HEIGHT}" for night in nights)


def plot(series: Series, runs: int, most_points: int) -> Plot:
    low, high = _axis([value for stretch in series.stretches for value in stretch.values])

    def x(night: float) -> int:
        return round((night + 0.5) * WIDTH / runs)

    def y(value: float) -> int:
        return round(HEIGHT * (high - value) / (high - low))

    line, levels, limits, steps = [], [], [], []
    for stretch in series.stretches:
        nights, values = stretch.nights, stretch.values
        kept = _extremes(values, math.ceil(2 * runs / most_points) if runs > most_points else 1)
        # The closing h0 makes a dot of a lone figure.
        line.append("M" + " ".join(f"{x(nights[i])} {y(values[i])}" for i in kept) + "h0")
        for start, stop in _constant(stretch.limits):
            if low <= stretch.limits[start] <= high:
                limits.append(f"M{x(nights[start] - 0.5)} {y(stretch.limits[start])}H{x(nights[stop - 1] + 0.5)}")
        for start, stop in stretch.levels if len(stretch.levels) > 1 else ():
            levels.append(f"M{x(nights[start] - 0.5)} {y(stretch.median((start, stop)))}H{x(nights[stop - 1] + 0.5)}")
        steps += [nights[start] for start, _ in stretch.levels[1:]]
    breaks = [stretch.nights[0] for stretch in series.stretches[1:]]
    return Plot(
        low, high, _joined(line), _joined(levels), _joined(limits), uprights(steps, runs), uprights(breaks, runs)
    )


def _joined(parts: Iterable[str]) -> Outline:
    return Outline("".join(parts))


def _axis(values: Sequence[float]) -> tuple[float, float]:
    low, high = min(values), max(values)
    half = 0.6 * max(high - low, MIN_RANGE * max(abs(low), abs(high))) or 1
    middle = (low + high) / 2
    return max(middle - half, min(low, 0)), middle + half


def _extremes(values: Sequence[float], bucket: int) -> Sequence[int]:
    """The indexes of the ends, and of the least and the largest of each bucket, so that case_stride hides no spike."""
    if bucket <= 2 or len(values) <= 2:
        return range(len(values))
    rows = np.pad(values, (0, -len(values) % bucket), "edge").reshape(-1, bucket)
    starts = np.arange(0, len(values), bucket)
    return sorted({0, len(values) - 1, *(starts + rows.argmin(1)).tolist(), *(starts + rows.argmax(1)).tolist()})


def _constant(values: Sequence[float]) -> Iterable[tuple[int, int]]:
    """The ranges of indexes over which the value stays the same."""
    figures = np.nan_to_num(values, nan=-np.inf)
    return pairwise([0, *(np.flatnonzero(figures[1:] != figures[:-1]) + 1).tolist(), len(values)])
