"""known-faults.toml: faults in a library's or a user's code, as data. An entry excuses only what it describes."""

import math
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

import pydantic
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from gpuconform.core.finding import CRASH, Finding
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import FatalError
from gpuconform.core.reading import read_bytes, validate_versioned
from gpuconform.device.discovery import Device
from gpuconform.device.stack import STACK_NAMES
from gpuconform.results.record import function_of

FILE_NAME = "known-faults.toml"
FORMAT_VERSION = 1
SCHEMA = pydantic.ConfigDict(strict=True, extra="forbid")
RUN_FIELDS = ("model", "level", "seed")
DEFAULT_ERROR_LIMIT = 2.0
"""The error of an output that is wrong throughout, but no larger than the right one, stays below this."""

FORMER_TESTS = {
    "test_every_layer_and_the_logits_are_within_their_bounds": "test_every_layer_is_within_its_bounds",
    "test_the_benchmark_learns_to_axons_criterion": None,
}
"""The tests of 0.1.0 that a user's file may still name in `shown_by`, each with its present name if it has one."""


@pydantic.with_config(SCHEMA)
@dataclass(frozen=True)
class KnownFault:
    """One entry of known-faults.toml. It describes its failures by either `cases` or `failures`.

    `cases` is a regular expression on a failure's text, and an error of `error_below` or more is another fault. If the
    fault `crashes` the process, the trials that match are left out. `failures` maps each test to the signatures of its
    failures, each with a limit on its error.

    In a run like one that it was `recorded_on`, the fault must show in the tests of `failures` or `shown_by`. It need
    not show in the subjects of `also_in`, which reach the faulty code on some cards or shapes only.
    """

    subjects: tuple[str, ...]
    versions: dict[str, str]
    reason: str
    cases: str | None = None
    failures: dict[str, dict[str, float]] = field(default_factory=dict)
    also_in: tuple[str, ...] = ()
    hardware: str = "*"
    architectures: tuple[str, ...] = ()
    shown_by: tuple[str, ...] = ()
    recorded_on: tuple[dict[str, str | int], ...] = ()
    report: str | None = None
    error_below: float | None = None
    crashes: bool = False

    def __post_init__(self) -> None:
        if (self.cases is None) != bool(self.failures):
            raise ValueError("give either cases or failures")
        try:
            if self.cases is not None and re.search(self.cases, ""):
                raise ValueError("cases matches every failure")
        except re.error as error:
            raise ValueError(f"cases is no regular expression: {error}") from error
        if not (self.shown_by or self.crashes or self.failures):
            raise ValueError("shown_by must name a test that shows the fault, so that a fix is noticed")
        _check_names("versions", self.versions, STACK_NAMES)
        _check_recorded_on(self.recorded_on)
        for specifier in self.versions.values():
            SpecifierSet(specifier)
        for name in self.architectures:
            if not re.fullmatch(r"sm_\d+|cpu|vulkan", name):
                raise ValueError(f"architectures names {name!r}; give such as sm_90, or cpu")

    def explains(self, finding: Finding, test: str) -> bool:
        """Whether a failure is this fault. A crash never is, since the cases after it would go unjudged."""
        if self.cases is None:
            limit = self.failures.get(test, {}).get(signature(finding))
        elif re.search(self.cases, f"{finding.check}: {finding.failure}"):
            limit = self.error_below if self.error_below is not None else DEFAULT_ERROR_LIMIT
        else:
            limit = None
        if limit is None or finding.check == CRASH:
            return False
        return limit == math.inf or (self.error_below is None if finding.error is None else finding.error < limit)

    def crashes_on(self, trial: str, test: str) -> bool:
        if self.cases is None:
            return f"{CRASH}: [{trial}]" in self.failures.get(test, {})
        return self.crashes and bool(re.search(self.cases, f"[{trial}]"))

    def holds_on(self, device: Device, stack: Mapping[str, str]) -> bool:
        if self.architectures and (device.architecture or device.kind) not in self.architectures:
            return False
        try:
            return fnmatchcase(device.hardware.model, self.hardware) and all(
                SpecifierSet(wanted).contains(Version(stack.get(name, "unknown")).base_version)
                for name, wanted in self.versions.items()
            )
        except InvalidVersion:
            return False


@pydantic.with_config(SCHEMA)
@dataclass(frozen=True)
class _KnownFaultsFile:
    format_version: int
    recorded_on: tuple[dict[str, str | int], ...] = ()
    fault: dict[str, KnownFault] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_recorded_on(self.recorded_on)


def signature(finding: Finding) -> str:
    """Return what stays the same when a failure recurs: its check, its trial and, unless values failed, its message."""
    trial, message = re.match(r"(\[[^;]*; [^\]]*\])? ?(.*)", finding.failure or "").groups("")  # type: ignore[union-attr]
    words = "" if finding.error is not None or finding.check == CRASH else re.sub(r"\b(0x\w+|\d[\d,.]*)", "#", message)
    return " ".join(filter(None, (f"{finding.check}:", trial, words)))


def key_of_test(node_id: str, parameters: Mapping[str, str]) -> str:
    """Return a test's name and parameters, which are the same on every device and in a stored record."""
    return f"{function_of(node_id.rpartition('::')[2])}[{'-'.join(parameters[name] for name in sorted(parameters))}]"


def describe_run(device: Device, stack: Mapping[str, str], level: Level | str, seed: int) -> dict[str, str]:
    """Return all that `recorded_on` may name. A MIG profile is part of the model, as libraries pick other kernels."""
    model = str(replace(device.hardware, power_limit_w=None))
    return {"model": model, **stack, "level": str(level), "seed": str(seed)}


def parse_known_faults(path: Path, content: bytes) -> dict[str, KnownFault]:
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FatalError(f"{path}: not TOML in UTF-8: {error}") from error
    file = validate_versioned(path, document, _KnownFaultsFile, FORMAT_VERSION)
    return {name: replace(f, recorded_on=f.recorded_on or file.recorded_on) for name, f in file.fault.items()}


def read_known_faults(folders: Sequence[Path], test_folders: Collection[Path] = ()) -> dict[str, KnownFault]:
    """Read the entries of each folder's file. Given `test_folders`, refuse one that names a test that they lack."""
    sources = (path.read_text("utf-8") for folder in test_folders for path in folder.glob("test_*.py"))
    tests = {name for source in sources for name in re.findall(r"^def (test_\w+)", source, re.MULTILINE)}
    tests.update(FORMER_TESTS)
    faults: dict[str, KnownFault] = {}
    for path in (folder / FILE_NAME for folder in folders if (folder / FILE_NAME).exists()):
        for name, fault in parse_known_faults(path, read_bytes(path)).items():
            if test_folders and (unknown := [test for test in fault.shown_by if test not in tests]):
                problem = f"there is no test {unknown[0]!r}; give the name of a test function, with no parameters"
                raise FatalError(f"{path}: field fault > {name} > shown_by: {problem}")
            faults[name] = replace(fault, shown_by=tuple(FORMER_TESTS.get(test) or test for test in fault.shown_by))
    return faults


def faults_on(faults: Mapping[str, KnownFault], device: Device, run: Mapping[str, str]) -> dict[str, KnownFault]:
    """Select the faults that hold in a run from `describe_run`. Each keeps only the `recorded_on` that match it."""

    def matches_run(recorded: Mapping[str, str | int]) -> bool:
        return all(run.get(name) == str(value) for name, value in recorded.items())

    return {
        name: replace(fault, recorded_on=tuple(filter(matches_run, fault.recorded_on)))
        for name, fault in faults.items()
        if fault.holds_on(device, run)
    }


class SubjectFaults:
    """The known faults of one test's subject on its device. `test` is from `key_of_test`."""

    def __init__(self, faults: Mapping[str, KnownFault], subject: str, test: str) -> None:
        self.faults = {name: f for name, f in faults.items() if _matches_any(subject, f.subjects + f.also_in)}
        self._subject, self._test = subject, test

    def excuse(self, finding: Finding) -> Finding:
        """Mark a failure with the fault that explains it, if one does."""
        if finding.failure and not finding.known_fault:
            name = next((name for name, fault in self.faults.items() if fault.explains(finding, self._test)), None)
            return replace(finding, known_fault=name)
        return finding

    def avoid(self, trial: str) -> str | None:
        """Name the fault that would crash the process on this trial, if one would."""
        return next((name for name, fault in self.faults.items() if fault.crashes_on(trial, self._test)), None)

    def missing_from(self, findings: Sequence[Finding]) -> list[str]:
        """List the faults that this test should have shown and did not."""
        seen = {finding.known_fault for finding in findings}
        return [
            name
            for name, fault in self.faults.items()
            if name not in seen and _matches_any(self._subject, fault.subjects)
            if function_of(self._test) in fault.shown_by or self._test in fault.failures
        ]


def _matches_any(subject: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(subject, pattern) for pattern in patterns)


def _check_recorded_on(runs: Sequence[Mapping[str, object]]) -> None:
    for run in runs:
        _check_names("recorded_on", run, (*RUN_FIELDS, *STACK_NAMES))


def _check_names(field_name: str, names: Collection[str], known: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{field_name} names {unknown[0]!r}; choose from {', '.join(known)}")
