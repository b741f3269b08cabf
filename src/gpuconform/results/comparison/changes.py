"""What got worse or better from one run to another. See docs/fleet/comparing.md."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

from gpuconform.core.outcomes import ABORTED, ExitCode, Verdict
from gpuconform.results.comparison.pairing import pair_tests
from gpuconform.results.formatting import changed_kernels, format_value
from gpuconform.results.record import CheckRecord, HealthFinding, Measurement, RunRecord, critical

MIN_ERROR_RATIO = 2
"""An error has changed once it has doubled or halved, which is one bit of accuracy."""

MIN_SHARE_DIFFERENCE = 0.05
"""Errors within this share of the bound from each other are equal: near zero, a ratio says nothing."""

VERDICT_RANKS = {Verdict.CONFORMS: 0, Verdict.KNOWN_FAULT: 1, Verdict.FAILED: 2}
UNGATED = (Verdict.NO_BASELINE, Verdict.NOT_APPLICABLE)
"""The verdicts of a measurement that had no baseline."""

Topic = Literal["verdict", "health", "error", "memory", "time", "kernels", "bits"]


class Direction(Enum):
    WORSE = auto()
    BETTER = auto()
    NOT_JUDGED = auto()
    STILL_FAILING = auto()
    CHANGED = auto()
    """Such a change is shown, but does not affect the exit code."""


@dataclass(frozen=True)
class Change:
    """One difference between two runs. `size` orders the changes of a topic, the largest first."""

    topic: Topic
    direction: Direction
    test: str
    old: str
    new: str
    detail: str = ""
    size: float = 0.0


@dataclass(frozen=True)
class RunComparison:
    """The changes between two runs.

    `compared` counts the tests that both judged, `added` those that only the new one judged, and `outputs` the outputs
    of which both have a digest.
    """

    old: RunRecord
    new: RunRecord
    changes: tuple[Change, ...]
    compared: int
    added: int
    outputs: int

    def having(self, direction: Direction) -> list[Change]:
        return [change for change in self.changes if change.direction is direction]

    @property
    def exit_code(self) -> ExitCode:
        if self.having(Direction.WORSE):
            return ExitCode.FAILED
        if self.new.exit_code in ABORTED:
            return self.new.exit_code
        # A failed test takes precedence in NEW's own exit code, and may be one that does not count here.
        unfit_tests = any(test.verdict is Verdict.UNFIT for test in self.new.tests)
        if self.new.exit_code == ExitCode.UNFIT or unfit_tests or critical(self.new.health):
            return ExitCode.UNFIT
        if not self.compared:
            return ExitCode.NOTHING_CHECKED
        return ExitCode.NOT_JUDGED if self.having(Direction.NOT_JUDGED) else ExitCode.CONFORMS


def compare_runs(old: RunRecord, new: RunRecord) -> RunComparison:
    changes = [*_unexplained_end(new), *_uncorrectable_errors(old, new)]
    compared = added = outputs = 0
    old_cards, new_cards = ({device.id: device.uuid for device in run.devices} for run in (old, new))
    same_inputs = (old.seed, old.level) == (new.seed, new.level)
    for name, before, after in pair_tests(old, new):
        changes += _verdict_change(name, before, after)
        if after is not None:
            judged_before = before and (before.verdict in VERDICT_RANKS or _comparable(before, after))
            added += after.verdict in VERDICT_RANKS and not judged_before
            same_card = before is not None and old_cards.get(before.device) == new_cards.get(after.device)
            changes += _measurement_change(name, before, after, same_card)
            changes += _error_changes(name, before, after, same_inputs)
        if before is None or after is None:
            continue
        compared += {before.verdict, after.verdict} <= VERDICT_RANKS.keys() or _comparable(before, after)
        if old.seed == new.seed:
            was, now = _digests(before), _digests(after)
            outputs += len(both := [check for check in now if check in was])
            changes += [Change("bits", Direction.CHANGED, name, was[c], now[c]) for c in both if was[c] != now[c]]
    return RunComparison(old, new, tuple(sorted(changes, key=lambda change: -change.size)), compared, added, outputs)


def _unexplained_end(run: RunRecord) -> Iterator[Change]:
    """Report a run that ended badly outside all of its tests, as when a worker never starts."""
    verdicts = {test.verdict for test in run.tests}
    ended = ("the run", "-", f"exit code {run.exit_code}", "none of its tests says why; see its log")
    if run.exit_code == ExitCode.FAILED and Verdict.FAILED not in verdicts:
        yield Change("verdict", Direction.WORSE, *ended)
    elif run.exit_code in (ExitCode.NOTHING_CHECKED, ExitCode.NOT_JUDGED) and not any(v.unjudged for v in verdicts):
        yield Change("verdict", Direction.NOT_JUDGED, *ended)


def _uncorrectable_errors(old: RunRecord, new: RunRecord) -> Iterator[Change]:
    """Report new ECC errors that NEW only warns of: those from between the runs, or from beside a MIG instance."""

    def by_card(run: RunRecord) -> dict[str | None, HealthFinding]:
        uuids = {device.id: device.uuid for device in run.devices}
        found = (one for one in run.health if one.topic == "ECC" and one.message.startswith("uncorrectable"))
        return {uuids.get(finding.device): finding for finding in found}

    before, cards = by_card(old), {device.uuid for device in old.devices}
    for uuid, now in by_card(new).items():
        was = before[uuid].message if uuid in before else "none"
        # After a rise in OLD, the count that NEW starts with is not known to be higher.
        between = uuid in cards and was != now.message and " rose " not in was
        if now.severity == "warning" and (between or " rose " in now.message):
            yield Change("health", Direction.WORSE, now.device, was, now.message, now.next_step)


def _verdict_change(name: str, old: CheckRecord | None, new: CheckRecord | None) -> Iterator[Change]:
    if direction := _verdict_direction(old, new):
        was, now = (str(test.verdict) if test else "absent" for test in (old, new))
        yield Change("verdict", direction, name, was, now, (new.reason if new else None) or "")


def _verdict_direction(old: CheckRecord | None, new: CheckRecord | None) -> Direction | None:
    if new is None or new.verdict is Verdict.NOT_APPLICABLE:
        if old is None or (old.verdict is Verdict.NOT_APPLICABLE and old.measurement is None):
            return None
        # A test that needs no baseline still measures, and OLD's figure takes the baseline's place.
        stands_in = new and old.verdict in (Verdict.CONFORMS, *UNGATED) and _comparable(old, new)
        return None if stands_in else Direction.NOT_JUDGED
    if new.verdict.unjudged:
        return None if old and old.verdict in UNGATED and _comparable(old, new) else Direction.NOT_JUDGED
    if old is None or old.verdict not in VERDICT_RANKS:
        return Direction.WORSE if new.verdict is Verdict.FAILED else None
    if old.verdict is not new.verdict:
        return Direction.WORSE if VERDICT_RANKS[new.verdict] > VERDICT_RANKS[old.verdict] else Direction.BETTER
    # One failure must not hide another that came later.
    if _faults(new) - _faults(old):
        return Direction.WORSE
    return Direction.STILL_FAILING if new.verdict is Verdict.FAILED else None


def _faults(test: CheckRecord) -> set[str]:
    """Name the failed checks of a failed test, or else the known faults that it shows."""
    if test.verdict is not Verdict.FAILED:
        return test.known_faults
    return {finding.check for finding in test.unexcused_failures} or {"raised"}


def _error_changes(name: str, old: CheckRecord | None, new: CheckRecord, same_inputs: bool) -> Iterator[Change]:
    before = _worst_shares(old) if old else {}
    for check, now in _worst_shares(new).items():
        was = before.get(check)
        shown = (name, "-" if was is None else f"{was:.3g}", f"{now:.3g}")
        if math.isnan(now) and was is not None and math.isnan(was) and new.verdict is Verdict.FAILED:
            continue
        if math.isnan(now) or (math.isinf(now) and new.verdict is not Verdict.FAILED):
            yield Change("error", Direction.WORSE, *shown, f"{check}: not a number", math.inf)
        elif was is not None and math.isnan(was):
            yield Change("error", Direction.NOT_JUDGED, *shown, f"{check}: OLD's is not a number")
        elif was is not None and max(was, now) > max(
            MIN_ERROR_RATIO * min(was, now), min(was, now) + MIN_SHARE_DIFFERENCE
        ):
            direction = Direction.WORSE if now > was else Direction.BETTER
            yield Change("error", direction if same_inputs else Direction.CHANGED, *shown, check, abs(now - was))


def _worst_shares(test: CheckRecord) -> dict[str, float]:
    """Return each check's worst share of its bound. Known faults are left out, as their errors may be of any size."""
    shares: dict[str, list[float]] = {}
    for finding in test.findings:
        if finding.share is not None and not finding.known_fault:
            shares.setdefault(finding.check, []).append(finding.share)
    return {check: math.nan if any(map(math.isnan, used)) else max(used) for check, used in shares.items()}


def _digests(test: CheckRecord) -> dict[str, str]:
    return {finding.check: finding.digest for finding in test.findings if finding.digest}


def _measurement_change(name: str, old: CheckRecord | None, new: CheckRecord, same_card: bool) -> Iterator[Change]:
    was, now = old.measurement if old else None, new.measurement
    if (either := now or was) is None:
        return

    def change(direction: Direction, detail: str, size: float = 0.0) -> Change:
        before, after = (format_value(m.value, m.unit) if m else "-" for m in (was, now))
        return Change("time" if either.unit == "us" else "memory", direction, name, before, after, detail, size)

    kernels = changed_kernels(was.kernels, now.kernels) if was and now else None
    if now is None:
        if new.verdict is Verdict.CONFORMS:
            yield change(Direction.NOT_JUDGED, "NEW has no measurement")
    elif not now.is_valid:
        yield change(Direction.WORSE, "not a usable number", math.inf)
    elif old is None or was is None:
        return
    elif (was.case_hash, was.unit) != (now.case_hash, now.unit):
        yield change(Direction.NOT_JUDGED, "the case has changed, so the figures are of different work")
    elif not was.is_valid:
        yield change(Direction.NOT_JUDGED, "OLD's figure is not a usable number")
    elif _comparable(old, new) and abs(now.value - was.value) > (tolerance := _tolerance(was, now, same_card)):
        increase, limit = now.value - was.value, was.value + tolerance
        if now.unit == "us":
            size = abs(increase) / was.value
            detail = f"{increase / was.value:+.1%}, tolerance {tolerance / was.value:.1%}"
            detail += f"; {kernels}" if kernels else ""
        else:
            size, detail = abs(increase), f"{'+' * (increase > 0)}{format_value(increase, 'bytes')}, tolerance "
            detail += format_value(tolerance, "bytes")
        if increase > 0 and min(now.samples, default=now.value) <= limit:
            yield change(Direction.NOT_JUDGED, f"{detail}; too noisy: samples lie on both sides of the limit")
        else:
            yield change(Direction.WORSE if increase > 0 else Direction.BETTER, detail, size)
    elif kernels:
        yield replace(change(Direction.CHANGED, kernels), topic="kernels")


def _tolerance(old: Measurement, new: Measurement, same_card: bool) -> float:
    """Return what the gate would allow if OLD's figure were the baseline. A time's tolerance grows with the time."""
    for gated in (old, new):
        if gated.tolerance is not None and gated.baseline is not None:
            scale = old.value / gated.baseline if old.unit == "us" and gated.baseline > 0 else 1
            # A tolerance that is pinned to a card holds only if both figures are that card's.
            return max(0 if old.pinned and new.pinned and same_card else old.floor, gated.tolerance * scale)
    return old.floor


def _has_usable_measurement(test: CheckRecord) -> bool:
    disturbed = test.verdict.unjudged and test.verdict is not Verdict.NO_BASELINE
    return test.measurement is not None and test.measurement.is_valid and not disturbed


def _comparable(old: CheckRecord, new: CheckRecord) -> bool:
    return _has_usable_measurement(old) and _has_usable_measurement(new)
