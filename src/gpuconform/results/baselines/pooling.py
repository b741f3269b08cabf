"""From the runs of a refresh to baseline entries, and to the entries that no test measures any more."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.device.discovery import Hardware
from gpuconform.operators.subjects import DTYPE_NAMES
from gpuconform.results.baselines.entries import ByCard, entry_of
from gpuconform.results.baselines.gate import MEASURED_ON_HOST
from gpuconform.results.baselines.storage import Baseline, Entry, Provenance
from gpuconform.results.record import CheckRecord, Measurement, RunRecord

NAMED_IN_A_REFUSAL = 5
PRECISIONS = {*DTYPE_NAMES.values(), "tf32"}

Target = tuple[Hardware, str | None]
"""Names a baseline's file: the hardware, and the card that it is pinned to."""


@dataclass(frozen=True)
class MeasuringTest:
    """A measuring test that the suite has. `case` ends the key of its entry, and begins with any `subject`."""

    device: str
    workload: str
    case: str
    subject: str | None = None
    built_in: bool = True


def require_sound(run: RunRecord) -> None:
    """Refuse a run whose figures must not become what later runs are held to."""
    unusable = [t for t in run.tests if t.measurement and not is_number(t.measurement)]
    refuse(unusable, "measured something that is not a number", ExitCode.FAILED)
    refuse([test for test in run.tests if test.verdict is Verdict.FAILED], "failed", ExitCode.FAILED)
    code = run.exit_code or ExitCode.NOT_JUDGED
    refuse([test for test in run.tests if test.verdict.unjudged], "got no verdict", code)
    if run.exit_code not in (ExitCode.CONFORMS, ExitCode.NOTHING_CHECKED):
        raise FatalError(f"nothing was written: the run ended with exit code {run.exit_code}", run.exit_code)
    if not _measured(run):
        raise FatalError(
            "nothing was written: no test that measures time or memory was selected", ExitCode.NOTHING_CHECKED
        )


def pool(
    runs: Sequence[RunRecord], built_in_only: bool = False, pin: bool = False, reason: str | None = None
) -> list[Baseline]:
    """One baseline for each kind of hardware, over all its cards. With `pin`, one of each card's times."""
    first = runs[0]
    pooled: dict[Target, dict[str, ByCard]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for run in runs:
        require_sound(run)
        if different := (_measured(run).keys() ^ _measured(first).keys()) - _left_to(first, run):
            raise FatalError(
                f"nothing was written: not every process measured {min(different)[1]}", ExitCode.NOT_JUDGED
            )
        devices = {device.id: device for device in run.devices}
        for (name, key), measurement in _measured(run).items():
            if measurement.unit == "us" or not pin:
                device = devices[name]
                pooled[device.hardware, device.uuid if pin else None][key][device.uuid or name].append(measurement)
    if not pooled:
        raise FatalError("nothing was written: only times are pinned, and none was selected", ExitCode.NOTHING_CHECKED)

    marked = (test for test in first.tests if any(finding.check == MEASURED_ON_HOST for finding in test.findings))
    on_host, baselines = {test.measurement.key for test in marked if test.measurement}, []
    for (kind, card), by_key in pooled.items():
        cards = (card,) if card else tuple(d.uuid for d in first.devices if d.hardware == kind and d.uuid)
        provenance = Provenance(first.suite_version, len(runs), cards, first.stack, reason, built_in_only)
        entries = {key: entry_of(by_card, first.started, pinned=bool(card)) for key, by_card in by_key.items()}
        entries |= {key: replace(entries[key], host_dependent=True) for key in entries.keys() & on_host}
        baselines.append(Baseline(kind, entries, {first.started: provenance}, card))
    return baselines


def unmeasured(stored: Baseline, tests: Sequence[MeasuringTest]) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """The entries that none of this hardware's tests has: orphans, and those that may be of a user's other kernels."""
    live = {(test.workload, test.case) for test in tests}
    subjects = {(test.workload, test.subject) for test in tests}
    orphaned: dict[str, Entry] = {}
    unloaded: dict[str, Entry] = {}
    for key, entry in sorted(stored.entries.items()):
        workload, case = key.partition("/")[0], key.split("/", 2)[-1]
        if (workload, case) not in live:
            certain = stored.provenance[entry.provenance].built_in_only or (workload, _subject_of(case)) in subjects
            (orphaned if certain else unloaded)[key] = entry
    return orphaned, unloaded


def is_number(measurement: Measurement) -> bool:
    """No time is zero or less. A part of memory can be."""
    given = (measurement.value, measurement.floor, measurement.baseline, measurement.tolerance, *measurement.samples)
    finite = all(math.isfinite(figure) for figure in given if figure is not None)
    return finite and (measurement.unit != "us" or min((measurement.value, *measurement.samples)) > 0)


def refuse(tests: Sequence[CheckRecord], problem: str, code: ExitCode, among: str = "the selected tests") -> None:
    if tests:
        # repr keeps the control characters of a user's message away from the terminal.
        lines = (repr(f"{test.id}: {test.reason or test.verdict}")[1:-1] for test in tests[:NAMED_IN_A_REFUSAL])
        raise FatalError("\n  ".join((f"nothing was written: {len(tests)} of {among} {problem}", *lines)), code)


def _measured(run: RunRecord) -> dict[tuple[str, str], Measurement]:
    passed = (test for test in run.tests if test.verdict is Verdict.CONFORMS)
    return {(test.device, test.measurement.key): test.measurement for test in passed if test.measurement}


def _left_to(first: RunRecord, later: RunRecord) -> set[tuple[str, str]]:
    """Memory that repeats is read by the first process alone, so a later one does not have those tests at all."""
    had = {test.id for test in later.tests}
    others = (test for test in first.tests if test.id not in had)
    return {(t.device, t.measurement.key) for t in others if t.measurement and t.measurement.unit != "us"}


def _subject_of(case: str) -> str | None:
    """A subject's id ends in its precision. Its name may hold one too, so "fft-fp32-v2-fp32" is not "fft-fp32"."""
    words = case.split("-")
    ends = [place for place, word in enumerate(words, 1) if word in PRECISIONS]
    return "-".join(words[: ends[-1]]) if ends else None
