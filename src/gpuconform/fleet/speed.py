"""Finding GPUs that are slower than their kind, by enough to matter and beyond chance. See docs/fleet/slurm.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gpuconform.core.outcomes import ExitCode
from gpuconform.fleet.device_results import DeviceResult, value_table
from gpuconform.fleet.findings import FleetFinding
from gpuconform.results.baselines.entries import MAD_TO_STDEV
from gpuconform.results.baselines.latency import FALSE_ALARM_RATE, MODEL_FLOOR
from gpuconform.results.record import OF_ALL_DEVICES

WHOLE_CARD_FLOOR = 0.08
"""The least tolerance of a card's median over its tests. In that, healthy cards differ by about 5%."""

TRANSFERS = ("ceilings/latency/host-to-device ", "ceilings/latency/device-to-host ")
TRANSFER_FLOOR = 0.5
"""The least tolerance of a transfer's time. Healthy hosts differ by 26%, and a link at half speed doubles it."""

MIN_SPREAD = 0.015
"""The standard deviation of cards within 5% of each other. It is a floor, since a few can agree closely by chance."""

PRIOR_DEGREES_OF_FREEDOM = 6
"""That floor counts as much as a spread measured on this many cards."""

MAD_EFFICIENCY = 0.37
"""The median absolute deviation of n values is as precise as the standard deviation of 0.37 n."""

MIN_CARDS_TO_BLAME, MIN_CARDS_TO_CLEAR = 3, 32
"""It takes this many cards to blame a slow one, and to put a time above the floor down to their spread."""

MIN_TESTS_FOR_WHOLE_CARD = 5


@dataclass(frozen=True)
class _Outliers:
    """Which times are outliers. `excess` is the logarithm of each over its column's median, or NaN if it is missing.

    A `suspect` time is slow by enough to matter, though perhaps among too few cards to know their spread.
    """

    excess: NDArray[np.float64]
    slow: NDArray[np.bool_]
    suspect: NDArray[np.bool_]
    fast: NDArray[np.bool_]


def speed_outliers(results: Sequence[DeviceResult], fleet_size: int) -> tuple[list[FleetFinding], int]:
    """Compare the times of one kind among `fleet_size` devices. Return the findings, and how many were compared."""
    table = value_table(results, [result.summary.times_us for result in results], "<f8")
    if not table.names:
        return [], 0
    # Half of the chance of a false alarm goes to single tests, and half to whole cards.
    chance = FALSE_ALARM_RATE / 2 / fleet_size
    logs = np.log(np.where(table.present, table.values, np.nan))
    of_the_host = [name.startswith(TRANSFERS) or bool(OF_ALL_DEVICES.search(name)) for name in table.names]
    floors = np.where(of_the_host, TRANSFER_FLOOR, MODEL_FLOOR)
    tests = _outliers(logs, table.votes, floors, chance / len(table.names))
    enough = table.present.sum(axis=1) >= MIN_TESTS_FOR_WHOLE_CARD
    overall = np.where(enough[:, None], _low_median(tests.excess.T)[:, None], np.nan)
    cards = _outliers(overall, table.votes, WHOLE_CARD_FLOOR, chance)

    def described(row: int, whole: bool, columns: NDArray[np.bool_], word: str) -> str:
        parts = [f"{word} overall: {math.expm1(cards.excess[row, 0]):+.1%} in the median test"] if whole else []
        if columns.any():
            worst = int(np.where(columns, abs(tests.excess[row]), 0).argmax())
            value_us, excess = table.values[row, worst], tests.excess[row, worst]
            parts.append(
                f"{word} in {columns.sum():,} of {table.present[row].sum():,} times, most in "
                f"{table.names[worst].rpartition(' ')[0]}: {value_us:,.2f} µs against a median of "
                f"{value_us / math.exp(excess):,.2f} ({math.expm1(excess):+.1%})"
            )
        return "; ".join(parts)

    findings = []
    for row in map(int, np.flatnonzero((tests.suspect | tests.fast | cards.suspect | cards.fast).any(axis=1))):
        if message := described(row, cards.slow[row, 0], tests.slow[row], "slower"):
            findings.append(results[row].finding("speed", ExitCode.FAILED, message, drain=True))
        elif message := described(row, cards.suspect[row, 0], tests.suspect[row], "seems slower"):
            message += "; its kind has too few GPUs to be sure"
            findings.append(results[row].finding("speed", ExitCode.NOT_JUDGED, message))
        else:
            message = described(row, cards.fast[row, 0], tests.fast[row], "faster")
            findings.append(results[row].finding("speed", ExitCode.CONFORMS, message))
    return findings, len(table.names)


def _outliers(
    logs: NDArray[np.float64], votes: NDArray[np.bool_], floor: float | NDArray[np.float64], chance: float
) -> _Outliers:
    counts = np.isfinite(logs[votes]).sum(axis=0)
    excess = logs - _low_median(logs[votes])
    spread = np.fmax(max(MIN_SPREAD, _noise(excess[votes])), MAD_TO_STDEV * _low_median(abs(excess[votes])))
    effect = np.log1p(floor)
    evidence = -special.stdtrit(PRIOR_DEGREES_OF_FREEDOM + MAD_EFFICIENCY * counts, chance) * spread
    limit = np.where(counts < MIN_CARDS_TO_BLAME, np.inf, np.maximum(effect, evidence))
    return _Outliers(
        excess, excess > limit, excess > np.where(counts < MIN_CARDS_TO_CLEAR, effect, limit), excess < -limit
    )


def _noise(excess: NDArray[np.float64]) -> float:
    """Estimate the noise of one time from all tests together, less each card's own offset, which takes few cards."""
    cards = np.isfinite(excess).sum(axis=0)
    residuals = excess - np.nansum(excess, axis=0) / np.maximum(cards, 1)
    residuals -= _low_median(residuals.T)[:, None]
    residuals *= np.sqrt(cards / np.maximum(cards - 1, 1))
    return MAD_TO_STDEV * float(np.nan_to_num(_low_median(abs(residuals).reshape(-1, 1))[0]))


def _low_median(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each column's lower median, so that a slow half cannot hide in the spread that it makes."""
    middle = np.maximum(np.isfinite(values).sum(axis=0) - 1, 0) // 2
    return np.take_along_axis(np.sort(values, axis=0), middle[None], axis=0)[0]  # type: ignore[no-any-return]
