"""The short verdict that ends a run, and the table of memory before it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from gpuconform.core.finding import DECLINED, FIXED, TORCH_CHANGED
from gpuconform.core.outcomes import Suspect, Verdict, escaped
from gpuconform.report.shares import nan_as_worst
from gpuconform.report.wording import GRAVE, health_lines, selection_text, what_a_baseline_adds
from gpuconform.results.baselines.gate import REMEDY
from gpuconform.results.baselines.latency import sensitivities
from gpuconform.results.formatting import first_few, format_value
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
FAILURES_SHOWN = 20
MAX_NAMES = 5
CAUSES: dict[Suspect, str] = {
    "card": "the card: the suite's own code is right and in time on healthy ones",
    "library": "a vendor's library",
    "kernel": "your kernel",
    "suite": "the suite or its records, and not to what was judged",
}
KNOWN_FAULT_HINT = "to keep it from failing later runs: gpuconform known-fault add RUN -k EXPR --reason TEXT"


def verdict_lines(run: RunRecord) -> list[str]:
    rows = list(_rows(run))
    width = max(14, *(len(label) for label, _ in rows))
    lines = [f"{label:<{width}} {text}" for label, text in rows]
    if not run.health and any(device.is_cuda for device in run.devices):
        return [*lines, f"{'Health':<{width}} nothing found"]
    return lines + health_lines(run.health, steps_for=GRAVE)


def earlier_failure_lines(earlier: RunRecord | None, replay: Callable[[str], str]) -> list[str]:
    """Lists the failures of a resumed run's earlier parts, of which pytest knows nothing."""
    failed = [test for test in earlier.tests if test.verdict is Verdict.FAILED] if earlier else []
    lines = []
    for test in failed[:FAILURES_SHOWN]:
        reason = (test.reason or test.verdict).partition("\n")[0]
        lines += [escaped(f"FAILED before the run was resumed: {test.id} - {reason}"), f"  {replay(test.id)}"]
    more = len(failed) - FAILURES_SHOWN
    return lines + ([f"and {more} more, which results.json holds"] if more > 0 else [])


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
    parts = f" in {len(run.resumed) + 1} parts" if run.resumed else ""
    yield "Run", f"level {run.level}, seed {run.seed}, {run.duration_s:.0f} s{parts}"
    if run.conditions:
        yield "", "to finish it, repeat the command with --resume"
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
    yield from _failure_rows(run)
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


def _failure_rows(run: RunRecord) -> Iterator[tuple[str, str]]:
    yield from _suspect_rows(run)
    findings = [finding for test in run.tests for finding in test.findings]
    if known := {finding.known_fault for finding in findings if finding.known_fault}:
        yield "Known faults", escaped(", ".join(sorted(known)))
    if fixed := {f.check.removeprefix(FIXED) for f in findings if f.remark and f.check.startswith(FIXED)} - known:
        yield "Fixed", escaped(f"{', '.join(sorted(fixed))}: known from other runs, and absent from this one")
    changed = sorted({f.check for f in findings if f.remark and f.check.startswith(TORCH_CHANGED)})
    for text in changed[:MAX_NAMES]:
        yield "Torch state", escaped(text.removeprefix(TORCH_CHANGED))
    if len(changed) > MAX_NAMES:
        yield "Torch state", f"and {len(changed) - MAX_NAMES} more, which results.json holds"
    declined: Counter[str] = Counter()
    for finding in (finding for finding in findings if finding.remark and finding.check.startswith(DECLINED)):
        declined[finding.check.removeprefix(DECLINED)] += int(finding.amount or 1)
    for reason, count in declined.most_common(MAX_NAMES):
        yield "Declined", escaped(f"{count} × {reason}")
    if len(declined) > MAX_NAMES:
        yield "Declined", f"and {len(declined) - MAX_NAMES} more reasons, which results.json holds"


def _suspect_rows(run: RunRecord) -> Iterator[tuple[str, str]]:
    failed = [test for test in run.tests if test.verdict is Verdict.FAILED and test.suspect]
    suspects, gpus = {test.suspect for test in failed}, {device.id for device in run.devices if device.is_gpu}
    for suspect, cause in CAUSES.items():
        if tests := [test for test in failed if test.suspect == suspect]:
            on_gpu = any(test.device in gpus for test in tests)
            cause = cause if on_gpu else cause.replace("the card", "this machine")
            yield "Points to", escaped(f"{cause} ({len(tests)} failed: {_names(tests)})")
    if "card" in suspects and suspects & {"library", "kernel"}:
        yield "", "a sick device fails other code too, so look at it first"
    elif "library" in suspects:
        yield "", KNOWN_FAULT_HINT


def _names(tests: Sequence[CheckRecord]) -> str:
    names = (f"{test.workload} {test.parameters.get('subject', '')}".strip() for test in tests)
    return first_few(list(dict.fromkeys(names)), MAX_NAMES)
