"""Which GPUs are slower than their kind, by enough to matter and by too much to be chance. See docs/fleet/slurm.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gpuconform.core.outcomes import ExitCode
from gpuconform.fleet.findings import FleetFinding
from gpuconform.fleet.members import Member, table_of
from gpuconform.results.baselines.entries import MAD_TO_STDEV
from gpuconform.results.baselines.latency import FALSE_ALARM_RATE, MODEL_FLOOR

WHOLE_CARD_FLOOR = 0.08
"""For the median over a card's tests, which no single pick of cuDNN's moves. Healthy cards differ by about 5%."""

TRANSFERS = ("ceilings/latency/host-to-device ", "ceilings/latency/device-to-host ")
TRANSFER_FLOOR = 0.5
"""Healthy hosts differ by 26% in a transfer's time. A link of half the width or speed doubles it."""

MIN_SPREAD, WORTH_IN_CARDS = 0.015, 6
"""The standard deviation of cards within 5% of each other, since a few can agree closely by chance; and its weight."""

MAD_EFFICIENCY = 0.37
"""A median deviation of n values is as sure as a standard deviation of 0.37 n."""

MIN_TO_BLAME, MIN_TO_CLEAR = 3, 32
MIN_TESTS_FOR_WHOLE_CARD = 5


@dataclass(frozen=True)
class _Standing:
    """`excess` is the logarithm of each time over its column's median, and NaN where there is none."""

    excess: NDArray[np.float64]
    slow: NDArray[np.bool_]
    suspect: NDArray[np.bool_]
    fast: NDArray[np.bool_]


def odd_speeds(members: Sequence[Member], fleet_size: int) -> tuple[list[FleetFinding], int]:
    """Of members of one kind, among `fleet_size` in all. Also the number of times that were compared."""
    table = table_of(members, [member.summary.times_us for member in members], "<f8")
    if not table.names:
        return [], 0
    # Half of the chance of a false alarm goes to single tests, and half to whole cards.
    chance = FALSE_ALARM_RATE / 2 / fleet_size
    logs = np.log(np.where(table.held, table.values, np.nan))
    floors = np.array([TRANSFER_FLOOR if name.startswith(TRANSFERS) else MODEL_FLOOR for name in table.names])
    tests = _standing(logs, table.votes, floors, chance / len(table.names))
    enough = table.held.sum(axis=1) >= MIN_TESTS_FOR_WHOLE_CARD
    overall = np.where(enough[:, None], _low_median(tests.excess.T)[:, None], np.nan)
    cards = _standing(overall, table.votes, WHOLE_CARD_FLOOR, chance)

    def described(row: int, whole: bool, columns: NDArray[np.bool_], word: str) -> str:
        parts = [f"{word} overall: {math.expm1(cards.excess[row, 0]):+.1%} in the median test"] if whole else []
        if columns.any():
            worst = int(np.where(columns, abs(tests.excess[row]), 0).argmax())
            value_us, excess = table.values[row, worst], tests.excess[row, worst]
            parts.append(
                f"{word} in {columns.sum():,} of {table.held[row].sum():,} times, most in "
                f"{table.names[worst].rpartition(' ')[0]}: {value_us:,.2f} µs against a median of "
                f"{value_us / math.exp(excess):,.2f} ({math.expm1(excess):+.1%})"
            )
        return "; ".join(parts)

    findings = []
    for row in map(int, np.flatnonzero((tests.suspect | tests.fast | cards.suspect | cards.fast).any(axis=1))):
        if message := described(row, cards.slow[row, 0], tests.slow[row], "slower"):
            findings.append(members[row].finding("speed", ExitCode.FAILED, message, drain=True))
        elif message := described(row, cards.suspect[row, 0], tests.suspect[row], "seems slower"):
            message += "; its kind has too few GPUs to be sure"
            findings.append(members[row].finding("speed", ExitCode.NOT_JUDGED, message))
        else:
            message = described(row, cards.fast[row, 0], tests.fast[row], "faster")
            findings.append(members[row].finding("speed", ExitCode.CONFORMS, message))
    return findings, len(table.names)


def _standing(
    logs: NDArray[np.float64], votes: NDArray[np.bool_], floor: float | NDArray[np.float64], chance: float
) -> _Standing:
    """A suspect is slow by enough to matter, among too few cards to know their spread."""
    counts = np.isfinite(logs[votes]).sum(axis=0)
    excess = logs - _low_median(logs[votes])
    spread = np.fmax(max(MIN_SPREAD, _noise(excess[votes])), MAD_TO_STDEV * _low_median(abs(excess[votes])))
    effect, evidence = np.log1p(floor), -special.stdtrit(WORTH_IN_CARDS + MAD_EFFICIENCY * counts, chance) * spread
    limit = np.where(counts < MIN_TO_BLAME, np.inf, np.maximum(effect, evidence))
    return _Standing(excess, excess > limit, excess > np.where(counts < MIN_TO_CLEAR, effect, limit), excess < -limit)


def _noise(excess: NDArray[np.float64]) -> float:
    """The spread of one time that all tests together show, less each card's own offset. Few cards have many tests."""
    cards = np.isfinite(excess).sum(axis=0)
    residuals = excess - np.nansum(excess, axis=0) / np.maximum(cards, 1)
    residuals -= _low_median(residuals.T)[:, None]
    residuals *= np.sqrt(cards / np.maximum(cards - 1, 1))
    return MAD_TO_STDEV * float(np.nan_to_num(_low_median(abs(residuals).reshape(-1, 1))[0]))


def _low_median(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of each column's numbers. The lower of the middle two, so that a slow half cannot hide in the spread it makes."""
    middle = np.maximum(np.isfinite(values).sum(axis=0) - 1, 0) // 2
    return np.take_along_axis(np.sort(values, axis=0), middle[None], axis=0)[0]  # type: ignore[no-any-return]
