"""From a run's reviewed measurements to baseline entries."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpuconform.core.outcomes import ABORTED, ExitCode, FatalError, Verdict
from gpuconform.results.baselines.entries import entry_of
from gpuconform.results.baselines.gate import BASELINE, GATE_CHECKS, is_too_loose
from gpuconform.results.baselines.lookup import without_baseline
from gpuconform.results.baselines.pooling import Target, is_number, refuse
from gpuconform.results.baselines.storage import Baseline, Entry, Provenance
from gpuconform.results.baselines.vetting import scatters
from gpuconform.results.record import BETTER, WORSE, CheckRecord, Measurement, RunRecord, critical

UNKNOWN = "unknown"

Measured = tuple[CheckRecord, Measurement]


def differing(run: RunRecord) -> list[CheckRecord]:
    """What is taken in where no tests are named."""
    let_off = {test.id for test in without_baseline(run)}

    def differs(test: CheckRecord) -> bool:
        changed = test.measurement is not None and test.measurement.comparison in (*WORSE, *BETTER)
        return changed or test.verdict is Verdict.NO_BASELINE or test.id in let_off

    return list(filter(differs, run.tests))


def accepted(
    run: RunRecord, selected: Sequence[CheckRecord], reason: str, stored: Callable[[Target], Mapping[str, Entry]]
) -> list[Baseline]:
    """A pinned time stays pinned, and a noisy one is left out. Raises FatalError if the tests cannot be trusted."""
    _require_sound(run, selected)
    devices = {device.id: device for device in run.devices}
    pooled: dict[Target, dict[str, list[Measured]]] = defaultdict(lambda: defaultdict(list))
    for test in selected:
        if test.measurement and not is_noisy(test):
            device = devices[test.device]
            target = device.hardware, device.uuid if test.measurement.pinned else None
            pooled[target][test.measurement.key].append((test, test.measurement))

    baselines = []
    for (hardware, card), by_key in pooled.items():
        old, uuids = stored((hardware, card)), {name: device.uuid or name for name, device in devices.items()}
        entries = {key: _entry(measured, uuids, old.get(key), run.started) for key, measured in by_key.items()}
        cards = {devices[test.device].uuid for measured in by_key.values() for test, _ in measured}
        source = Provenance(run.suite_version, 1, tuple(sorted(filter(None, cards))), run.stack, reason.strip())
        baselines.append(Baseline(hardware, entries, {run.started: source}, card))
    return baselines


def is_noisy(test: CheckRecord) -> bool:
    """With no baseline to hold them against, the gate has not looked at the samples."""
    m = test.measurement
    return m is not None and (m.comparison == "inconclusive" if m.comparison else scatters(m))


def require_reason(reason: str) -> None:
    if not any(character.isprintable() and not character.isspace() for character in reason):
        raise FatalError("--reason is empty; say why the new figures are right, for whoever reads the baseline later")
    try:
        reason.encode()
    except UnicodeEncodeError as error:
        raise FatalError(f"--reason is not valid UTF-8, at character {error.start + 1}") from error


def _require_sound(run: RunRecord, selected: Sequence[CheckRecord]) -> None:
    if run.exit_code in ABORTED:
        raise FatalError(f"nothing was written: the run was cut short, with exit code {run.exit_code}", run.exit_code)
    measuring = [test for test in selected if test.measurement]
    unhealthy = {finding.device for finding in critical(run.health)}
    refuse([test for test in measuring if test.device in unhealthy], "ran on a GPU of critical health", ExitCode.UNFIT)
    known = {device.id for device in run.devices}
    refuse([test for test in measuring if test.device not in known], "name no device of the run", ExitCode.BAD_INPUT)
    unusable = [test for test in measuring if test.measurement and not is_number(test.measurement)]
    refuse(unusable, "measured something that is not a number", ExitCode.FAILED)

    # A kernel that is fast because it is wrong must not set the pace, whether or not -k names its other tests.
    implementations, named = set(map(_implementation, measuring)), {test.id for test in selected}
    concerned = [
        test
        for test in run.tests
        if test.id in named
        or (not test.measurement and (_implementation(test) in implementations or test.workload == UNKNOWN))
    ]
    related = "the selected tests and those of their subjects' numerics"
    wrong = [test for test in concerned if test.verdict is Verdict.FAILED and not _failed_only_its_baseline(test)]
    refuse(wrong, "failed", ExitCode.FAILED, related)
    # NVML does not know of every disturbance, so one that it does know of taints the card's other figures.
    cards = {test.device for test in selected}
    unfit = [test for test in run.tests if test.verdict is Verdict.UNFIT and test.device in cards]
    refuse(unfit, "found the GPU busy or throttled", ExitCode.UNFIT, "the run's tests")
    # With no baseline, a throttled timing is no verdict of its own, and only the sensors tell of it.
    slowed = {f.device for f in run.health if (f.topic, f.severity) == ("clocks", "warning")}
    ungated = [test for test in measuring if test.verdict is Verdict.NOT_APPLICABLE and test.device in slowed]
    refuse(ungated, "ran on a GPU that was throttled at times", ExitCode.UNFIT)
    refuse(list(filter(_left_open, concerned)), "got no verdict", ExitCode.NOT_JUDGED, related)
    advice = "run it again with the subject's other tests, or use `baseline refresh`"
    unchecked = [replace(test, reason=advice) for test in _unchecked(run, measuring)]
    refuse(unchecked, "timed a subject whose values the run did not check", ExitCode.NOT_JUDGED)
    if not measuring:
        raise FatalError("nothing was written: no selected test measured time or memory", ExitCode.NOTHING_CHECKED)


def _failed_only_its_baseline(test: CheckRecord) -> bool:
    others = [f for f in test.findings if f.failure and not f.known_fault and f.check != BASELINE]
    return test.measurement is not None and test.measurement.comparison in WORSE and not others


def _left_open(test: CheckRecord) -> bool:
    return test.verdict.unjudged and not (test.verdict is Verdict.NO_BASELINE and test.measurement)


def _unchecked(run: RunRecord, measuring: Sequence[CheckRecord]) -> list[CheckRecord]:
    """The times of subjects whose answers this run did not look at. Those tests are in the file that times them."""

    def place(test: CheckRecord) -> object:
        return test.id.partition("::")[0], _implementation(test)

    def checks_values(test: CheckRecord) -> bool:
        return any(not (f.failure or f.remark or f.check in GATE_CHECKS) for f in test.findings)

    judged = (Verdict.CONFORMS, Verdict.KNOWN_FAULT)
    checked = {place(test) for test in run.tests if test.verdict in judged and checks_values(test)}
    timed = (test for test in measuring if test.measurement and test.measurement.unit == "us")
    return [test for test in timed if place(test) not in checked and not checks_values(test)]


def _entry(measured: Sequence[Measured], uuids: Mapping[str, str], old: Entry | None, provenance: str) -> Entry:
    tests, measurements = [test for test, _ in measured], [m for _, m in measured]
    first, middle = measurements[0], statistics.median(m.value for m in measurements)
    if any(abs(m.value - middle) > m.floor for m in measurements):
        apart = [replace(test, reason=f"{m.value:,.2f} {m.unit}") for test, m in measured]
        refuse(apart, "disagree between cards; name the sound card in -k, as in 'cuda0 and ...'", ExitCode.NOT_JUDGED)
    by_card = {uuids[test.device]: [m] for test, m in measured}
    if old and is_too_loose(old):
        old = None
    if old and (old.case_hash, old.unit) == (first.case_hash, first.unit):
        # One process shows nothing of the spread between processes, so what the last refresh found stays.
        return entry_of(by_card, provenance, first.pinned, old.spread * (middle / old.value if old.unit == "us" else 1))
    if old and first.baseline is not None:
        outdated = [replace(test, reason="run it again, and accept that run") for test in tests]
        refuse(outdated, "are of a case that has changed since the run", ExitCode.NOT_JUDGED)
    if first.pinned:
        unknown = [replace(test, reason="record it with `baseline refresh --pin`") for test in tests]
        refuse(unknown, "have no pinned entry whose spread could be kept", ExitCode.NOT_JUDGED)
    return entry_of(by_card, provenance)


def _implementation(test: CheckRecord) -> tuple[str, str, str | None]:
    return test.device, test.workload, test.parameters.get("subject")
