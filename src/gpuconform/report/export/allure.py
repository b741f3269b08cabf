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
from typing import Any

from gpuconform.core.files import make_folder
from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import FatalError, Verdict
from gpuconform.device.discovery import Device
from gpuconform.report.export.allure_plots import plots
from gpuconform.report.export.junit import with_the_ending
from gpuconform.report.notes import notes
from gpuconform.report.wording import explanation, headline, id_without_device, selection_text
from gpuconform.results.formatting import format_value
from gpuconform.results.record import CheckRecord, Measurement, RunRecord

OURS = re.compile(r"gpuconform-([0-9a-f]{32}|unfinished)-(\w+\.json|attachment\.svg)|environment\.properties")
ANYONES = re.compile(r".+-((result|container|globals)\.json|attachment(\.\w+)?)|environment\.properties")
UNFINISHED = "gpuconform-unfinished-result.json"
STATUSES = {
    Verdict.CONFORMS: "passed",
    Verdict.FAILED: "failed",
    Verdict.KNOWN_FAULT: "skipped",
    Verdict.NOT_APPLICABLE: "skipped",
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


def begin_results(folder: Path, clean: bool) -> Path:
    """Replace an earlier run's results with one that says that this run has not finished.

    With `clean`, those of other programs go too. Unlike allure-pytest, this removes no other kind of file.
    """
    make_folder(folder)
    with _writing(folder):
        for path in folder.iterdir():
            if (ANYONES if clean else OURS).fullmatch(path.name):
                path.unlink()
        # Allure 2 reads the first. Allure 3 takes categories from its configuration only.
        rules = [{"name": name, "messageRegex": rf"^{name}: [\s\S]*"} for name in (*FAILURES, *CATEGORIES.values())]
        _write_json(folder / "categories.json", rules)
        _write_json(folder / "allurerc.json", {"name": "gpuconform", "categories": rules})
        ending = CheckRecord("gpuconform::run", Verdict.NOT_RUN, reason="the run ended without a verdict; see its log")
        _write_json(folder / UNFINISHED, _result(ending, None, datetime.now(UTC).timestamp()))
    return folder.resolve()


def write_results(folder: Path, run: RunRecord) -> None:
    """Into a folder from `begin_results`. A record has no start time, so each device's tests are laid end to end."""
    devices = {device.id: device for device in run.devices}
    clocks_s: dict[str, float] = defaultdict(datetime.fromisoformat(run.started).timestamp)
    with _writing(folder):
        for test in with_the_ending(run):
            result = _result(test, devices.get(test.device), clocks_s[test.device])
            clocks_s[test.device] += test.duration_s
            for title, svg in plots(test):
                source = _file_name("attachment.svg")
                (folder / source).write_bytes(svg)
                result["attachments"].append({"name": title, "source": source, "type": "image/svg+xml"})
            _write_json(folder / _file_name("result.json"), result)
        if run.exit_code:
            # One failure in thousands leaves Allure's ring all but green, and this shows beside it.
            _write_json(folder / _file_name("globals.json"), {"errors": [{"message": headline(run)}]})
        (folder / "environment.properties").write_text(_environment(run), encoding="ascii")
        (folder / UNFINISHED).unlink(missing_ok=True)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FatalError(f"--alluredir={folder}: cannot be written: {error.strerror}") from error


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content), encoding="ascii")


def _file_name(ending: str) -> str:
    return f"gpuconform-{uuid.uuid4().hex}-{ending}"


def _result(test: CheckRecord, device: Device | None, start_s: float) -> dict[str, Any]:
    """No text goes into `description`, which Allure reads as Markdown."""
    parameters = [*_device_parameters(device), *test.parameters.items()] if device else []
    case, name = id_without_device(test.id, test.device), test.id.split("::", 1)[-1]
    path = [test.workload if device else "gpuconform", name.partition("[")[0]]
    labels = [*zip(("parentSuite", "suite"), path, strict=True), ("thread", test.device), ("framework", "gpuconform")]
    result = {
        "uuid": str(uuid.uuid4()),
        "testCaseId": _digest(case),
        # Allure shows only the last of the results that share this, as if the others were retries.
        "historyId": _digest([case, parameters]),
        "name": name,
        "fullName": test.id,
        "titlePath": path,
        "status": STATUSES.get(test.verdict, "broken"),
        "stage": "finished",
        "start": round(1000 * start_s),
        "stop": round(1000 * (start_s + test.duration_s)),
        "labels": _pairs(labels),
        "parameters": _pairs(parameters),
        "steps": list(map(_step, test.findings)) + ([_measured(test.measurement)] if test.measurement else []),
        "attachments": [],
    }
    if test.verdict is not Verdict.CONFORMS:
        result["statusDetails"] = {"message": f"{_category(test)}: {explanation(test) or 'no reason was recorded'}"}
    return result


def _device_parameters(device: Device) -> list[tuple[str, str]]:
    """Two hosts both have a cuda0, so the UUID is one of them."""
    named = ("GPU" if device.is_gpu else "device", f"{device.id}: {device.hardware}")
    return [named, ("UUID", device.uuid)] if device.uuid else [named]


def _category(test: CheckRecord) -> str:
    if test.verdict is not Verdict.FAILED:
        return CATEGORIES[test.verdict]
    failed = {finding.check for finding in test.findings if finding.failure and not finding.known_fault}
    if re.search("^(crash|hang): ", test.reason or "", re.MULTILINE):
        return CRASH
    if "out of memory" in failed:
        return OUT_OF_MEMORY
    if test.measurement:
        return {"slower": SLOWER, "larger": LARGER}.get(test.measurement.comparison or "", OTHER)
    return WRONG if failed else OTHER


def _step(finding: Finding) -> dict[str, Any]:
    share = "" if finding.share is None else f": {finding.share:.3g} of the bound"
    known = f" (known fault {finding.known_fault})" if finding.known_fault else ""
    status = "skipped" if finding.known_fault else "failed" if finding.failure else "passed"
    details = {"statusDetails": {"message": finding.failure}} if finding.failure else {}
    return {"name": finding.check + share + known, "status": status} | details


def _measured(measurement: Measurement) -> dict[str, Any]:
    name, unit = f"measured {format_value(measurement.value, measurement.unit)}", measurement.unit
    if measurement.baseline is not None and measurement.tolerance is not None:
        name += f" against {format_value(measurement.baseline, unit)} ± {format_value(measurement.tolerance, unit)}"
    statuses = {None: "skipped", "inconclusive": "broken", "slower": "failed", "larger": "failed"}
    status = statuses.get(measurement.comparison, "passed")
    return {"name": name, "status": status, "parameters": _pairs(_joined(notes(measurement)))}


def _joined(pairs: Iterable[tuple[str, str]]) -> Iterable[tuple[str, str]]:
    """One value for each name."""
    values = defaultdict(list)
    for name, value in pairs:
        values[name].append(value)
    return ((name, "; ".join(same)) for name, same in values.items())


def _environment(run: RunRecord) -> str:
    about = {"verdict": headline(run), "level": run.level, "seed": str(run.seed), "gpuconform": run.suite_version}
    about |= {d.id: str(d.hardware) + (f", {d.uuid}" if d.uuid else "") for d in run.devices} | run.stack
    about |= {"selection": selection_text(run)} if run.selection else {}
    about |= {"left out": "; ".join(run.left_out)} if run.left_out else {}
    return "".join(f"{_escaped(name)}={_escaped(value)}\n" for name, value in about.items())


def _escaped(text: str) -> str:
    """As Java's .properties files have it: all that is not plain as UTF-16 code units."""

    def units(match: re.Match[str]) -> str:
        return "\\u" + match[0].encode("utf-16-be", "surrogatepass").hex(" ", 2).replace(" ", "\\u")

    return re.sub(r"[^\w.,+()-]", units, text, flags=re.ASCII)


def _pairs(pairs: Iterable[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in pairs]


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
