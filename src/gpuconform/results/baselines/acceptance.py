"""From a run's reviewed measurements to baseline entries."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpuconform.core.outcomes import ABORTED, ExitCode, FatalError, Verdict
from gpuconform.results.baselines.entries import entry_of
from gpuconform.results.baselines.gate import BASELINE, GATE_CHECKS, is_too_loose
from gpuconform.results.baselines.lookup import without_baseline
from gpuconform.results.baselines.pooling import BaselineId, refuse_if_any
from gpuconform.results.baselines.storage import Baseline, Entry, Provenance
from gpuconform.results.baselines.vetting import samples_scatter
from gpuconform.results.record import BETTER, WORSE, CheckRecord, Measurement, RunRecord, critical

Measured = tuple[CheckRecord, Measurement]


def differing_tests(run: RunRecord) -> list[CheckRecord]:
    """List the tests that differ from their baseline or have none. These are accepted if -k names no others."""
    no_baseline = {test.id for test in without_baseline(run)}

    def differs(test: CheckRecord) -> bool:
        changed = test.measurement is not None and test.measurement.comparison in (*WORSE, *BETTER)
        return changed or test.verdict is Verdict.NO_BASELINE or test.id in no_baseline

    return list(filter(differs, run.tests))


def accepted_baselines(
    run: RunRecord, selected: Sequence[CheckRecord], reason: str, stored: Callable[[BaselineId], Mapping[str, Entry]]
) -> list[Baseline]:
    """Make baselines of the selected tests, or raise FatalError if those cannot be trusted.

    A pinned time stays pinned, and a noisy one is left out.
    """
    _require_acceptable(run, selected)
    devices = {device.id: device for device in run.devices}
    pooled: dict[BaselineId, dict[str, list[Measured]]] = defaultdict(lambda: defaultdict(list))
    for test in selected:
        if test.measurement and not is_noisy(test):
            device = devices[test.device]
            baseline_id = device.hardware, device.uuid if test.measurement.pinned else None
            pooled[baseline_id][test.measurement.key].append((test, test.measurement))

    baselines = []
    for (hardware, card), by_key in pooled.items():
        old, uuids = stored((hardware, card)), {name: device.uuid or name for name, device in devices.items()}
        entries = {key: _entry(measured, uuids, old.get(key), run.started) for key, measured in by_key.items()}
        cards = {devices[test.device].uuid for measured in by_key.values() for test, _ in measured}
        source = Provenance(run.suite_version, 1, tuple(sorted(filter(None, cards))), run.stack, reason.strip())
        baselines.append(Baseline(hardware, entries, {run.started: source}, card))
    return baselines


def is_noisy(test: CheckRecord) -> bool:
    """Whether a test's samples are too noisy. Where it had no baseline, the gate has not looked at them."""
    m = test.measurement
    return m is not None and (m.comparison == "inconclusive" if m.comparison else samples_scatter(m))


def _require_acceptable(run: RunRecord, selected: Sequence[CheckRecord]) -> None:
    if run.exit_code in ABORTED:
        raise FatalError(f"nothing was written: the run was cut short, with exit code {run.exit_code}", run.exit_code)
    measuring = [test for test in selected if test.measurement]
    unhealthy = {finding.device for finding in critical(run.health)}
    refuse_if_any(
        [test for test in measuring if test.device in unhealthy], "ran on a GPU of critical health", ExitCode.UNFIT
    )
    known = {device.id for device in run.devices}
    refuse_if_any(
        [test for test in measuring if test.device not in known], "name no device of the run", ExitCode.BAD_INPUT
    )
    unusable = [test for test in measuring if test.measurement and not test.measurement.is_valid]
    refuse_if_any(unusable, "measured something that is not a number", ExitCode.FAILED)

    # A kernel that is fast because it is wrong must not set the pace, whether or not -k names its other tests.
    subjects, named = set(map(_subject, measuring)), {test.id for test in selected}
    relevant = [
        test
        for test in run.tests
        if test.id in named or (not test.measurement and (_subject(test) in subjects or test.workload == "unknown"))
    ]
    related = "the selected tests and those of their subjects' numerics"
    wrong = [test for test in relevant if test.verdict is Verdict.FAILED and not _failed_only_its_baseline(test)]
    refuse_if_any(wrong, "failed", ExitCode.FAILED, related)
    # NVML does not know of every disturbance, so one that it does know of taints the card's other figures.
    cards = {test.device for test in selected}
    unfit = [test for test in run.tests if test.verdict is Verdict.UNFIT and test.device in cards]
    refuse_if_any(unfit, "found the GPU busy or throttled", ExitCode.UNFIT, "the run's tests")
    # With no baseline, a throttled timing is no verdict of its own, and only the sensors tell of it.
    slowed = {f.device for f in run.health if (f.topic, f.severity) == ("clocks", "warning")}
    ungated = [test for test in measuring if test.verdict is Verdict.NOT_APPLICABLE and test.device in slowed]
    refuse_if_any(ungated, "ran on a GPU that was throttled at times", ExitCode.UNFIT)
    refuse_if_any(list(filter(_has_no_verdict, relevant)), "got no verdict", ExitCode.NOT_JUDGED, related)
    advice = "run it again with the subject's other tests, or use `baseline refresh`"
    unchecked = [replace(test, reason=advice) for test in _timed_but_unchecked(run, measuring)]
    refuse_if_any(unchecked, "timed a subject whose values the run did not check", ExitCode.NOT_JUDGED)
    if not measuring:
        raise FatalError("nothing was written: no selected test measured time or memory", ExitCode.NOTHING_CHECKED)


def _failed_only_its_baseline(test: CheckRecord) -> bool:
    others = [finding for finding in test.unexcused_failures if finding.check != BASELINE]
    return test.measurement is not None and test.measurement.comparison in WORSE and not others


def _has_no_verdict(test: CheckRecord) -> bool:
    return test.verdict.unjudged and not (test.verdict is Verdict.NO_BASELINE and test.measurement)


def _timed_but_unchecked(run: RunRecord, measuring: Sequence[CheckRecord]) -> list[CheckRecord]:
    """List the timed tests of subjects whose values no test of the same file checked in this run."""

    def file_and_subject(test: CheckRecord) -> object:
        return test.id.partition("::")[0], _subject(test)

    def checks_values(test: CheckRecord) -> bool:
        return any(not (f.failure or f.remark or f.check in GATE_CHECKS) for f in test.findings)

    judged = (Verdict.CONFORMS, Verdict.KNOWN_FAULT)
    checked = {file_and_subject(test) for test in run.tests if test.verdict in judged and checks_values(test)}
    timed = (test for test in measuring if test.measurement and test.measurement.unit == "us")
    return [test for test in timed if file_and_subject(test) not in checked and not checks_values(test)]


def _entry(measured: Sequence[Measured], uuids: Mapping[str, str], old: Entry | None, provenance: str) -> Entry:
    tests, measurements = [test for test, _ in measured], [m for _, m in measured]
    first, median = measurements[0], statistics.median(m.value for m in measurements)
    if any(abs(m.value - median) > m.floor for m in measurements):
        apart = [replace(test, reason=f"{m.value:,.2f} {m.unit}") for test, m in measured]
        refuse_if_any(
            apart, "disagree between cards; name the sound card in -k, as in 'cuda0 and ...'", ExitCode.NOT_JUDGED
        )
    by_card = {uuids[test.device]: [m] for test, m in measured}
    if old and is_too_loose(old):
        old = None
    if old and (old.case_hash, old.unit) == (first.case_hash, first.unit):
        # One process shows nothing of the spread between processes, so what the last refresh found stays.
        return entry_of(by_card, provenance, first.pinned, old.spread * (median / old.value if old.unit == "us" else 1))
    if old and first.baseline is not None:
        outdated = [replace(test, reason="run it again, and accept that run") for test in tests]
        refuse_if_any(outdated, "are of a case that has changed since the run", ExitCode.NOT_JUDGED)
    if first.pinned:
        unknown = [replace(test, reason="record it with `baseline refresh --pin`") for test in tests]
        refuse_if_any(unknown, "have no pinned entry whose spread could be kept", ExitCode.NOT_JUDGED)
    return entry_of(by_card, provenance)


def _subject(test: CheckRecord) -> tuple[str, str, str | None]:
    return test.device, test.workload, test.parameters.get("subject")
