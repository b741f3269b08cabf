"""From the runs of a refresh to baseline entries, and to the entries that no test measures any more."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.device.discovery import Hardware
from gpuconform.operators.subjects import DTYPE_NAMES
from gpuconform.results.baselines.entries import ByCard, entry_of
from gpuconform.results.baselines.gate import MEASURED_ON_HOST
from gpuconform.results.baselines.storage import Baseline, Entry, Provenance
from gpuconform.results.record import OF_ALL_DEVICES, CheckRecord, Measurement, RunRecord

MAX_TESTS_NAMED = 5
PRECISIONS = {*DTYPE_NAMES.values(), "tf32"}
USERS_MODEL = "-model."
"""What follows the subject in a case of `--model`."""

BaselineId = tuple[Hardware, str | None]
"""What identifies a baseline file: the hardware, and the UUID of the card that it is pinned to."""


@dataclass(frozen=True)
class MeasuringTest:
    """A test that measures time or memory. `case` is the end of its entry's key, and begins with any `subject`."""

    device: str
    workload: str
    case: str
    subject: str | None = None
    built_in: bool = True


def require_clean_run(run: RunRecord) -> None:
    """Refuse a run whose figures must not become a baseline."""
    unusable = [t for t in run.tests if t.measurement and not t.measurement.is_valid]
    refuse_if_any(unusable, "measured something that is not a number", ExitCode.FAILED)
    refuse_if_any([test for test in run.tests if test.verdict is Verdict.FAILED], "failed", ExitCode.FAILED)
    code = run.exit_code or ExitCode.NOT_JUDGED
    refuse_if_any([test for test in run.tests if test.verdict.unjudged], "got no verdict", code)
    if run.exit_code not in (ExitCode.CONFORMS, ExitCode.NOTHING_CHECKED):
        raise FatalError(f"nothing was written: the run ended with exit code {run.exit_code}", run.exit_code)
    if not _measured(run):
        raise FatalError(
            "nothing was written: no test that measures time or memory was selected", ExitCode.NOTHING_CHECKED
        )


def pool(
    runs: Sequence[RunRecord], built_in_only: bool = False, pin: bool = False, reason: str | None = None
) -> list[Baseline]:
    """Make one baseline for each kind of hardware, over all its cards. With `pin`, make one of each card's times."""
    first = runs[0]
    pooled: dict[BaselineId, dict[str, ByCard]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for run in runs:
        require_clean_run(run)
        if different := (_measured(run).keys() ^ _measured(first).keys()) - _first_process_only(first, run):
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


def orphaned_entries(stored: Baseline, tests: Sequence[MeasuringTest]) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """Split the entries that no test measures into sure orphans, and those of a user's unloaded files or other GPUs."""
    live = {(test.workload, test.case) for test in tests}
    subjects = {(test.workload, test.subject) for test in tests}
    orphaned: dict[str, Entry] = {}
    unloaded: dict[str, Entry] = {}
    for key, entry in sorted(stored.entries.items()):
        workload, case = key.partition("/")[0], key.split("/", 2)[-1]
        if (workload, case) not in live:
            certain = stored.provenance[entry.provenance].built_in_only or (workload, _subject_of(case)) in subjects
            needs_options = USERS_MODEL in case or OF_ALL_DEVICES.search(case)
            (orphaned if certain and not needs_options else unloaded)[key] = entry
    return orphaned, unloaded


def refuse_if_any(
    tests: Sequence[CheckRecord], problem: str, code: ExitCode, among: str = "the selected tests"
) -> None:
    """End the command if there are any `tests`, and name the first few."""
    if tests:
        # repr keeps the control characters of a user's message away from the terminal.
        lines = (repr(f"{test.id}: {test.reason or test.verdict}")[1:-1] for test in tests[:MAX_TESTS_NAMED])
        raise FatalError("\n  ".join((f"nothing was written: {len(tests)} of {among} {problem}", *lines)), code)


def _measured(run: RunRecord) -> dict[tuple[str, str], Measurement]:
    passed = (test for test in run.tests if test.verdict is Verdict.CONFORMS)
    return {(test.device, test.measurement.key): test.measurement for test in passed if test.measurement}


def _first_process_only(first: RunRecord, later: RunRecord) -> set[tuple[str, str]]:
    """Return the memory measurements that a later process leaves out, since they repeat exactly."""
    had = {test.id for test in later.tests}
    others = (test for test in first.tests if test.id not in had)
    return {(t.device, t.measurement.key) for t in others if t.measurement and t.measurement.unit != "us"}


def _subject_of(case: str) -> str | None:
    """Cut a case after its last precision, which ends a subject's id: "fft-fp32-v2-fp32" is not "fft-fp32"."""
    words = case.split("-")
    ends = [index for index, word in enumerate(words, 1) if word in PRECISIONS]
    return "-".join(words[: ends[-1]]) if ends else None
