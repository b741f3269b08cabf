"""The findings of a running test, the verdict that follows from them, and how its record reaches the recorder."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import pydantic
import pytest

from gpuconform.core.finding import CRASH, FIXED, TORCH_CHANGED, Finding
from gpuconform.core.outcomes import BusyOrThrottled, CheckSkipped, JudgeError, Suspect, Verdict
from gpuconform.operators.subjects import Subject
from gpuconform.results.baselines.gate import Gate
from gpuconform.results.known_faults.matching import SubjectFaults, key_of_test
from gpuconform.results.record import CheckRecord, Measurement
from gpuconform.runner.collection import Claim, claim_of
from gpuconform.runner.settings import SETTINGS

RECORDS = pydantic.TypeAdapter(CheckRecord)
MAX_REASON_LENGTH = 2000
MAX_FAILURES_SHOWN = 3
JUDGING_MODULES = re.compile(r"gpuconform\.(numerics\..*|.*\.reference)")


@dataclass
class CheckLog:
    """What one test has found so far."""

    expectations: SubjectFaults
    replay_options: list[str] = field(default_factory=list)
    sections: dict[str, str] = field(default_factory=dict)
    """What the report of a failure shows beside its message, by title."""
    findings: list[Finding] = field(default_factory=list)
    gate: Gate | None = None
    measurement: Measurement | None = None
    skip_reason: CheckSkipped | None = None
    suspect: Suspect | None = None
    """Set where a failure points to something other than the suspect of the test's claim."""

    def check(self, findings: Finding | list[Finding]) -> None:
        """Keep findings, and fail the test if any is a failure."""
        __tracebackhide__ = True
        new = list(map(self.expectations.excuse, findings if isinstance(findings, list) else [findings]))
        self.findings += new
        if failures := [f"{f.check}: {f.failure}" for f in new if f.failure and not f.known_fault]:
            more = len(failures) - MAX_FAILURES_SHOWN
            rest = [f"and {more} more, which results.json holds"] if more > 0 else []
            pytest.fail("\n".join(failures[:MAX_FAILURES_SHOWN] + rest), pytrace=False)

    @property
    def known_faults(self) -> str:
        return ", ".join(sorted({finding.known_fault for finding in self.findings if finding.known_fault}))

    def conclude(self) -> None:
        """End a test that has not failed so far. It still fails if it checked nothing, or lacks a fault that is due."""
        if all(finding.remark for finding in self.findings):
            self.suspect = "suite"
            pytest.fail("the test ended without checking anything", pytrace=False)
        gone = self.expectations.missing_from(self.findings)
        if due := [name for name in gone if self.expectations.faults[name].recorded_on]:
            self.suspect = "suite"
            advice = "on the stack that it was recorded on; if it is fixed, remove it from known-faults.toml"
            pytest.fail(f"the known fault {', '.join(due)} no longer shows {advice}", pytrace=False)
        self.findings += [Finding(FIXED + name, remark=True) for name in gone]
        if self.known_faults:
            pytest.xfail(f"known fault: {self.known_faults}")


_CHECK_LOG = pytest.StashKey[CheckLog]()


def check_log_of(item: pytest.Item) -> CheckLog:
    if _CHECK_LOG not in item.stash:
        claim = claim_of(item)
        expectations = SubjectFaults({}, "", "")
        # Our own kernels are how a sick card is found, so no entry excuses them.
        if claim and not (claim.suspect == "card" and "subject" in claim.parameters):
            faults = item.config.stash[SETTINGS].known_faults[claim.device.id]
            subject = f"{claim.workload}/{claim.parameters.get('subject', '')}"
            expectations = SubjectFaults(faults, subject, key_of_test(item.nodeid, claim.parameters))
        item.stash[_CHECK_LOG] = CheckLog(expectations)
    return item.stash[_CHECK_LOG]


def start_anew(item: pytest.Item) -> None:
    """Forget an earlier try of this test, which found its device crowded."""
    if _CHECK_LOG in item.stash:
        del item.stash[_CHECK_LOG]


@contextmanager
def classifying_errors(item: pytest.Item) -> Iterator[None]:
    """Turn a CheckSkipped into a skip. Any other exception is a failure, and gets a suspect."""
    try:
        with _classifying_out_of_memory(item):
            yield
    except CheckSkipped as reason:
        check_log_of(item).skip_reason = reason
        raise pytest.skip.Exception(f"{reason.verdict}: {reason}", _use_item_location=True) from None
    except Exception as error:
        if claim := claim_of(item):
            _assign_suspect(error, claim, check_log_of(item))
        raise


def _assign_suspect(error: Exception, claim: Claim, log: CheckLog) -> None:
    """Decide whose error it is. An error of the subject becomes a finding, so that it can be a known fault."""
    from gpuconform.device.errors import context_is_lost
    from gpuconform.numerics.reference import WrongReference

    # A kernel's error is raised by whichever call next waits for the device.
    lost = claim.device.is_cuda and context_is_lost()
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    if isinstance(error, WrongReference) and claim.device.is_gpu:
        log.suspect = "card"
        error.add_note("the reference was computed on this GPU, so the subject is not at fault")
    elif not lost and (isinstance(error, JudgeError | WrongReference) or any(map(JUDGING_MODULES.fullmatch, modules))):
        log.suspect = "suite"
        error.add_note("raised by the suite's own code, so the subject is not at fault")
    else:
        if subject := claim.parameters.get("subject"):
            error.add_note(f"raised while the subject {subject} was judged")
        words = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"[:MAX_REASON_LENGTH]
        log.findings.append(log.expectations.excuse(Finding(CRASH if lost else "raised", failure=words)))
        if log.findings[-1].known_fault:
            pytest.xfail(f"known fault: {log.known_faults}")


def wait_for_device(item: pytest.Item) -> None:
    """Wait for queued kernels, so that an error in one fails this test and not the next."""
    if (claim := claim_of(item)) and claim.device.is_cuda:
        import torch

        torch.cuda.synchronize()


@contextmanager
def _classifying_out_of_memory(item: pytest.Item) -> Iterator[None]:
    """Running out of memory is a failure, unless other processes hold much of the GPU."""
    try:
        yield
    except CheckSkipped:
        raise
    except Exception as error:
        from gpuconform.device import errors

        if not errors.is_out_of_memory(error):
            raise
        claim, cause = claim_of(item), str(error).partition("\n")[0][:200] or type(error).__name__
        if claim and claim.device.is_cuda and (others := errors.bytes_held_by_others()):
            raise BusyOrThrottled(
                f"out of memory while other processes hold {others / 2**30:.1f} GiB: {cause}"
            ) from None
        failure = f"no answer was given, so none is known to be wrong. {cause}"
        check_log_of(item).check(Finding("out of memory", failure=failure))
        raise


def attach_record(item: pytest.Item, report: pytest.TestReport) -> None:
    """Put the test's record into its report as JSON, which xdist sends on even if the worker then dies."""
    claim, log = claim_of(item), check_log_of(item)
    if claim is None or (report.passed and report.when != "call"):
        return
    verdict, reason = _verdict_of(report)
    if report.skipped and log.skip_reason:
        verdict, reason = log.skip_reason.verdict, str(log.skip_reason)
    elif report.skipped and log.known_faults:
        verdict, reason = Verdict.KNOWN_FAULT, log.known_faults
    record = CheckRecord(
        report.nodeid,
        verdict,
        claim.device.id,
        claim.workload,
        claim.parameters,
        reason,
        round(report.duration, 4),
        tuple(log.findings),
        log.gate.measurement if log.gate else log.measurement,
        (log.suspect or claim.suspect) if verdict is Verdict.FAILED else None,
    )
    put_record(report, record)


def put_record(report: pytest.TestReport, record: CheckRecord) -> None:
    vars(report)["gpuconform"] = RECORDS.dump_json(record).decode()


def record_in(report: pytest.TestReport, earlier: CheckRecord | None) -> CheckRecord | None:
    """Return the record that a report carries. A crash's report carries none, and updates the `earlier` record."""
    if text := getattr(report, "gpuconform", None):
        return RECORDS.validate_json(text)
    if report.passed:
        return None
    verdict, reason = _verdict_of(report)
    blank = earlier or CheckRecord(report.nodeid, verdict)
    return replace(blank, verdict=verdict, reason=reason, duration_s=round(report.duration, 4))


def _verdict_of(report: pytest.TestReport) -> tuple[Verdict, str | None]:
    if report.passed:
        return Verdict.CONFORMS, None
    if report.skipped:
        return Verdict.NOT_RUN, "skipped without a typed reason"
    crash = getattr(report.longrepr, "reprcrash", None)
    return Verdict.FAILED, (crash.message if crash else str(report.longrepr)).removeprefix("Failed: ")[
        :MAX_REASON_LENGTH
    ]


@contextmanager
def reporting_torch_changes(item: pytest.Item) -> Iterator[None]:
    """Add a remark if the test's subject has changed torch's global settings, however the test ends."""
    try:
        yield
    finally:
        subject = getattr(item, "funcargs", {}).get("subject")
        if isinstance(subject, Subject) and subject.torch_changes:
            changes = subject.torch_changes.items()
            settings = ", ".join(name if value is None else f"{name} = {value}" for name, value in changes)
            text = f"{subject.operator} {subject.id} sets {settings}; that holds for its own calls only"
            check_log_of(item).findings.append(Finding(TORCH_CHANGED + text, remark=True))
