"""Reads the runs of a page: the newest in full, and of every run the little that trends need."""

import math
import os
import stat
from array import array
from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.device.discovery import Device
from gpuconform.device.processes import Pool
from gpuconform.results.record import (
    FILE_NAME,
    CheckRecord,
    Measurement,
    RunRecord,
    Unit,
    exit_code_of,
    id_without_device,
    read_run,
    read_run_in_bulk,
)

MAX_RUNS = 1000
MAX_BYTES = 16 * 2**30
MAX_CARDS = 1000
MAX_MEASUREMENTS = 2_500_000
BYTES_PER_PROCESS = 128 * 2**20
MAX_PROCESSES = 8
MAX_VALUE = 1e18
"""No time or memory is larger, and sums of squares of such figures stay finite."""


class Quantity(NamedTuple):
    """What was measured. `floor_bytes` is the step of the memory's meter, and 0 for a time."""

    key: str
    case_hash: str
    unit: Unit
    floor_bytes: float


@dataclass(frozen=True)
class CardEntry:
    """One card in one run. `verdicts` go with the sorted `names`, and the rest with `quantities`.

    A limit is the baseline plus its tolerance, or NaN where there was none.
    """

    device: Device
    names: tuple[str, ...]
    verdicts: tuple[Verdict, ...]
    quantities: tuple[Quantity, ...]
    values: Sequence[float]
    kernels: tuple[tuple[str, ...], ...]
    limits: Sequence[float] = field(compare=False)


@dataclass(frozen=True)
class HistoryEntry:
    """One run of the history. `cards` are keyed by `card_key`."""

    path: Path = field(compare=False)
    started: datetime
    exit_code: ExitCode
    stack: dict[str, str]
    cards: dict[str, CardEntry]


def card_key(device: Device) -> str:
    """Identifies a card across runs. An index may mean another card tomorrow, and a UUID never does."""
    return device.uuid or device.id


def named_file(given: Path, name: str) -> Path:
    """Returns the regular file that was given, or the one of that name in the folder that was."""
    path = given
    try:
        path = given / name if given.is_dir() else given
        if not stat.S_ISREG(path.stat().st_mode):
            raise FatalError(f"{path}: not a regular file; give a {name}, or a folder that holds one")
    except OSError as error:
        raise FatalError(f"{path}: cannot be read: {error.strerror}") from error
    return path


def results_files(runs: Sequence[Path]) -> dict[Path, int]:
    """Returns the size of each run's file. Too many or too large are refused here, before anything is read."""
    if len(runs) > MAX_RUNS:
        raise FatalError(
            f"{len(runs):,} runs are more than the limit of {MAX_RUNS:,} for one page; leave out the oldest"
        )
    sizes = {path: path.stat().st_size for path in (named_file(given, FILE_NAME) for given in runs)}
    if sum(sizes.values()) > MAX_BYTES:
        raise FatalError(f"the runs are larger than the limit of {MAX_BYTES // 2**30} GiB in all; leave out the oldest")
    return sizes


def read_history(sizes: dict[Path, int]) -> tuple[RunRecord, list[HistoryEntry]]:
    """Returns the newest run, and all runs from the oldest on. A run that is given twice counts once."""
    entries: dict[datetime, list[HistoryEntry]] = defaultdict(list)
    shared: dict[object, Any] = {}
    measurements: Counter[str] = Counter()
    with closing(_read_entries(sizes)) as reading:
        for entry in reading:
            if entry in entries[entry.started]:
                continue
            entries[entry.started].append(_interned(entry, shared))
            measurements.update({name: len(card.values) for name, card in entry.cards.items()})
            if len(measurements) > MAX_CARDS:
                raise FatalError(f"the runs hold more than the limit of {MAX_CARDS:,} cards; make a page for each host")
            if measurements.total() > MAX_MEASUREMENTS:
                raise FatalError(
                    f"the runs hold more than the limit of {MAX_MEASUREMENTS:,} measurements; leave out the oldest"
                )
    # Of runs that started at once, a green one must not hide another.
    history = sorted((n for same in entries.values() for n in same), key=lambda n: (n.started, bool(n.exit_code)))
    return read_run(history[-1].path), history


def _read_entries(sizes: dict[Path, int]) -> Generator[HistoryEntry]:
    processes = min(sum(sizes.values()) // BYTES_PER_PROCESS, os.cpu_count() or 1, MAX_PROCESSES)
    if processes < 2:
        yield from map(_read_entry, sizes)
        return
    with Pool(processes) as pool:
        yield from pool.map(_read_entry, sizes)


def _read_entry(path: Path) -> HistoryEntry:
    run = read_run_in_bulk(path)
    if (started := run.start_time) is None:
        raise FatalError(f"{path}: field started: {run.started[:80]!r} is not a date and time in ISO 8601")
    if not run.exit_code and (due := exit_code_of(test.verdict for test in run.tests)):
        raise FatalError(
            f"{path}: field exit_code is 0, but the verdicts of its tests make it {due}; the file was altered"
        )
    tests: dict[str, list[CheckRecord]] = defaultdict(list)
    for test in run.tests:
        tests[test.device].append(test)
    cards = {card_key(device): _card_entry(device, tests[device.id]) for device in run.devices}
    return HistoryEntry(path, started, run.exit_code, run.stack | {"gpuconform": run.suite_version}, cards)


def _card_entry(device: Device, tests: Sequence[CheckRecord]) -> CardEntry:
    device_id = device.id
    verdicts = {id_without_device(test.id, device_id): test.verdict for test in tests}
    names = tuple(sorted(verdicts))
    by_key = {m.key: m for test in tests if (m := test.measurement) and _usable(m, test.verdict)}
    measured = [by_key[key] for key in sorted(by_key)]
    return CardEntry(
        device,
        names,
        tuple(map(verdicts.__getitem__, names)),
        tuple(Quantity(m.key, m.case_hash, m.unit, _floor_bytes(m)) for m in measured),
        array("d", (m.value for m in measured)),
        tuple(m.kernels for m in measured),
        array("d", map(_limit, measured)),
    )


def _usable(measurement: Measurement, verdict: Verdict) -> bool:
    """A figure from a throttled or noisy GPU says nothing about the stack."""
    minimum = 1 / MAX_VALUE if measurement.unit == "us" else -MAX_VALUE
    return minimum < measurement.value < MAX_VALUE and verdict not in (Verdict.UNFIT, Verdict.INCONCLUSIVE)


def _floor_bytes(measurement: Measurement) -> float:
    return measurement.floor if measurement.unit == "bytes" and 0 < measurement.floor < MAX_VALUE else 0


def _limit(measurement: Measurement) -> float:
    baseline, tolerance = measurement.baseline, measurement.tolerance
    return math.nan if baseline is None or tolerance is None else baseline + tolerance


def _interned(entry: HistoryEntry, shared: dict[object, Any]) -> HistoryEntry:
    """Most runs repeat the names of the one before, so equal tuples are stored once."""

    def once(value: object) -> Any:
        return shared.setdefault(value, value)

    def interned_card(card: CardEntry) -> CardEntry:
        names, verdicts, quantities, kernels = map(once, (card.names, card.verdicts, card.quantities, card.kernels))
        return replace(card, names=names, verdicts=verdicts, quantities=quantities, kernels=kernels)

    return replace(entry, cards={name: interned_card(card) for name, card in entry.cards.items()})
