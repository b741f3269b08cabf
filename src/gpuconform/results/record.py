"""results.json: one record for each test. Every report and baseline is made from this alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pydantic

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import ExitCode, Suspect, Verdict
from gpuconform.core.reading import read_versioned
from gpuconform.device.discovery import Device

FORMAT_VERSION = 1
FILE_NAME = "results.json"
# JSON has no NaN or infinity, and a failed check may hold either, so they are written as strings.
SCHEMA = pydantic.ConfigDict(extra="forbid", ser_json_inf_nan="strings")

Unit = Literal["us", "bytes"]
Comparison = Literal["same", "faster", "slower", "smaller", "larger", "inconclusive"]
Severity = Literal["unknown", "note", "warning", "critical"]
WORSE, BETTER = ("slower", "larger"), ("faster", "smaller")


@dataclass(frozen=True)
class Measurement:
    """All figures are in `unit`. `floor` is the least tolerance that a model's baseline made from it may have.

    `tolerance` is the smallest change that could have failed. A slow time is taken again: `value` and `samples` are
    then of the last attempt, `earlier` holds the samples of the others, and `fresh` the values of other processes.
    `baseline_kernels` is set only where they differ from `kernels`.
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


@pydantic.with_config(SCHEMA)
@dataclass(frozen=True)
class CheckRecord:
    """One test. `reason` explains any verdict but a pass. A failure with no `suspect` counts as the card's."""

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


@dataclass(frozen=True)
class HealthFinding:
    """What a GPU's sensors showed about `topic`. "unknown" is a sensor that could not be read."""

    device: str
    topic: str
    severity: Severity
    message: str
    next_step: str


@pydantic.with_config(SCHEMA)
@dataclass(frozen=True)
class RunRecord:
    """`refresh_command` would record baselines for this run's devices. `left_out` says what back end one lacks.

    `selection` holds the arguments that narrowed the level's tests. It is empty for a whole run, and None if unknown.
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


def read_run(path: Path) -> RunRecord:
    """From a results file, or the folder that holds one."""
    return read_versioned(path / FILE_NAME if path.is_dir() else path, RunRecord, FORMAT_VERSION)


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
