"""results.json: one record for each test. Every report and baseline is made from this alone."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import pydantic

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import ExitCode, Suspect, Verdict
from gpuconform.core.reading import read_large_versioned, read_versioned, require_regular_file
from gpuconform.device.discovery import Device

FORMAT_VERSION = 1
FILE_NAME = "results.json"
# JSON has no NaN or infinity, and a failed check may hold either, so they are written as strings.
SCHEMA = pydantic.ConfigDict(extra="forbid", ser_json_inf_nan="strings")

Unit = Literal["us", "bytes"]
Comparison = Literal["same", "faster", "slower", "smaller", "larger", "inconclusive"]
Severity = Literal["unknown", "note", "warning", "critical"]
OF_ALL_DEVICES = re.compile(r"-\d+ranks\b")
"""This marks the ids and the keys of tests that span a run's devices. Their records are those of the first device."""

WORSE, BETTER = ("slower", "larger"), ("faster", "smaller")


@dataclass(frozen=True, slots=True)
class Measurement:
    """A time or an amount of memory, and how it compares with its baseline. All figures are in `unit`.

    `floor` is the least tolerance that a GPU model's baseline made from it may have, and `tolerance` is the smallest
    change that could have failed. A slow time is measured again: `value` and `samples` are then of the last attempt,
    `earlier` holds the samples of the others, and `fresh` the values that new processes measured. `baseline_kernels` is
    set only where they differ from `kernels`. `dropped` counts the samples that were left out for throttling.
    """

    key: str
    case_hash: str
    unit: Unit
    value: float
    floor: float
    samples: tuple[float, ...] = ()
    baseline: float | None = None
    tolerance: float | None = None
    comparison: Comparison | None = None
    pinned: bool = False
    kernels: tuple[str, ...] = ()
    baseline_kernels: tuple[str, ...] = ()
    first_call_us: float | None = None
    earlier: tuple[tuple[float, ...], ...] = ()
    fresh: tuple[float, ...] = ()
    dropped: int = 0

    @property
    def is_valid(self) -> bool:
        """Whether every figure is finite and every time is positive. A share of memory may be zero or less."""
        figures = (self.value, self.floor, self.baseline, self.tolerance, *self.samples)
        finite = all(math.isfinite(figure) for figure in figures if figure is not None)
        return finite and (self.unit != "us" or min((self.value, *self.samples)) > 0)


@pydantic.with_config(SCHEMA)
@dataclass(frozen=True, slots=True)
class CheckRecord:
    """One test's outcome. `reason` explains any verdict but a pass. A failure with no `suspect` is the card's."""

    id: str
    verdict: Verdict
    device: str = "unknown"
    workload: str = "unknown"
    parameters: dict[str, str] = field(default_factory=dict)
    reason: str | None = None
    duration_s: float = 0.0
    findings: tuple[Finding, ...] = ()
    measurement: Measurement | None = None
    suspect: Suspect | None = None

    @property
    def case(self) -> str:
        return "-".join(self.parameters.values())

    @property
    def unexcused_failures(self) -> list[Finding]:
        """The failed findings that no known fault explains."""
        return [finding for finding in self.findings if finding.failure and not finding.known_fault]

    @property
    def known_faults(self) -> set[str]:
        """The known faults that the test shows. A finding that names one but has no failure says that it is fixed."""
        return {finding.known_fault for finding in self.findings if finding.known_fault and finding.failure}


@dataclass(frozen=True)
class HealthFinding:
    """What a GPU's sensors showed about `topic`. The severity is "unknown" if a sensor could not be read."""

    device: str
    topic: str
    severity: Severity
    message: str
    next_step: str


@dataclass(frozen=True)
class Conditions:
    """What a stopped run shares with the one that resumes it, besides the other fields of its record.

    `inputs` has the options of each device's workloads. `files` has fingerprints of their files and the user's kernels.
    """

    options: dict[str, str]
    inputs: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)


@pydantic.with_config(SCHEMA)
@dataclass(frozen=True)
class RunRecord:
    """One run of the suite, as results.json holds it.

    `refresh_command` would record baselines for its devices, and `left_out` names the backends that could not be used.
    `selection` holds the arguments that narrowed the level's tests. It is empty for a whole run, and None if unknown.
    Only a run that can be resumed has `conditions`. `resumed` holds the start of each part after the first.
    """

    suite_version: str
    started: str
    duration_s: float
    level: str
    seed: int
    devices: tuple[Device, ...]
    stack: dict[str, str]
    refresh_command: str
    exit_code: ExitCode
    tests: tuple[CheckRecord, ...]
    format_version: int = FORMAT_VERSION
    left_out: tuple[str, ...] = ()
    host: str | None = None
    health: tuple[HealthFinding, ...] = ()
    selection: tuple[str, ...] | None = None
    conditions: Conditions | None = None
    resumed: tuple[str, ...] = ()

    @property
    def start_time(self) -> datetime | None:
        """`started` in UTC, or None if it is not a date and time in ISO 8601."""
        try:
            started = datetime.fromisoformat(self.started)
            return started.astimezone(UTC) if started.tzinfo else started.replace(tzinfo=UTC)
        except (ValueError, OverflowError):
            return None


def read_run(path: Path) -> RunRecord:
    """Read a results file, or the one that a folder holds."""
    return read_versioned(path / FILE_NAME if path.is_dir() else path, RunRecord, FORMAT_VERSION)


def read_run_in_bulk(path: Path) -> RunRecord:
    """Read one of the many results files of a fleet or of a history, where speed counts."""
    return read_large_versioned(require_regular_file(path), RunRecord, FORMAT_VERSION)


def short_id(test_id: str) -> str:
    """Return a test's id without its file, as `-k` takes it."""
    return test_id.split("::", 1)[-1]


def function_of(test_id: str) -> str:
    """Return a test's id or name without its parameters."""
    return test_id.partition("[")[0]


def id_without_device(test_id: str, device_id: str) -> str:
    """Return a test's id without its device, which is the same on every card."""
    return test_id.replace(f"[{device_id}-", "[", 1).removesuffix(f"[{device_id}]")


def by_severity(findings: Iterable[HealthFinding]) -> tuple[HealthFinding, ...]:
    order = ("critical", "warning", "unknown", "note")
    return tuple(sorted(findings, key=lambda finding: order.index(finding.severity)))


def critical(findings: Iterable[HealthFinding]) -> list[HealthFinding]:
    return [finding for finding in findings if finding.severity == "critical"]


def exit_code_of(verdicts: Iterable[Verdict]) -> ExitCode:
    """A run is green only if something was judged and nothing was left open."""
    seen = set(verdicts)
    if Verdict.FAILED in seen:
        return ExitCode.FAILED
    if Verdict.UNFIT in seen:
        return ExitCode.UNFIT
    if any(verdict.unjudged for verdict in seen):
        return ExitCode.NOT_JUDGED
    return ExitCode.CONFORMS if seen & {Verdict.CONFORMS, Verdict.KNOWN_FAULT} else ExitCode.NOTHING_CHECKED
