"""`--alluredir` in real pytest processes. dev/tests/report tests the format."""

import json

import pytest

CRASHING = """
def test_crashes(): os._exit(1)
def test_has_no_baseline(): raise NoBaseline("none")
"""


def results(folder):
    return [json.loads(path.read_text()) for path in folder.glob("*-result.json")]


def test_a_restarted_worker_loses_no_result_and_adds_none(small_suite, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "stale-result.json").write_text("{}")
    (tmp_path / "out" / "notes.txt").write_text("kept")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--clean-alluredir")
    assert small_suite(CRASHING, "--alluredir", "out", "--", "tests").returncode == 1
    crashed, unjudged, sound = sorted(results(tmp_path / "out"), key=lambda result: result["name"])
    assert [result["status"] for result in (crashed, unjudged, sound)] == ["failed", "broken", "passed"]
    assert crashed["statusDetails"]["message"].startswith("Crash or hang: ")
    assert unjudged["statusDetails"]["message"] == "No baseline: none"
    assert (tmp_path / "out" / "notes.txt").exists()


def test_a_run_in_one_process_has_each_result_once(small_suite, tmp_path):
    assert small_suite("", "--alluredir=allure", "-n", "0").returncode == 0
    assert [result["status"] for result in results(tmp_path / "allure")] == ["passed"]


def test_a_run_that_ends_before_any_test_is_not_green(small_suite, tmp_path):
    assert small_suite("", "--alluredir=allure", "-m", "gpu").returncode == 5
    assert [result["status"] for result in results(tmp_path / "allure")] == ["broken"]


def test_a_run_needs_no_allure(small_suite):
    assert small_suite("", "-p", "no:allure_pytest").returncode == 0


@pytest.mark.fresh_python
def test_writing_results_imports_nothing_heavy(python):
    heavy = "{'torch', 'numpy', 'scipy', 'jinja2'}"
    assert (
        python("-c", f"import sys, gpuconform.report.export.allure; print({heavy} & set(sys.modules))").stdout
        == "set()\n"
    )
