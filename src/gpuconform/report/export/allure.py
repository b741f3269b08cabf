"""Allure results that are green only if the run is. allure-pytest's own would lack a test that crashed."""

import hashlib
import json
import re
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from allure_commons import model2
from allure_commons.logger import AllureFileLogger
from allure_commons.model2 import Status
from allure_commons.types import AttachmentType, LabelType

from gpuconform.core.files import make_folder
from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import FatalError, Verdict
from gpuconform.device.discovery import Device
from gpuconform.report.export.allure_plots import plots
from gpuconform.report.export.junit import tests_and_ending
from gpuconform.report.wording import NO_REASON, explanation, headline, notes, selection_text
from gpuconform.results.formatting import format_value
from gpuconform.results.record import CheckRecord, Measurement, RunRecord, function_of, id_without_device

OUR_FILES = re.compile(r"gpuconform-([0-9a-f-]{32,36}|unfinished)-(\w+\.json|attachment\.svg)(\.tmp)?")
ALLURE_FILES = re.compile(r".+-((result|container|globals)\.json|attachment(\.\w+)?)")
UNFINISHED, ENVIRONMENT = "gpuconform-unfinished-result.json", "environment.properties"
STATUSES = {
    Verdict.CONFORMS: Status.PASSED,
    Verdict.FAILED: Status.FAILED,
    Verdict.KNOWN_FAULT: Status.SKIPPED,
    Verdict.NOT_APPLICABLE: Status.SKIPPED,
}
"""A test that was not judged is "broken", since Allure does not count a skip against a run."""

CATEGORIES = {
    Verdict.KNOWN_FAULT: "Known fault",
    Verdict.NOT_APPLICABLE: "Not applicable",
    Verdict.NO_BASELINE: "No baseline",
    Verdict.INCONCLUSIVE: "Inconclusive",
    Verdict.UNFIT: "Runner unfit",
    Verdict.NOT_RUN: "Not run",
}
CRASH, OUT_OF_MEMORY, SLOWER, LARGER, WRONG, OTHER = FAILURES = (
    "Crash or hang",
    "Out of memory",
    "Slower than the baseline",
    "More memory than the baseline",
    "Wrong answer",
    "Other failure",
)


class _Result(model2.TestResult):
    """The prefix of the file's name lets the next run tell our results from those of other programs."""

    file_pattern = f"gpuconform-{model2.TEST_CASE_PATTERN}"


class _Globals(model2.Globals):
    file_pattern = f"gpuconform-{model2.GLOBALS_PATTERN}"


def begin_results(folder: Path, clean: bool) -> Path:
    """Replaces an earlier run's results with one that says that this run has not finished.

    With `clean`, those of other programs go too. Unlike allure-pytest, this removes no other kind of file.
    """
    make_folder(folder)
    with _writer(folder) as writer:
        for path in folder.iterdir():
            if OUR_FILES.fullmatch(path.name) or (clean and ALLURE_FILES.fullmatch(path.name)):
                path.unlink()
        (folder / ENVIRONMENT).unlink(missing_ok=True)
        # Allure 2 reads the first. Allure 3 takes categories from its configuration only.
        rules = [{"name": name, "messageRegex": rf"^{name}: [\s\S]*"} for name in (*FAILURES, *CATEGORIES.values())]
        (folder / "categories.json").write_text(json.dumps(rules))
        (folder / "allurerc.json").write_text(json.dumps({"name": "gpuconform", "categories": rules}))
        ending = CheckRecord("gpuconform::run", Verdict.NOT_RUN, reason="the run ended without a verdict; see its log")
        unfinished = _result(ending, None, datetime.now(UTC).timestamp())
        unfinished.file_pattern = UNFINISHED
        writer.report_result(unfinished)
    return folder.resolve()


def write_results(folder: Path, run: RunRecord) -> None:
    """Fills a folder from `begin_results`. A record has no start time, so each device's tests are laid end to end."""
    devices = {device.id: device for device in run.devices}
    clocks_s: dict[str, float] = defaultdict(datetime.fromisoformat(run.started).timestamp)
    with _writer(folder) as writer:
        for test in tests_and_ending(run):
            result = _result(test, devices.get(test.device), clocks_s[test.device])
            clocks_s[test.device] += test.duration_s
            for title, svg in plots(test):
                source = model2.ATTACHMENT_PATTERN.format(prefix=f"gpuconform-{uuid.uuid4()}", ext="svg")
                writer.report_attached_data(svg, source)
                result.attachments.append(model2.Attachment(title, source, AttachmentType.SVG.mime_type))
            writer.report_result(result)
        if run.exit_code:
            # One failure in thousands leaves Allure's ring all but green, and this shows beside it.
            writer.report_globals(_Globals(errors=[model2.GlobalError(message=_encodable(headline(run)))]))
        (folder / ENVIRONMENT).write_text(_environment(run), encoding="ascii")
        (folder / UNFINISHED).unlink(missing_ok=True)


@contextmanager
def _writer(folder: Path) -> Iterator[AllureFileLogger]:
    try:
        yield AllureFileLogger(folder)
    except OSError as error:
        raise FatalError(f"--alluredir={folder}: cannot be written: {error.strerror}") from error


def _result(test: CheckRecord, device: Device | None, start_s: float) -> _Result:
    """No text goes into `description`, which Allure reads as Markdown."""
    parameters = [*_device_parameters(device), *test.parameters.items()] if device else []
    case, full_name = id_without_device(test.id, test.device), _encodable(test.id)
    name = full_name.split("::", 1)[-1]
    workload, function = _encodable(test.workload) if device else "gpuconform", function_of(name)
    message = f"{_category(test)}: {explanation(test) or NO_REASON}" if test.verdict is not Verdict.CONFORMS else None
    return _Result(
        uuid=str(uuid.uuid4()),
        testCaseId=_digest(case),
        # Allure shows only the last of the results that share this, as if the others were retries.
        historyId=_digest([case, parameters]),
        name=name,
        fullName=full_name,
        titlePath=[workload, function],
        status=STATUSES.get(test.verdict, Status.BROKEN),
        statusDetails=_details(message),
        stage="finished",
        start=round(1000 * start_s),
        stop=round(1000 * (start_s + test.duration_s)),
        labels=[
            model2.Label(LabelType.PARENT_SUITE, workload),
            model2.Label(LabelType.SUITE, function),
            model2.Label(LabelType.THREAD, test.device),
            model2.Label(LabelType.FRAMEWORK, "gpuconform"),
        ],
        parameters=_parameters(parameters),
        steps=[*map(_finding_step, test.findings), *map(_measurement_step, filter(None, [test.measurement]))],
    )


def _device_parameters(device: Device) -> list[tuple[str, str]]:
    """The UUID is a parameter too, since two hosts both have a cuda0."""
    named = ("GPU" if device.is_gpu else "device", f"{device.id}: {device.hardware}")
    return [named, ("UUID", device.uuid)] if device.uuid else [named]


def _category(test: CheckRecord) -> str:
    if test.verdict is not Verdict.FAILED:
        return CATEGORIES[test.verdict]
    failed = {finding.check for finding in test.unexcused_failures}
    if re.search("^(crash|hang): ", test.reason or "", re.MULTILINE):
        return CRASH
    if "out of memory" in failed:
        return OUT_OF_MEMORY
    if test.measurement:
        return {"slower": SLOWER, "larger": LARGER}.get(test.measurement.comparison or "", OTHER)
    return WRONG if failed else OTHER


def _finding_step(finding: Finding) -> model2.TestStepResult:
    share = "" if finding.share is None else f": {finding.share:.3g} of the bound"
    known = f" (known fault {finding.known_fault})" if finding.known_fault else ""
    status = Status.SKIPPED if finding.known_fault else Status.FAILED if finding.failure else Status.PASSED
    return model2.TestStepResult(_encodable(finding.check + share + known), status, _details(finding.failure))


def _measurement_step(measurement: Measurement) -> model2.TestStepResult:
    name, unit = f"measured {format_value(measurement.value, measurement.unit)}", measurement.unit
    if measurement.baseline is not None and measurement.tolerance is not None:
        name += f" against {format_value(measurement.baseline, unit)} ± {format_value(measurement.tolerance, unit)}"
    statuses = {None: Status.SKIPPED, "inconclusive": Status.BROKEN, "slower": Status.FAILED, "larger": Status.FAILED}
    texts = defaultdict(list)
    for label, text in notes(measurement):
        texts[label].append(text)
    parameters = _parameters((label, "; ".join(same)) for label, same in texts.items())
    return model2.TestStepResult(name, statuses.get(measurement.comparison, Status.PASSED), parameters=parameters)


def _details(message: str | None) -> model2.StatusDetails | None:
    return model2.StatusDetails(message=_encodable(message)) if message else None


def _parameters(pairs: Iterable[tuple[str, str]]) -> list[model2.Parameter]:
    return [model2.Parameter(name, _encodable(value)) for name, value in pairs]


def _encodable(text: str) -> str:
    """The writer uses UTF-8, which has no code for the surrogates that stand for a file name's undecodable bytes."""
    return text.encode(errors="backslashreplace").decode()


def _environment(run: RunRecord) -> str:
    about = {"verdict": headline(run), "level": run.level, "seed": str(run.seed), "gpuconform": run.suite_version}
    about |= {d.id: str(d.hardware) + (f", {d.uuid}" if d.uuid else "") for d in run.devices} | run.stack
    about |= {"selection": selection_text(run)} if run.selection else {}
    about |= {"left out": "; ".join(run.left_out)} if run.left_out else {}
    return "".join(f"{_property_text(name)}={_property_text(value)}\n" for name, value in about.items())


def _property_text(text: str) -> str:
    """Escapes text for Java's .properties format: each character that is not plain becomes its UTF-16 code units."""

    def units(match: re.Match[str]) -> str:
        return "\\u" + match[0].encode("utf-16-be", "surrogatepass").hex(" ", 2).replace(" ", "\\u")

    return re.sub(r"[^\w.,+()-]", units, text, flags=re.ASCII)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
