"""The doctor's findings for a terminal. The verdict comes last, where it stays in sight."""

from collections import Counter
from collections.abc import Iterator

from gpuconform.core.outcomes import ExitCode, escaped
from gpuconform.doctor.examination import MACHINE, Examination
from gpuconform.health.recording import Recording
from gpuconform.report.wording import health_lines

HEADLINES = {
    ExitCode.CONFORMS: "READY",
    ExitCode.NOTHING_CHECKED: "NO GPU TO JUDGE",
    ExitCode.NOT_JUDGED: "HEALTH UNKNOWN",
    ExitCode.UNFIT: "NOT READY",
}


def summary_lines(examination: Examination) -> Iterator[str]:
    rows = [("Stack", ", ".join(f"{name} {version}" for name, version in examination.stack.items()))]
    rows += [("Device", f"{name}: {_described(gpu)}") for name, gpu in examination.gpus.items()]
    rows += [("Device", adapter) for adapter in examination.vulkan]
    yield from (escaped(f"{label:<15}{text}") for label, text in rows)
    yield from health_lines([finding for finding in examination.findings if finding.device != MACHINE])
    yield from health_lines([finding for finding in examination.findings if finding.device == MACHINE], label="Install")
    counts = Counter(finding.severity for finding in examination.findings)
    tally = ", ".join(f"{count} {severity}" for severity, count in counts.items()) or "nothing found"
    yield f"gpuconform doctor: {HEADLINES[examination.exit_code]} (exit {examination.exit_code}); {tally}"


def _described(gpu: Recording) -> str:
    heat, limit = gpu.last("temperature_c"), gpu.last("power_limit_mw")
    parts = (gpu.name, gpu.uuid, heat and f"{heat} °C", limit and f"limit {limit / 1000:g} W")
    return ", ".join(part for part in parts if part) or "unreadable"
