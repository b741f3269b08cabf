"""The verdicts of the newest run, grouped so that a fault on eight cards or in a thousand tests is read once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import ExitCode, Verdict
from gpuconform.device.discovery import Device
from gpuconform.report.html.history import card_key
from gpuconform.report.wording import NO_REASON, explanation
from gpuconform.results.baselines.gate import REMEDY
from gpuconform.results.record import CheckRecord, RunRecord, exit_code_of, id_without_device

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class VerdictCounts:
    """The number of tests with each verdict. `exit_code` is what these tests alone would give."""

    counts: Counter[Verdict]

    @property
    def unjudged(self) -> int:
        return sum(count for verdict, count in self.counts.items() if verdict.unjudged)

    @property
    def exit_code(self) -> ExitCode:
        return exit_code_of(self.counts)


@dataclass(frozen=True)
class Reason:
    """Why some tests got a verdict. `cards` are those of `devices` that the run describes."""

    verdict: Verdict
    text: str
    devices: tuple[str, ...]
    cards: tuple[str, ...]


@dataclass(frozen=True)
class ReasonGroup:
    """Tests that all have the same reasons. `names` are their ids without the device."""

    names: list[str]
    reasons: tuple[Reason, ...]
    count: int


@dataclass(frozen=True)
class KnownFaultGroup:
    name: str
    tests: ReasonGroup
    subjects: list[str]
    example: Finding


def grouped(things: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for thing in things:
        groups[key(thing)].append(thing)
    return dict(groups)


def shared_name(test: CheckRecord) -> str:
    return id_without_device(test.id, test.device)


def tally(tests: Iterable[CheckRecord]) -> VerdictCounts:
    return VerdictCounts(Counter(test.verdict for test in tests))


def by_device(run: RunRecord) -> list[tuple[Device, VerdictCounts]]:
    tests = grouped(run.tests, lambda test: test.device)
    return [(device, tally(tests.get(device.id, ()))) for device in run.devices]


def failures(run: RunRecord) -> list[ReasonGroup]:
    """A reason of one test's own comes before one that many share, which is often its consequence."""
    names = defaultdict(list)
    for name, tests in grouped((t for t in run.tests if t.verdict is Verdict.FAILED), shared_name).items():
        names[tuple(_reason(run, same) for same in grouped(tests, _text).values())].append(name)
    groups = [ReasonGroup(same, why, len(same) * sum(len(r.devices) for r in why)) for why, same in names.items()]
    return sorted(groups, key=lambda group: len(group.names) > 1)


def by_reason(run: RunRecord, verdicts: Sequence[Verdict]) -> list[ReasonGroup]:
    """Groups tests by their reason, in the order of `verdicts` and then the commonest first."""

    def why(test: CheckRecord) -> tuple[Verdict, str]:
        # Each of these ends in a command of its own, where one command serves all.
        return test.verdict, _text(test).partition(REMEDY)[0]

    groups = grouped((test for test in run.tests if test.verdict in verdicts), why)
    ordered = sorted(groups.items(), key=lambda item: (verdicts.index(item[0][0]), -len(item[1])))
    return [_group(run, tests, text) for (_, text), tests in ordered]


def known_faults(run: RunRecord) -> list[KnownFaultGroup]:
    seen = ((f.known_fault, f, test) for test in run.tests for f in test.findings if f.known_fault)
    faults = []
    for name, occurrences in sorted(grouped(seen, lambda occurrence: occurrence[0]).items()):
        tests = list({test.id: test for _, _, test in occurrences}.values())
        subjects = sorted({test.parameters.get("subject", test.workload) for test in tests})
        faults.append(KnownFaultGroup(name, _group(run, tests, name), subjects, occurrences[0][1]))
    return faults


def _group(run: RunRecord, tests: Sequence[CheckRecord], text: str) -> ReasonGroup:
    return ReasonGroup(list(dict.fromkeys(map(shared_name, tests))), (_reason(run, tests, text),), len(tests))


def _reason(run: RunRecord, tests: Sequence[CheckRecord], text: str | None = None) -> Reason:
    devices = {test.device for test in tests}
    cards = tuple(card_key(device) for device in run.devices if device.id in devices)
    in_order = tuple(sorted(devices, key=lambda device: (len(device), device)))
    return Reason(tests[0].verdict, text or _text(tests[0]), in_order, cards)


def _text(test: CheckRecord) -> str:
    return explanation(test) or NO_REASON
