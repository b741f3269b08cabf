"""Release 0.1.0 stored no section in the profiles of qgemm and decode. This makes one from their rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gpuconform.core.outcomes import FatalError, Verdict
from gpuconform.core.reading import validate_versioned
from gpuconform.device.discovery import Device
from gpuconform.profile.decode import DecodePlan, Generation, Setting, UntimedSetting
from gpuconform.profile.plan import Row
from gpuconform.profile.qgemm.plan import ProjectionTimes, profile_of
from gpuconform.profile.section import FORMAT_VERSION, ReportSection


@dataclass(frozen=True)
class _QgemmFile:
    format_version: int
    rows: list[ProjectionTimes]


@dataclass(frozen=True)
class _DecodeFile:
    format_version: int
    bits: int
    group_size: Literal["32", "64", "128", "row"]
    rows: list[Generation]
    left_out: list[UntimedSetting]


def section_from_rows(path: Path, document: dict[str, Any], device: Device) -> ReportSection:
    try:
        if "left_out" not in document:
            return profile_of(validate_versioned(path, document, _QgemmFile, FORMAT_VERSION).rows, device).section
        stored = validate_versioned(path, document, _DecodeFile, FORMAT_VERSION)
        rows: dict[Setting, Row[Generation]] = {generation.run: Row(generation) for generation in stored.rows}
        for one in stored.left_out:
            ended_early = Verdict.NOT_RUN if one.reason == "the command ended early" else Verdict.NOT_APPLICABLE
            rows[one.run] = Row(None, Verdict.UNFIT if one.throttled else ended_early, one.reason)
        group = None if stored.group_size == "row" else int(stored.group_size)
        return DecodePlan(device, list(rows), stored.bits, group, repeats=1).profile(rows).section
    except (ArithmeticError, LookupError, ValueError) as error:
        raise FatalError(f"{path}: field rows cannot be shown: {type(error).__name__}: {error}") from error
