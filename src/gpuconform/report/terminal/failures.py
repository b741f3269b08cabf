"""The rows of the verdict that say whose fault a failure probably is, and what was excused or declined."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpuconform.core.finding import DECLINED, FIXED, TORCH_CHANGED
from gpuconform.core.outcomes import Suspect, Verdict, escaped
from gpuconform.results.record import CheckRecord, RunRecord

MAX_NAMES = 5
CAUSES: dict[Suspect, str] = {
    "card": "the card: the suite's own code is right and in time on healthy ones",
    "library": "a vendor's library",
    "kernel": "your kernel",
    "suite": "the suite or its records, and not to what was judged",
}
KNOWN_FAULT_HINT = "to keep it from failing later runs: gpuconform known-fault add RUN -k EXPR --reason TEXT"


def failure_rows(run: RunRecord) -> Iterator[tuple[str, str]]:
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
    names = list(dict.fromkeys(f"{test.workload} {test.parameters.get('subject', '')}".strip() for test in tests))
    return ", ".join(names[:MAX_NAMES]) + (f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else "")
