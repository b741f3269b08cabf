"""What a merge needs of one run's record, and results.summary.json, which caches that beside results.json.

A GPU's results are megabytes, so reading them all would take many minutes for a large fleet.
"""

import contextlib
import functools
import hashlib
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

from gpuconform.core.files import write_bytes
from gpuconform.core.outcomes import FatalError, Suspect, Verdict
from gpuconform.core.reading import MAX_FILE_BYTES, read_bytes, require_regular_file
from gpuconform.device.discovery import Device
from gpuconform.results.record import (
    OF_ALL_DEVICES,
    CheckRecord,
    RunRecord,
    id_without_device,
    read_run_in_bulk,
    short_id,
)

FILE_NAME = "results.summary.json"
FORMAT_VERSION = 3
MAX_EXAMPLE_LENGTH = 300
NO_REASON = "no reason given"
# A time that was inconclusive, or taken on an unfit runner, says nothing of the card. One with no baseline does.
_USABLY_MEASURED = {Verdict.CONFORMS, Verdict.FAILED, Verdict.NO_BASELINE, Verdict.NOT_APPLICABLE}
_NAMES = pydantic.TypeAdapter(list[str])


@functools.lru_cache(maxsize=8)
def _pack_names(names: tuple[str, ...]) -> bytes:
    return zlib.compress(json.dumps(names).encode())


@functools.lru_cache(maxsize=64)
def unpack_names(packed: bytes) -> list[str]:
    return _NAMES.validate_json(zlib.decompressobj().decompress(packed, MAX_FILE_BYTES))


@functools.lru_cache(maxsize=64)
def names_of_links(packed: bytes) -> list[str]:
    """List the names of tests or times that span all devices of a run."""
    return list(filter(OF_ALL_DEVICES.search, unpack_names(packed)))


@functools.lru_cache(maxsize=256)
def _intern(packed: bytes) -> bytes:
    """Keep one copy for all the GPUs that have these names. Raise if they do not unpack."""
    unpack_names(packed)
    return packed


PackedNames = Annotated[bytes, pydantic.AfterValidator(_intern)]
"""A compressed list of names, which is equal among GPUs that ran the same tests."""


@dataclass(frozen=True)
class NamedValues:
    """A little-endian number of eight bytes for each name."""

    names: PackedNames
    values: bytes

    def __post_init__(self) -> None:
        if len(self.values) != 8 * len(unpack_names(self.names)):
            raise ValueError("names and values differ in number")


@dataclass(frozen=True)
class VerdictCounts:
    """The number of tests with each verdict. For a bad verdict, `examples` has its first test and the reason."""

    counts: dict[Verdict, int]
    examples: dict[Verdict, str]


@dataclass(frozen=True)
class SoftwareFailure:
    suspect: Suspect
    reason: str


@dataclass(frozen=True)
class DeviceSummary:
    """The tests of one device, named without it. `digests` are unsigned integers, and `times_us` doubles.

    `other_tests` did not pass, but gave an answer or a measurement. `verdicts` leaves out `software_failures`, so its
    failures are the card's. `known_faults` lists the tests that show each fault.
    """

    device: Device
    verdicts: VerdictCounts
    digests: NamedValues
    times_us: NamedValues
    passed: PackedNames
    other_tests: PackedNames
    software_failures: dict[str, SoftwareFailure]
    known_faults: dict[str, list[str]]


@dataclass(frozen=True)
class RunSummary:
    """`header` is the run's record without its devices and tests. `without_device` counts tests that name no device."""

    header: RunRecord
    devices: list[DeviceSummary]
    without_device: VerdictCounts


@pydantic.with_config(pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))
@dataclass(frozen=True)
class _SummaryFile:
    format_version: int
    results_bytes: int
    results_modified_ns: int
    results_sha256: str
    run: RunSummary


_SUMMARY_FILE = pydantic.TypeAdapter(_SummaryFile)


def summarize(path: Path) -> RunSummary:
    """Summarize a results file. Raise FatalError if it cannot be read."""
    run = read_run_in_bulk(path)
    if not run.devices or len({device.id for device in run.devices}) < len(run.devices):
        raise FatalError(f"{path}: field devices is empty, or names one twice")
    by_device = defaultdict(list)
    for test in run.tests:
        by_device[test.device].append(test)
    try:
        devices = [_summarize_device(device, by_device.pop(device.id, [])) for device in run.devices]
    except (ValueError, OverflowError) as error:
        raise FatalError(f"{path}: corrupt: a digest is not a hexadecimal number of 64 bits") from error
    without_device = _count_verdicts([test for tests in by_device.values() for test in tests])
    return RunSummary(replace(run, devices=(), tests=()), devices, without_device)


def write_summary(path: Path) -> None:
    """Write the summary beside a results file. It only saves time, so a run does not fail for want of it."""
    with contextlib.suppress(FatalError, OSError):
        store_summary(path, summarize(path), _sha256(path))


def store_summary(path: Path, run: RunSummary, sha256: str) -> None:
    status = path.stat()
    stored = _SummaryFile(FORMAT_VERSION, status.st_size, status.st_mtime_ns, sha256, run)
    write_bytes(path.with_name(FILE_NAME), _SUMMARY_FILE.dump_json(stored))


def stored_summary(path: Path) -> RunSummary | None:
    """Return the summary beside a results file, if it has the current format and was made from that very file."""
    with contextlib.suppress(FatalError, OSError, ValueError, zlib.error):
        stored = _SUMMARY_FILE.validate_json(read_bytes(require_regular_file(path.with_name(FILE_NAME))))
        status = path.stat()
        if (stored.format_version, stored.results_bytes) != (FORMAT_VERSION, status.st_size):
            return None
        # A copy may have another modification time, and then only its content can tell.
        if stored.results_modified_ns == status.st_mtime_ns or stored.results_sha256 == _sha256(path):
            return stored.run
    return None


def _sha256(path: Path) -> str:
    return hashlib.sha256(read_bytes(require_regular_file(path))).hexdigest()


def _summarize_device(device: Device, tests: Sequence[CheckRecord]) -> DeviceSummary:
    digests: dict[str, int] = {}
    times_us: dict[str, float] = {}
    passed, others, counted = [], [], []
    software: dict[str, SoftwareFailure] = {}
    known: dict[str, list[str]] = defaultdict(list)
    device_id = device.id
    for test in tests:
        name = id_without_device(test.id, device_id)
        if (problem := _invalid_number(test)) and test.verdict is not Verdict.FAILED:
            test = replace(test, verdict=Verdict.FAILED, reason=problem, suspect=None)
        measured = test.measurement if test.measurement and test.verdict in _USABLY_MEASURED else None
        if measured and measured.unit == "us" and 0 < measured.value < math.inf:
            times_us[f"{measured.key} {measured.case_hash}"] = measured.value
        if test.verdict is Verdict.CONFORMS:
            passed.append(name)
            # Only a pass gives digests: a known fault's output may be anything, and a failure is reported as such.
            for finding in test.findings:
                if finding.digest:
                    digests[name], name = int(finding.digest, 16), name + "'"
        elif measured or test.verdict in (Verdict.FAILED, Verdict.KNOWN_FAULT):
            others.append(name)
            unnamed = [test.reason or "with no name"] if test.verdict is Verdict.KNOWN_FAULT else []
            for fault in sorted(test.known_faults) or unnamed:
                known[fault].append(name)
        if test.suspect is not None and test.suspect != "card" and test.verdict is Verdict.FAILED:
            software[name] = SoftwareFailure(test.suspect, (test.reason or NO_REASON)[:MAX_EXAMPLE_LENGTH])
        else:
            counted.append(test)
    return DeviceSummary(
        device,
        _count_verdicts(counted),
        NamedValues(_pack_names(tuple(digests)), np.array(list(digests.values()), "<u8").tobytes()),
        NamedValues(_pack_names(tuple(times_us)), np.array(list(times_us.values()), "<f8").tobytes()),
        _pack_names(tuple(sorted(passed))),
        _pack_names(tuple(sorted(others))),
        software,
        dict(known),
    )


def _invalid_number(test: CheckRecord) -> str | None:
    """Describe a NaN, an infinity or an impossible time. Whatever its verdict says, a test has not passed on one."""
    if (measured := test.measurement) and test.verdict in _USABLY_MEASURED:
        is_time = measured.unit == "us"
        if not math.isfinite(measured.value) or (is_time and measured.value <= 0):
            return f"its {'time' if is_time else 'size'} is not a usable number: {measured.value}"
    for finding in test.findings:
        if finding.share is not None and not finding.known_fault and not math.isfinite(finding.share):
            return f"{finding.check}: its share of the bound is {finding.share}"
    return None


def _count_verdicts(tests: Sequence[CheckRecord]) -> VerdictCounts:
    counts = Counter([test.verdict for test in tests])
    bad = [verdict for verdict in counts if verdict.unjudged or verdict is Verdict.FAILED]
    firsts = [next(test for test in tests if test.verdict is verdict) for verdict in bad]
    examples = {t.verdict: f"{short_id(t.id)}: {t.reason or NO_REASON}"[:MAX_EXAMPLE_LENGTH] for t in firsts}
    return VerdictCounts(dict(counts), examples)
