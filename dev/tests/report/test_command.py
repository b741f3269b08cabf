"""`gpuconform report`: what it takes, and what it refuses."""

import json
import math
import os
from dataclasses import replace

import pytest
from records import checked, measured, run, saved

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import ExitCode
from gpuconform.report.html import history

GREEN, RED = run([checked()]), run([checked(verdict="failed")], night=1)


def edited(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


def test_the_newest_run_gives_the_verdict_whatever_the_order(report, tmp_path):
    old, new = saved(tmp_path, [GREEN, RED])
    result = report(new / "results.json", old, old, "--out=new/folder/page.html")
    assert (result.exit_code, result.output.splitlines()[0]) == (0, "gpuconform: FAILED on cuda0 (exit 1)")
    assert "Trends over 2 runs" in (tmp_path / "new/folder/page.html").read_text()


def test_a_green_run_does_not_hide_one_that_started_with_it(report, tmp_path):
    assert "FAILED" in report(*saved(tmp_path, [replace(RED, started=GREEN.started), GREEN])).output


@pytest.mark.parametrize("which", [0, 1], ids=["older", "newest"])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "corrupt or truncated at line"),
        (lambda text: "", "corrupt or truncated"),
        (lambda text: "[]", "not a file of gpuconform's"),
        (edited(format_version=99), "upgrade"),
        (edited(tests=[{"id": "a", "verdict": "fine"}]), "field tests > 0 > verdict"),
        (edited(started="last night"), "field started"),
        (edited(exit_code=0), "the verdicts of its tests make it 1"),
    ],
)
def test_a_bad_file_is_named_and_no_page_is_written(report, tmp_path, which, damage, words):
    folders = saved(tmp_path, [RED, run(RED.tests, night=2)])
    path = folders[which] / "results.json"
    path.write_text(damage(path.read_text()))
    result = report(*folders)
    assert (result.exit_code, f"{path}: " in result.output, words in result.output) == (4, True, True), result.output
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Missing argument"),
        (["absent"], "absent: cannot be read"),
        (["."], "results.json: cannot be read"),
        (["pipe"], "not a regular file"),
        (["run0", "--out=run0/results.json"], "that is one of the runs"),
        (["run0", "--out=run0"], "ends in .html"),
        (["run0", "--out=run0/results.json/page.html"], "cannot be used as a folder"),
        (["run0"] * 1001, "limit of 1,000"),
    ],
)
def test_bad_usage_says_what_was_wrong(report, tmp_path, arguments, words):
    saved(tmp_path, [GREEN])
    os.mkfifo(tmp_path / "pipe")
    result = report(*arguments)
    assert (result.exit_code, words in result.output) == (4, True), result.output


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, 0.0, -1.0, 1e308])
def test_odd_figures_give_a_page_with_no_odd_coordinate(report, tmp_path, number):
    tests = [
        measured(number),
        measured(number, "memory", unit="bytes"),
        measured(1.0, "odd baseline", baseline=number, fresh=(number,), first_call_us=number),
        checked(findings=[Finding("RMS bound", number)]),
    ]
    assert report(*saved(tmp_path, [run(tests, night) for night in range(7)])).exit_code == 0
    assert not any(f'="{odd}' in (tmp_path / "report.html").read_text() for odd in ("nan", "inf", "-"))


def test_a_run_of_no_tests_gives_a_page(report, tmp_path):
    assert report(*saved(tmp_path, [run([], exit_code=ExitCode.INTERRUPTED)])).exit_code == 0
    assert "INTERRUPTED" in (tmp_path / "report.html").read_text()


def test_several_processes_read_the_same_history_as_one(tmp_path, monkeypatch):
    sizes = history.results_files(saved(tmp_path, [run([measured(100.0 + night)], night) for night in range(4)]))
    alone = history.read_history(sizes)
    monkeypatch.setattr(history, "BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    assert history.read_history(sizes) == alone
