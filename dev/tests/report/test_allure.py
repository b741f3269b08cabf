"""Allure results, as written and as the real Allure program shows them."""

import json
import math
import subprocess
from urllib.parse import urlsplit
from xml.etree import ElementTree

import pytest
from records import MARKUP, checked, gpu, measured, run

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.report.export.allure import begin_results, write_results
from gpuconform.report.export.allure_plots import plots


def written(folder, record):
    write_results(begin_results(folder, clean=False), record)
    return results(folder)


def results(folder):
    return [json.loads(path.read_text()) for path in folder.glob("*-result.json")]


def serve(tab, folder):
    """The report fetches its data, which a file: address does not allow. No socket is opened."""

    def answer(route):
        path = folder / urlsplit(route.request.url).path.lstrip("/")
        route.fulfill(**({"path": path} if path.is_file() else {"status": 404}))

    tab.route("http://localhost/**", answer)
    return "http://localhost/"


def green(found):
    return {result["status"] for result in found} <= {"passed", "skipped"}


@pytest.mark.parametrize("verdict", Verdict)
def test_one_verdict_makes_allure_and_the_exit_code_agree(tmp_path, verdict):
    record = run([checked("a"), checked("b", verdict)])
    assert green(written(tmp_path, record)) == (record.exit_code == 0)


@pytest.mark.parametrize("exit_code", ExitCode)
def test_passed_tests_are_green_only_with_exit_0(tmp_path, exit_code):
    assert green(written(tmp_path, run([checked()], exit_code=exit_code))) == (exit_code == 0)


def test_a_run_of_skips_is_not_green(tmp_path):
    assert not green(written(tmp_path, run([checked(verdict="not-applicable")])))


@pytest.mark.parametrize("clean", [False, True])
def test_an_earlier_run_is_removed_at_the_start_and_no_unrelated_file(tmp_path, clean):
    written(tmp_path, run([checked(verdict="failed")]))
    (tmp_path / "results.json").write_text("kept")
    (tmp_path / "other-container.json").write_text("{}")
    begin_results(tmp_path, clean)
    assert [result["status"] for result in results(tmp_path)] == ["broken"]
    assert len(list(tmp_path.glob("gpuconform-*"))) == 1
    assert ((tmp_path / "results.json").exists(), (tmp_path / "other-container.json").exists()) == (True, not clean)


def test_a_file_name_that_is_not_utf_8_is_spelled_out(tmp_path):
    name = "kernel\udcff.py"
    (result,) = written(tmp_path, run([checked(name, "failed", name, [Finding(name, 2.0, name)], subject=name)]))
    assert result["statusDetails"]["message"] == r"Wrong answer: kernel\udcff.py"


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "categories.json").mkdir()
    with pytest.raises(FatalError, match=r"--alluredir=.*cannot be written"):
        begin_results(tmp_path, clean=True)


@pytest.mark.parametrize("number", [math.nan, math.inf, 0.0, -1.0, 100.0])
def test_plots_are_well_formed_whatever_the_figures_and_names(number):
    tests = [measured(number), measured(100.0, baseline=number, samples=(number,), fresh=(number,))]
    tests.append(checked(findings=[Finding(f"\x00{MARKUP}", number)]))
    shapes = [shape for test in tests for _, svg in plots(test) for shape in ElementTree.fromstring(svg)]
    assert {shape.tag.partition("}")[2] for shape in shapes} == {"rect", "circle", "text"}
    assert all(math.isfinite(float(shape.get("x") or shape.get("cx"))) for shape in shapes)


def test_the_real_program_shows_each_card_category_and_plot(allure_program, tab, tmp_path):
    wrong = [Finding(MARKUP, 3.0, MARKUP)]
    tests = [
        checked(),
        checked(device="cuda1"),
        checked("crashed", "failed", "crash: the worker was ended by SIGSEGV\nreplay", []),
        checked("wrong", "failed", f"{MARKUP}\n{MARKUP}", wrong, subject=MARKUP),
        checked("new", "no-baseline", "record it"),
        measured(130, "slow", samples=(129.0, 131.0), kernels=("sgemm",), baseline_kernels=("xmma",)),
    ]
    written(tmp_path / "one", run(tests, devices=[gpu(0), gpu(1)], driver="5\\8=0\nµ😀"))
    written(tmp_path / "another-host", run([checked()], devices=[gpu(0, "GPU-other")], driver="5\\8=0\nµ😀"))
    command = [allure_program, "generate", "one", "another-host", "--config=one/allurerc.json", "--output=report"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)

    def widget(name):
        return json.loads((tmp_path / "report" / "widgets" / f"{name}.json").read_text())

    counts = widget("statistic")
    assert [counts.get(key, 0) for key in ("total", "passed", "failed", "broken", "retries")] == [7, 3, 3, 1, 0]
    assert {"name": "driver", "values": ["5\\8=0\nµ😀"]} in widget("allure_environment")
    assert [error["message"] for error in widget("globals")["errors"]] == [
        "gpuconform: FAILED on cuda0, cuda1 (exit 1)"
    ]
    categories = widget("categories")
    names = {categories["nodes"][root]["name"] for root in categories["roots"]}
    assert names == {"Crash or hang", "Wrong answer", "No baseline", "Slower than the baseline"}

    shown = [json.loads(path.read_text()) for path in (tmp_path / "report" / "data" / "test-results").iterdir()]
    wrong_id, slow_id = (next(r["id"] for r in shown if r["name"].endswith(f"-{case}]")) for case in ("wrong", "slow"))
    origin = serve(tab, tmp_path / "report")
    tab.goto(f"{origin}index.html#{wrong_id}")
    tab.get_by_text(f"Wrong answer: {MARKUP}").first.wait_for()
    assert tab.locator("#live").count() == 0
    tab.goto(f"{origin}index.html#{slow_id}")
    tab.get_by_text("Measured against the baseline").click()
    tab.wait_for_function("[...document.images].some(image => image.naturalWidth === 720)")
    assert "cuda0: NVIDIA H100 80GB HBM3, 700 W" in tab.locator("body").inner_text()
