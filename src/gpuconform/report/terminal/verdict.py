"""The short verdict that ends a run, and the table of memory before it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gpuconform.core.outcomes import Verdict
from gpuconform.report.shares import nan_as_worst
from gpuconform.report.terminal.failures import failure_rows
from gpuconform.report.wording import GRAVE, health_lines, selection_text, what_a_baseline_adds
from gpuconform.results.baselines.gate import REMEDY
from gpuconform.results.baselines.latency import sensitivities
from gpuconform.results.formatting import format_value
from gpuconform.results.record import BETTER, CheckRecord, RunRecord

STACK_SHOWN = (
    "driver",
    "cuda",
    "cudnn",
    "cublas",
    "vulkan",
    "wgpu",
    "torch",
    "cupy",
    "numba",
    "transformers",
    "python",
)
REASONS_SHOWN = 5


def verdict_lines(run: RunRecord) -> list[str]:
    rows = list(_rows(run))
    width = max(14, *(len(label) for label, _ in rows))
    lines = [f"{label:<{width}} {text}" for label, text in rows]
    if not run.health and any(device.is_cuda for device in run.devices):
        return [*lines, f"{'Health':<{width}} nothing found"]
    return lines + health_lines(run.health, steps_for=GRAVE)


def memory_lines(run: RunRecord) -> list[str]:
    """Makes a table of each model's memory, with a row for each part and a column for each meter."""
    tables: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for test in run.tests:
        if test.measurement and test.parameters.keys() == {"model", "part", "meter"}:
            row = tables[f"{test.parameters['model']} on {test.device}"][test.parameters["part"]]
            row[test.parameters["meter"]] = format_value(test.measurement.value, test.measurement.unit)
    lines = []
    for title, rows in tables.items():
        meters = sorted({meter for row in rows.values() for meter in row})
        lines.append(f"{title:<20}" + "".join(f"{meter:>16}" for meter in meters))
        for part, row in rows.items():
            lines.append(f"  {part.replace('_', ' '):<18}" + "".join(f"{row.get(meter, '-'):>16}" for meter in meters))
    return lines


def _rows(run: RunRecord) -> Iterator[tuple[str, str]]:
    for device in run.devices:
        yield "Device", f"{device.id}: {device.hardware}" + (f", {device.uuid}" if device.uuid else "")
    for reason in run.left_out:
        yield "Left out", reason
    yield "Stack", ", ".join(f"{name} {run.stack[name]}" for name in STACK_SHOWN if name in run.stack)
    yield "Run", f"level {run.level}, seed {run.seed}, {run.duration_s:.0f} s"
    if run.selection:
        yield "Selection", f"only a part of the level: {selection_text(run)}"
    for workload in dict.fromkeys(test.workload for test in run.tests):
        counts = Counter(test.verdict for test in run.tests if test.workload == workload)
        yield f"  {workload}", ", ".join(f"{counts[v]} {_plural(v)}" for v in Verdict if counts[v])

    shares = [(f.share, f.check, t) for t in run.tests for f in t.findings if f.share is not None and not f.known_fault]
    if shares:
        share, check, test = max(shares, key=lambda used: nan_as_worst(used[0]))
        yield "Worst share", f"{share:.2f} of a bound: {test.workload} {test.case}, {check}"
    yield from _baseline_rows(run)
    if gain := what_a_baseline_adds(run):
        yield "No baseline", f"{gain}: {run.refresh_command}"
    yield from failure_rows(run)
    yield from _reasons("Not applicable", [test for test in run.tests if test.verdict is Verdict.NOT_APPLICABLE])
    unjudged = [test for test in run.tests if test.verdict.unjudged]
    missing = [test for test in unjudged if test.verdict is Verdict.NO_BASELINE]
    if len(missing) > REASONS_SHOWN:
        causes = Counter((test.reason or test.verdict).partition(REMEDY)[0] for test in missing)
        yield from (("Not judged", f"{count} × {cause}") for cause, count in causes.most_common(REASONS_SHOWN))
        yield "", f"record them with: {run.refresh_command}"
        unjudged = [test for test in unjudged if test.verdict is not Verdict.NO_BASELINE]
    elif not unjudged:
        yield "Not judged", "nothing"
    yield from _reasons("Not judged", unjudged)


def _baseline_rows(run: RunRecord) -> Iterator[tuple[str, str]]:
    compared = [m for test in run.tests if (m := test.measurement) and m.comparison]
    if not compared:
        return
    counts = Counter(m.comparison for m in compared)
    text = ", ".join(f"{count} {comparison}" for comparison, count in counts.most_common())
    changes = [(m.value / m.baseline - 1, m.key) for m in compared if m.unit == "us" and m.baseline]
    if changes:
        text += f"; times from {min(changes)[0]:+.1%} to {max(changes)[0]:+.1%} ({max(changes)[1]})"
    yield "Baselines", text
    if limits := sensitivities(run):
        typical, (largest, key) = limits[len(limits) // 2][0], limits[-1]
        yield "", f"smallest slowdown that would show: {typical:.1%} for a typical time, {largest:.1%} for {key}"
    if pinned := sum(m.pinned for m in compared):
        yield "", f"{pinned} pinned to their card"
    if others := [m.key for m in compared if m.baseline_kernels]:
        yield "", f"{len(others)} ran other kernels than their baseline, such as {others[0]}"
    if dropped := sum(m.dropped for m in compared):
        yield "", f"{dropped} samples were dropped, since the GPU was throttled"
    for pin in sorted({m.pinned for m in compared if m.comparison in BETTER}):
        yield "", f"to keep the gain: {run.refresh_command}{' --pin' * pin}"


def _reasons(label: str, tests: Sequence[CheckRecord]) -> Iterator[tuple[str, str]]:
    reasons = Counter(test.reason or test.verdict for test in tests)
    for reason, count in reasons.most_common(REASONS_SHOWN):
        yield label, f"{count} × {reason}"
    if len(reasons) > REASONS_SHOWN:
        yield label, f"and {len(reasons) - REASONS_SHOWN} more reasons, which `-rs` lists"


def _plural(verdict: Verdict) -> str:
    return "conform" if verdict is Verdict.CONFORMS else verdict.replace("-", " ")
