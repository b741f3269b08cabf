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
"""An axis spans at least this part of the largest value. On a narrower one, harmless noise would look like an event."""


class SvgPath(str):
    """The `d` of an SVG path. Unlike other text on the page, it is never cut short."""


@dataclass(frozen=True)
class SeriesPlot:
    """A series on WIDTH by HEIGHT, with a slot for each run. The axis goes from `low` to `high`."""

    low: float
    high: float
    line: SvgPath
    levels: SvgPath
    limits: SvgPath
    steps: SvgPath
    breaks: SvgPath


def band_percent(tolerances: float) -> float:
    """Places a value on an axis with the baseline in the middle. What is off the axis stays at its end."""
    return round(50 + 48 * min(max(tolerances / BAND_AXIS_TOLERANCES, -1), 1), 1)


def share_percent(share: float) -> float:
    return round(100 * bar_length(share), 1)


def vertical_lines(nights: Iterable[int], runs: int) -> SvgPath:
    """Draws a vertical line where each of these runs begins."""
    return _joined(f"M{round(night * WIDTH / runs)} 0V{HEIGHT}" for night in nights)


def plot(series: Series, runs: int, max_points: int) -> SeriesPlot:
    low, high = _axis([value for segment in series.segments for value in segment.values])

    def x(night: float) -> int:
        return round((night + 0.5) * WIDTH / runs)

    def y(value: float) -> int:
        return round(HEIGHT * (high - value) / (high - low))

    line, levels, limits, steps = [], [], [], []
    for segment in series.segments:
        nights, values = segment.nights, segment.values
        kept = _extremes(values, math.ceil(2 * runs / max_points) if runs > max_points else 1)
        # The closing h0 makes a dot of a single point.
        line.append("M" + " ".join(f"{x(nights[i])} {y(values[i])}" for i in kept) + "h0")
        for start, stop in _constant_ranges(segment.limits):
            if low <= segment.limits[start] <= high:
                limits.append(f"M{x(nights[start] - 0.5)} {y(segment.limits[start])}H{x(nights[stop - 1] + 0.5)}")
        for start, stop in segment.levels if len(segment.levels) > 1 else ():
            levels.append(f"M{x(nights[start] - 0.5)} {y(segment.median((start, stop)))}H{x(nights[stop - 1] + 0.5)}")
        steps += [nights[start] for start, _ in segment.levels[1:]]
    breaks = [segment.nights[0] for segment in series.segments[1:]]
    return SeriesPlot(
        low,
        high,
        _joined(line),
        _joined(levels),
        _joined(limits),
        vertical_lines(steps, runs),
        vertical_lines(breaks, runs),
    )


def _joined(parts: Iterable[str]) -> SvgPath:
    return SvgPath("".join(parts))


def _axis(values: Sequence[float]) -> tuple[float, float]:
    low, high = min(values), max(values)
    half = 0.6 * max(high - low, MIN_RANGE * max(abs(low), abs(high))) or 1
    middle = (low + high) / 2
    return max(middle - half, min(low, 0)), middle + half


def _extremes(values: Sequence[float], bucket: int) -> Sequence[int]:
    """Picks the indexes of both ends and of each bucket's minimum and maximum, so that downsampling hides no spike."""
    if bucket <= 2 or len(values) <= 2:
        return range(len(values))
    rows = np.pad(values, (0, -len(values) % bucket), "edge").reshape(-1, bucket)
    starts = np.arange(0, len(values), bucket)
    return sorted({0, len(values) - 1, *(starts + rows.argmin(1)).tolist(), *(starts + rows.argmax(1)).tolist()})


def _constant_ranges(values: Sequence[float]) -> Iterable[tuple[int, int]]:
    """Returns the ranges of indexes over which the value stays the same."""
    figures = np.nan_to_num(values, nan=-np.inf)
    return pairwise([0, *(np.flatnonzero(figures[1:] != figures[:-1]) + 1).tolist(), len(values)])
