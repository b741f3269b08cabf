"""What a running test finds out, and how that travels to the controller with its reports."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import pydantic
import pytest

from gpuconform.numerics.finding import Finding
from gpuconform.outcomes import NoAnswer, Verdict
from gpuconform.results.gate import Gate
from gpuconform.results.record import CheckRecord
from gpuconform.runner.collection import claim_of

RECORDS = pydantic.TypeAdapter(CheckRecord)
LONGEST_REASON = 2000


@dataclass
class Evidence:
    findings: list[Finding] = field(default_factory=list)
    gate: Gate | None = None
    no_answer: NoAnswer | None = None

    def check(self, findings: Finding | list[Finding]) -> None:
        """Keep findings, and fail the test if any is a failure."""
        new = findings if isinstance(findings, list) else [findings]
        self.findings += new
        if failures := [f"{finding.check}: {finding.failure}" for finding in new if finding.failure]:
            pytest.fail("\n".join(failures), pytrace=False)


_EVIDENCE = pytest.StashKey[Evidence]()


def evidence_of(item: pytest.Item) -> Evidence:
    return item.stash.setdefault(_EVIDENCE, Evidence())


@contextmanager
def typed_skips(item: pytest.Item) -> Iterator[None]:
    """Only a NoAnswer becomes a skip. Any other exception is a failure."""
    try:
        yield
    except NoAnswer as reason:
        evidence_of(item).no_answer = reason
        raise pytest.skip.Exception(f"{reason.verdict}: {reason}", _use_item_location=True) from None


def attach_record(item: pytest.Item, report: pytest.TestReport) -> None:
    """As JSON text in an attribute of the report, which xdist sends on even if the worker then dies."""
    claim, evidence = claim_of(item), evidence_of(item)
    if claim is None or (report.passed and report.when != "call"):
        return
    verdict, reason = verdict_of(report)
    if report.skipped and evidence.no_answer:
        verdict, reason = evidence.no_answer.verdict, str(evidence.no_answer)
    record = CheckRecord(
        report.nodeid,
        verdict,
        claim.device.id,
        claim.workload,
        claim.parameters,
        reason,
        round(report.duration, 4),
        tuple(evidence.findings),
        evidence.gate.measurement if evidence.gate else None,
    )
    vars(report)["gpuconform"] = RECORDS.dump_json(record).decode()


def record_in(report: pytest.TestReport) -> CheckRecord | None:
    """The record that a report carries, or one made up for a report from elsewhere, such as that of a crash."""
    if text := getattr(report, "gpuconform", None):
        return RECORDS.validate_json(text)
    if report.passed:
        return None
    verdict, reason = verdict_of(report)
    return CheckRecord(report.nodeid, verdict, reason=reason)


def verdict_of(report: pytest.TestReport) -> tuple[Verdict, str | None]:
    if report.passed:
        return Verdict.CONFORMS, None
    if report.skipped:
        return Verdict.NOT_RUN, "skipped without a typed reason"
    crash = getattr(report.longrepr, "reprcrash", None)
    return Verdict.FAILED, (crash.message if crash else report.longreprtext).removeprefix("Failed: ")[:LONGEST_REASON]
