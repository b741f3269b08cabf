"""JUnit XML that is green only if the run is. pytest's own would show a test that was not judged as a skip."""

import re
from xml.etree import ElementTree

from gpuconform.core.outcomes import ExitCode, Verdict
from gpuconform.report.wording import explanation, headline, health_lines, selection_text
from gpuconform.results.record import CheckRecord, RunRecord, critical, exit_code_of

NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def tests_and_ending(run: RunRecord) -> tuple[CheckRecord, ...]:
    """Returns the run's tests, with one more that stands for the run if none of them explains its exit code."""
    explained = run.exit_code == exit_code_of(test.verdict for test in run.tests) != ExitCode.NOTHING_CHECKED
    reason = "\n".join([headline(run), *health_lines(critical(run.health))])
    return run.tests if explained else (*run.tests, CheckRecord("gpuconform::run", Verdict.NOT_RUN, reason=reason))


def junit_xml(run: RunRecord) -> bytes:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", name="gpuconform", timestamp=run.started, time=str(run.duration_s)
    )
    properties = ElementTree.SubElement(suite, "properties")
    about = {"exit_code": str(int(run.exit_code))} | {d.id: str(d.hardware) for d in run.devices} | run.stack
    about |= {"selection": selection_text(run)} if run.selection else {}
    for name, value in about.items():
        ElementTree.SubElement(properties, "property", name=name, value=xml_text(value))
    for test in (tests := tests_and_ending(run)):
        file, _, name = xml_text(test.id).partition("::")
        module = file.removesuffix(".py").replace("/", ".")
        case = ElementTree.SubElement(suite, "testcase", classname=module, name=name, time=str(test.duration_s))
        if test.verdict is not Verdict.CONFORMS:
            tag = "failure" if test.verdict is Verdict.FAILED else "error" if test.verdict.unjudged else "skipped"
            reason = xml_text(explanation(test) or test.verdict)
            ElementTree.SubElement(case, tag, type=test.verdict.value, message=reason.partition("\n")[0]).text = reason
    suite.set("tests", str(len(tests)))
    for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    xml: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return xml


def xml_text(text: str) -> str:
    return NOT_XML.sub("\ufffd", text)
