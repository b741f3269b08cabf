"""Finds where a series steps to a new level. A least-squares fit proposes the places, and each must be significant."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

Signal = NDArray[np.float64]

MIN_PLATEAU_RUNS = 3
FALSE_ALARMS_PER_PAGE = 0.001
MAX_AUTOCORRELATION = 0.8


class Plateau(NamedTuple):
    """A range of a series over which its level is constant. `stop` is exclusive."""

    start: int
    stop: int


def find_levels(signals: Sequence[Signal], min_steps: Sequence[float]) -> list[list[Plateau]]:
    """Splits each signal into levels. All are of one unit, and they share the chance of a false step."""
    long_enough = [signal for signal in signals if len(signal) >= 2 * MIN_PLATEAU_RUNS]
    if not long_enough:
        return [[Plateau(0, len(signal))] for signal in signals]
    deviations = np.sort(np.concatenate([_deviations(signal) for signal in long_enough]))
    return [_levels(signal, min_step, deviations) for signal, min_step in zip(signals, min_steps, strict=True)]


def _smoothed(signal: Signal) -> Signal:
    """A median of three removes a single outlier, and leaves a step where it is."""
    return np.asarray(ndimage.median_filter(signal, 3, mode="mirror"))


def _deviations(signal: Signal) -> Signal:
    return np.abs(signal - _smoothed(signal))


def _levels(signal: Signal, min_step: float, deviations: Signal) -> list[Plateau]:
    levels = _proposed(signal, min_step)
    while len(levels) > 1:
        noise = _Noise(signal, levels)
        p_values = [_p_value(signal, before, after, min_step, noise, deviations) for before, after in pairwise(levels)]
        weakest = int(np.argmax(p_values))
        if p_values[weakest] * len(deviations) < FALSE_ALARMS_PER_PAGE:
            return levels
        levels[weakest : weakest + 2] = [Plateau(levels[weakest].start, levels[weakest + 1].stop)]
    return [Plateau(0, len(signal))]


def _proposed(signal: Signal, min_step: float) -> list[Plateau]:
    """Levels that are too short are fitted and then dropped, since forbidding them would date a new step too early."""
    if len(signal) < 2 * MIN_PLATEAU_RUNS or np.ptp(smoothed := _smoothed(signal)) <= min_step:
        return []
    variance = (float(np.mean(np.abs(np.diff(signal)))) / min_step) ** 2
    penalty = max(2 * variance * math.log(len(signal)), 1.0)
    levels = _best_partition((smoothed - np.median(smoothed)) / min_step, penalty)
    return [level for level in levels if level.stop - level.start >= MIN_PLATEAU_RUNS]


def _best_partition(signal: Signal, penalty: float) -> list[Plateau]:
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
    return [Plateau(start, stop) for start, stop in pairwise(reversed(edges))]


class _Noise:
    """The variance around the levels, inflated for autocorrelation between neighbouring runs."""

    def __init__(self, signal: Signal, levels: Sequence[Plateau]) -> None:
        residuals = np.concatenate([signal[start:stop] - signal[start:stop].mean() for start, stop in levels])
        squares = float(residuals @ residuals)
        correlation = np.clip(residuals[1:] @ residuals[:-1] / squares, 0, MAX_AUTOCORRELATION) if squares else 0
        self.degrees_of_freedom = len(residuals) - len(levels)
        self.variance = squares / self.degrees_of_freedom * (1 + correlation) / (1 - correlation)


def _p_value(
    signal: Signal, before: Plateau, after: Plateau, min_step: float, noise: _Noise, deviations: Signal
) -> float:
    """The chance that noise makes such a step at one given place, by its scatter or by consecutive outliers."""
    short, long = sorted((signal[slice(*before)], signal[slice(*after)]), key=len)
    step = float(np.median(short) - np.median(long))
    if abs(step) <= min_step:
        return 1.0
    error = math.sqrt(noise.variance * (1 / len(short) + 1 / len(long)))
    by_scatter = 2 * special.stdtr(noise.degrees_of_freedom, -abs(step) / error) if error else 0.0

    def past_halfway(values: Signal) -> int:
        return int(np.count_nonzero((values - np.median(long)) / step > 0.5))

    # One series is too short to show how common outliers are, so all series of the page are pooled.
    rate = max(past_halfway(long) / len(long), 1 - int(np.searchsorted(deviations, abs(step) / 2)) / len(deviations))
    by_outliers = special.bdtrc(past_halfway(short) - 1, len(short), rate)
    return float(max(by_scatter, by_outliers))
