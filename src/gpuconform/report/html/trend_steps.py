"""Finds where a series steps to a new level. A least-squares fit proposes the places, and each must be significant."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

Signal = NDArray[np.float64]

MIN_LEVEL = 3
FALSE_ALARMS_A_PAGE = 0.001
MAX_CORRELATION = 0.8


class Level(NamedTuple):
    """The figures from `start` up to, but without, `stop`."""

    start: int
    stop: int


def find_levels(signals: Sequence[Signal], least_steps: Sequence[float]) -> list[list[Level]]:
    """The levels of each signal. The signals are of one unit, and the chance of a false step is shared among all."""
    long_enough = [signal for signal in signals if len(signal) >= 2 * MIN_LEVEL]
    if not long_enough:
        return [[Level(0, len(signal))] for signal in signals]
    strays = np.sort(np.concatenate([_strays(signal) for signal in long_enough]))
    return [_levels(signal, least, strays) for signal, least in zip(signals, least_steps, strict=True)]


def _smoothed(signal: Signal) -> Signal:
    """A median of three takes a lone night away, and leaves a step where it is."""
    return np.asarray(ndimage.median_filter(signal, 3, mode="mirror"))


def _strays(signal: Signal) -> Signal:
    return np.abs(signal - _smoothed(signal))


def _levels(signal: Signal, least_step: float, strays: Signal) -> list[Level]:
    levels = _proposed(signal, least_step)
    while len(levels) > 1:
        noise = _Noise(signal, levels)
        chances = [_chance(signal, before, after, least_step, noise, strays) for before, after in pairwise(levels)]
        weakest = int(np.argmax(chances))
        if chances[weakest] * len(strays) < FALSE_ALARMS_A_PAGE:
            return levels
        levels[weakest : weakest + 2] = [Level(levels[weakest].start, levels[weakest + 1].stop)]
    return [Level(0, len(signal))]


def _proposed(signal: Signal, least_step: float) -> list[Level]:
    """Levels that are too short are fitted and then dropped, since forbidding them would date a new step too early."""
    if len(signal) < 2 * MIN_LEVEL or np.ptp(smoothed := _smoothed(signal)) <= least_step:
        return []
    variance = (float(np.mean(np.abs(np.diff(signal)))) / least_step) ** 2
    penalty = max(2 * variance * math.log(len(signal)), 1.0)
    levels = _best_partition((smoothed - np.median(smoothed)) / least_step, penalty)
    return [level for level in levels if level.stop - level.start >= MIN_LEVEL]


def _best_partition(signal: Signal, penalty: float) -> list[Level]:
    """Minimizes the squared error about each level's mean plus `penalty` for each level, by dynamic programming.

    A level's error is its sum of squares less sum² / length. The squares add up alike in every partition, and drop out.
    """
    sums, lengths = np.cumsum([0, *signal]), np.arange(len(signal), 0.0, -1)
    best, starts = np.zeros(len(sums)), [0]
    for stop in range(1, len(sums)):
        costs = best[:stop] - (sums[stop] - sums[:stop]) ** 2 / lengths[-stop:]
        starts.append(int(costs.argmin()))
        best[stop] = costs[starts[stop]] + penalty
    edges = [len(signal)]
    while edges[-1]:
        edges.append(starts[edges[-1]])
    return [Level(start, stop) for start, stop in pairwise(reversed(edges))]


class _Noise:
    """The scatter around the levels. Nights that resemble their neighbours count as fewer nights."""

    def __init__(self, signal: Signal, levels: Sequence[Level]) -> None:
        rest = np.concatenate([signal[start:stop] - signal[start:stop].mean() for start, stop in levels])
        squares = float(rest @ rest)
        correlation = min(max(float(rest[1:] @ rest[:-1]) / squares, 0), MAX_CORRELATION) if squares else 0
        self.freedom = len(rest) - len(levels)
        self.variance = squares / self.freedom * (1 + correlation) / (1 - correlation)


def _chance(signal: Signal, before: Level, after: Level, least_step: float, noise: _Noise, strays: Signal) -> float:
    """That noise makes such a step at one given place: by its scatter, or by stray nights that fall in a row."""
    short, long = sorted((signal[slice(*before)], signal[slice(*after)]), key=len)
    step = float(np.median(short) - np.median(long))
    if abs(step) <= least_step:
        return 1.0
    error = math.sqrt(noise.variance * (1 / len(short) + 1 / len(long)))
    by_scatter = 2 * special.stdtr(noise.freedom, -abs(step) / error) if error else 0.0

    def past_halfway(figures: Signal) -> int:
        return int(np.count_nonzero((figures - np.median(long)) / step > 0.5))

    # One series is too short to show how often a night strays, so all series of the page have a say.
    rate = max(past_halfway(long) / len(long), 1 - int(np.searchsorted(strays, abs(step) / 2)) / len(strays))
    by_strays = special.bdtrc(past_halfway(short) - 1, len(short), rate)
    return float(max(by_scatter, by_strays))
