"""The part of a results.json that a merge needs, and the small file beside it that holds only that.

A GPU's results are megabytes. `read_run` validates every field of them, which would take hours for a large fleet.
"""

import contextlib
import functools
import hashlib
import json
import math
import stat
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from gpuconform.core.files import write_bytes
from gpuconform.core.outcomes import ExitCode, FatalError, Suspect, Verdict
from gpuconform.core.reading import MAX_FILE_BYTES, read_bytes
from gpuconform.device.discovery import Device
from gpuconform.results import record

FILE_NAME = "results.summary.json"
FORMAT_VERSION = 2
MAX_EXAMPLE_LENGTH = 300
# A time that was inconclusive, or taken on an unfit runner, says nothing of the card. One with no baseline does.
_TIMED = (Verdict.CONFORMS, Verdict.FAILED, Verdict.NO_BASELINE, Verdict.NOT_APPLICABLE)


class Figures(msgspec.Struct):
    """Eight bytes for each name. The names are compressed, and equal among GPUs that ran the same tests."""

    names: bytes
    values: bytes

    def __post_init__(self) -> None:
        if len(self.values) != 8 * len(names_in(self.names)):
            raise ValueError("names and values differ in number")
        self.names = _interned(self.names)


class Tally(msgspec.Struct):
    """The number of tests with each verdict, and the first of them with its reason. Failures are the card's."""

    counts: dict[Verdict, int]
    examples: dict[Verdict, str]


class SoftwareFailure(msgspec.Struct):
    suspect: Suspect
    reason: str


class DeviceSummary(msgspec.Struct):
    """`digests` are unsigned integers and `times_us` doubles, both little-endian.

    Tests are named without their device. `passed` and `other_tests`, which are the rest that gave an answer or a
    measurement, are compressed. `tally` leaves out `software_failures`, and `known_faults` has the tests of each fault.
    """

    device: Device
    tally: Tally
    digests: Figures
    times_us: Figures
    passed: bytes
    other_tests: bytes
    software_failures: dict[str, SoftwareFailure]
    known_faults: dict[str, list[str]]

    def __post_init__(self) -> None:
        self.passed, self.other_tests = _interned(self.passed), _interned(self.other_tests)


class _Run(msgspec.Struct, kw_only=True):
    suite_version: str
    started: str
    level: str
    seed: int
    stack: dict[str, str]
    exit_code: ExitCode
    host: str | None = None
    health: tuple[record.HealthFinding, ...] = ()
    selection: tuple[str, ...] | None = None


class RunSummary(_Run, kw_only=True):
    """`elsewhere` counts the tests that name none of the devices."""

    devices: list[DeviceSummary]
    elsewhere: Tally


class _SummaryFile(msgspec.Struct):
    format_version: int
    results_bytes: int
    results_modified_ns: int
    results_sha256: str
    run: RunSummary


class _Finding(msgspec.Struct, gc=False):
    check: str = ""
    share: float | str | None = None
    failure: str | None = None
    known_fault: str | None = None
    digest: str | None = None


class _Measurement(msgspec.Struct, gc=False):
    key: str
    case_hash: str
    unit: str
    value: float | str


class _Test(msgspec.Struct, gc=False):
    id: str
    verdict: Verdict
    device: str = "unknown"
    reason: str | None = None
    findings: tuple[_Finding, ...] = ()
    measurement: _Measurement | None = None
    suspect: Suspect | None = None


class _Results(_Run, kw_only=True):
    format_version: int
    devices: list[Device]
    tests: list[_Test]


def summarize(path: Path) -> RunSummary:
    """From the results file itself. Raises FatalError if that does not read."""
    return _summary_of(path, _content(path))


def write_summary(path: Path) -> None:
    """Beside a results file. It only saves time, so a run does not fail for want of it."""
    with contextlib.suppress(FatalError, OSError):
        content = _content(path)
        store_summary(path, _summary_of(path, content), hashlib.sha256(content).hexdigest())


def store_summary(path: Path, run: RunSummary, sha256: str) -> None:
    status = path.stat()
    stored = _SummaryFile(FORMAT_VERSION, status.st_size, status.st_mtime_ns, sha256, run)
    write_bytes(path.with_name(FILE_NAME), msgspec.json.encode(stored))


def stored_summary(path: Path) -> RunSummary | None:
    """The summary beside a results file, if it is of that very file. After a copy, only the content can tell.

    One of another format lacks what a merge needs, and the results file is read in its place.
    """
    try:
        stored, status = msgspec.json.decode(_content(path.with_name(FILE_NAME)), type=_SummaryFile), path.stat()
        if (stored.format_version, stored.results_bytes) != (FORMAT_VERSION, status.st_size):
            return None
        untouched = stored.results_modified_ns == status.st_mtime_ns
        if untouched or stored.results_sha256 == hashlib.sha256(_content(path)).hexdigest():
            return stored.run
    except (FatalError, OSError, ValueError, RecursionError, zlib.error, msgspec.DecodeError):
        pass
    return None


@functools.lru_cache(maxsize=64)
def names_in(packed: bytes) -> list[str]:
    return msgspec.json.decode(zlib.decompressobj().decompress(packed, MAX_FILE_BYTES), type=list[str])


def short_name(test: str) -> str:
    """As `-k` takes it."""
    return test.split("::", 1)[-1]


@functools.lru_cache(maxsize=256)
def _interned(packed: bytes) -> bytes:
    """One copy for all the GPUs that have these names. Raises if they do not unpack."""
    names_in(packed)
    return packed


@functools.lru_cache(maxsize=8)
def _packed(names: tuple[str, ...]) -> bytes:
    return zlib.compress(msgspec.json.encode(names))


def _content(path: Path) -> bytes:
    try:
        # Reading a pipe would never end.
        if not stat.S_ISREG(path.stat().st_mode):
            raise FatalError(f"{path}: not a regular file")
    except OSError as error:
        raise FatalError(f"{path}: cannot be read: {error.strerror}") from error
    return read_bytes(path)


def _summary_of(path: Path, content: bytes) -> RunSummary:
    try:
        encoding = json.detect_encoding(content)
        run = msgspec.json.decode(content if encoding == "utf-8" else content.decode(encoding), type=_Results)
    except msgspec.ValidationError as error:
        raise FatalError(f"{path}: not a results file that this gpuconform reads: {error}") from error
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FatalError(f"{path}: corrupt or truncated: {error}") from error
    if not 1 <= run.format_version <= record.FORMAT_VERSION:
        known = f"this gpuconform reads 1 to {record.FORMAT_VERSION}"
        raise FatalError(f"{path}: field format_version is {run.format_version}, but {known}")
    if not run.devices or len({device.id for device in run.devices}) < len(run.devices):
        raise FatalError(f"{path}: field devices is empty, or names one twice")
    by_device = defaultdict(list)
    for test in run.tests:
        by_device[test.device].append(test)
    try:
        devices = [_device_summary(device, by_device.pop(device.id, [])) for device in run.devices]
    except (ValueError, OverflowError) as error:
        raise FatalError(f"{path}: corrupt: a digest, a share or a time is not a number of its kind") from error
    elsewhere = _tally([test for tests in by_device.values() for test in tests])
    common = {name: getattr(run, name) for name in _Run.__struct_fields__}
    return RunSummary(**common, devices=devices, elsewhere=elsewhere)


def _device_summary(device: Device, tests: Sequence[_Test]) -> DeviceSummary:
    digests: dict[str, int] = {}
    times_us: dict[str, float] = {}
    passed, others, tallied = [], [], []
    software: dict[str, SoftwareFailure] = {}
    known: dict[str, list[str]] = defaultdict(list)
    for test in tests:
        name = test.id.replace(f"[{device.id}-", "[", 1).removesuffix(f"[{device.id}]")
        if test.verdict is not Verdict.FAILED and (problem := _unusable_figure(test)):
            test.verdict, test.reason, test.suspect = Verdict.FAILED, problem, None
        measured = test.measurement if test.verdict in _TIMED else None
        if measured and measured.unit == "us" and 0 < (value := float(measured.value)) < math.inf:
            times_us[f"{measured.key} {measured.case_hash}"] = value
        if test.verdict is Verdict.CONFORMS:
            passed.append(name)
            # The output of a known fault may be anything, and a failure is reported as such.
            for number, digest in enumerate(finding.digest for finding in test.findings if finding.digest):
                digests[name + "'" * number] = int(digest, 16)
        elif measured or test.verdict in (Verdict.FAILED, Verdict.KNOWN_FAULT):
            others.append(name)
            for fault in _known_faults(test):
                known[fault].append(name)
        if test.verdict is Verdict.FAILED and test.suspect is not None and test.suspect != "card":
            software[name] = SoftwareFailure(test.suspect, (test.reason or "no reason given")[:MAX_EXAMPLE_LENGTH])
        else:
            tallied.append(test)
    return DeviceSummary(
        device,
        _tally(tallied),
        Figures(_packed(tuple(digests)), np.array(list(digests.values()), "<u8").tobytes()),
        Figures(_packed(tuple(times_us)), np.array(list(times_us.values()), "<f8").tobytes()),
        _packed(tuple(sorted(passed))),
        _packed(tuple(sorted(others))),
        software,
        dict(known),
    )


def _unusable_figure(test: _Test) -> str | None:
    """Whatever its verdict says, a test has not passed on a figure that is not a number."""
    if (measured := test.measurement) and test.verdict in _TIMED:
        value, is_time = float(measured.value), measured.unit == "us"
        if not math.isfinite(value) or (is_time and value <= 0):
            return f"its {'time' if is_time else 'size'} is not a usable number: {value}"
    for finding in test.findings:
        if finding.share is not None and not finding.known_fault and not math.isfinite(float(finding.share)):
            return f"{finding.check}: its share of the bound is {finding.share}"
    return None


def _known_faults(test: _Test) -> list[str]:
    """Only a finding with a failure shows a fault."""
    faults = sorted({finding.known_fault for finding in test.findings if finding.known_fault and finding.failure})
    return faults or ([test.reason or "with no name"] if test.verdict is Verdict.KNOWN_FAULT else [])


def _tally(tests: Sequence[_Test]) -> Tally:
    counts = Counter([test.verdict for test in tests])
    wanted = [verdict for verdict in counts if verdict.unjudged or verdict is Verdict.FAILED]
    firsts = [next(test for test in tests if test.verdict is verdict) for verdict in wanted]
    examples = {test.verdict: f"{short_name(test.id)}: {test.reason or 'no reason given'}" for test in firsts}
    return Tally(dict(counts), {verdict: text[:MAX_EXAMPLE_LENGTH] for verdict, text in examples.items()})
