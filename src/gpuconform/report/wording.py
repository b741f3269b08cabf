"""The words that the terminal, the page and the exports share, so that all describe a run alike."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from gpuconform.core.outcomes import SUSPECTS, ExitCode, Verdict, escaped
from gpuconform.results.baselines.latency import MODEL_FLOOR
from gpuconform.results.baselines.lookup import without_baseline
from gpuconform.results.formatting import format_value, kernel_diff
from gpuconform.results.record import CheckRecord, HealthFinding, Measurement, RunRecord, Severity

HEADLINES = {
    ExitCode.CONFORMS: "CONFORMS",
    ExitCode.FAILED: "FAILED",
    ExitCode.INTERRUPTED: "INTERRUPTED",
    ExitCode.INTERNAL_ERROR: "INTERNAL ERROR",
    ExitCode.BAD_INPUT: "BAD INPUT",
    ExitCode.NOTHING_CHECKED: "NOTHING WAS CHECKED",
    ExitCode.NOT_JUDGED: "NOT FULLY JUDGED",
    ExitCode.UNFIT: "RUNNER UNFIT",
}
NO_REASON = "no reason was recorded"
ARGUMENTS_SHOWN = 8
GRAVE = ("critical", "warning")


def headline(run: RunRecord) -> str:
    where = ", ".join(device.id for device in run.devices)
    on_cpu = "" if any(device.is_gpu for device in run.devices) else "; no GPU was judged"
    return f"gpuconform: {HEADLINES[run.exit_code]} on {where} (exit {run.exit_code}){on_cpu}"


def selection_text(run: RunRecord) -> str:
    given = run.selection or ()
    more = f" and {len(given) - ARGUMENTS_SHOWN} more arguments" if len(given) > ARGUMENTS_SHOWN else ""
    return escaped(shlex.join(given[:ARGUMENTS_SHOWN])) + more


def explanation(test: CheckRecord) -> str | None:
    """Returns a test's reason and, for a failure, whose fault it probably is."""
    if test.verdict is not Verdict.FAILED or test.suspect is None:
        return test.reason
    on_host = test.suspect == "card" and test.device in ("cpu", "vulkan-software")
    return f"{test.reason or test.verdict}\nThis points to {'this machine' if on_host else SUSPECTS[test.suspect]}."


def what_a_baseline_adds(run: RunRecord) -> str | None:
    """Says what a baseline would catch, if the run lacks one. The caller appends the command that records it."""
    gain = f"to catch a slowdown of {MODEL_FLOOR:.0%} or a growth in memory"
    count = len(without_baseline(run))
    return f"{count} measurements were compared with nothing; {gain}, record one" if count else None


def merged_by_device(findings: Sequence[HealthFinding]) -> list[tuple[HealthFinding, list[str]]]:
    """Lists each finding once, with all the devices that have it."""
    devices = defaultdict(list)
    for finding in findings:
        devices[replace(finding, device="")].append(finding.device)
    return list(devices.items())


def health_lines(
    findings: Sequence[HealthFinding], steps_for: Sequence[str] = get_args(Severity), label: str = "Health"
) -> list[str]:
    lines = []
    for finding, devices in merged_by_device(findings):
        lines.append(f"{label:<15}{finding.severity}: {', '.join(devices)}, {finding.topic}: {finding.message}")
        lines += [f"{'':<17}next: {finding.next_step}"] if finding.severity in steps_for else []
    return list(map(escaped, lines))


def printable(text: str) -> str:
    """Makes one line of the text, with escape codes and other control characters spelled out."""
    return escaped(" ".join(text.splitlines()))


def kernel_change(before: Sequence[str], after: Sequence[str]) -> list[tuple[str, str]]:
    """Lists the kernels that went and came, as (label, kernel name)."""
    new, gone = kernel_diff(before, after)
    return [("No longer runs", name) for name in gone] + [("Runs now", name) for name in new]


def notes(measurement: Measurement) -> list[tuple[str, str]]:
    """Lists the notes as (label, text), the likeliest cause of a change first."""
    found = kernel_change(measurement.baseline_kernels, measurement.kernels)
    if measurement.kernels and not found:
        found += [("Kernel", name) for name in dict.fromkeys(measurement.kernels)]
    if measurement.earlier:
        found.append(("Attempts", f"{len(measurement.earlier) + 1}, of which this is the last"))
    if measurement.fresh:
        found.append(
            ("In fresh processes", "; ".join(format_value(value, measurement.unit) for value in measurement.fresh))
        )
    if measurement.dropped:
        found.append(("Samples dropped as throttled", f"{measurement.dropped:,}"))
    if measurement.first_call_us is not None:
        found.append(("First call", format_value(measurement.first_call_us, "us")))
    if measurement.pinned:
        found.append(("Baseline", "pinned to this card"))
    return found
