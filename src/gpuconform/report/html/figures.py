"""The figures of the newest run: measurements against their baselines, and the shares of bounds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from gpuconform.core.outcomes import Verdict
from gpuconform.report.html.verdicts import grouped, shared_name
from gpuconform.report.shares import nan_as_worst
from gpuconform.report.wording import kernel_change, notes
from gpuconform.results.record import BETTER, CheckRecord, Measurement, RunRecord


@dataclass(frozen=True)
class Gauge:
    """A measurement beside its baseline.

    `tolerances` is how far above the baseline it lies. That is None without a baseline, and infinite for a NaN.
    """

    test: CheckRecord
    measurement: Measurement
    tolerances: float | None

    @property
    def gain(self) -> bool:
        return self.measurement.comparison in BETTER

    @property
    def other_kernels(self) -> bool:
        return bool(kernel_change(self.measurement.baseline_kernels, self.measurement.kernels))

    @property
    def notes(self) -> list[tuple[str, str]]:
        """A measurement that plainly matched its baseline, as nearly all do, gets no notes."""
        m = self.measurement
        eventful = m.comparison not in ("same", None) or m.earlier or m.fresh or m.dropped or self.other_kernels
        return notes(m) if eventful else []


@dataclass(frozen=True)
class WorstShare:
    """The largest share of one bound among `count` findings, and the test that had it."""

    check: str
    share: float
    test: CheckRecord
    count: int

    @property
    def subject(self) -> str:
        return _subject(self.test)


@dataclass(frozen=True)
class TestRow:
    """One test on all devices."""

    name: str
    workload: str
    devices: dict[Verdict, list[str]]
    shares: list[WorstShare]


def gauges(run: RunRecord) -> list[Gauge]:
    """Lists failures first, then the rest from the worst to the best, and those without a baseline last."""
    found = [Gauge(test, test.measurement, _tolerances(test.measurement)) for test in run.tests if test.measurement]
    return sorted(
        found, key=lambda g: (g.test.verdict is not Verdict.FAILED, g.tolerances is None, -(g.tolerances or 0))
    )


def shares(run: RunRecord) -> list[WorstShare]:
    """Lists the worst share of each bound of each subject, the largest first."""
    subjects = grouped(run.tests, lambda test: (test.workload, _subject(test)))
    worst = (share for tests in subjects.values() for share in _worst(tests))
    return sorted(worst, key=lambda used: -nan_as_worst(used.share))


def rows(run: RunRecord) -> list[TestRow]:
    found = []
    for name, tests in grouped(run.tests, shared_name).items():
        verdicts = grouped(tests, lambda test: test.verdict)
        devices = {verdict: [test.device for test in same] for verdict, same in verdicts.items()}
        found.append(TestRow(name, tests[0].workload, devices, _worst(tests)))
    return found


def _worst(tests: Iterable[CheckRecord]) -> list[WorstShare]:
    """A known fault's share says nothing about the margin that is left."""
    used = ((f.check, f.share, t) for t in tests for f in t.findings if f.share is not None and not f.known_fault)
    return [
        WorstShare(*max(same, key=lambda u: nan_as_worst(u[1])), len(same))
        for same in grouped(used, lambda u: u[0]).values()
    ]


def _subject(test: CheckRecord) -> str:
    return test.parameters.get("subject", "")


def _tolerances(measurement: Measurement) -> float | None:
    if not math.isfinite(measurement.value):
        return math.inf
    if measurement.baseline is None or measurement.tolerance is None:
        return None
    change = measurement.value - measurement.baseline
    return nan_as_worst(change / measurement.tolerance if measurement.tolerance else change and change * math.inf)
