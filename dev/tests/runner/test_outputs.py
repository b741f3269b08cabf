"""A run's files are its own and say what it selected, and a refresh's runs end with it."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import is_running, run_command

from gpuconform.core.files import write_json
from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.report.export.allure import begin_results, write_results
from gpuconform.report.export.junit import junit_xml
from gpuconform.results.record import CheckRecord, RunRecord, read_run
from gpuconform.runner.outputs import discard_earlier, lock_allure, lock_file, lock_results
from gpuconform.runner.settings import selection_of
from gpuconform.runner.suite import run_suite

OUTPUTS = ("--out", "out", "--junit-xml=out/junit.xml", "--alluredir=out")
EARLIER = ("results.json", "results.summary.json", "gpuconform.prom", "junit.xml", f"gpuconform-{'0' * 32}-result.json")


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    """Says which of an earlier run's files are still there."""
    monkeypatch.chdir(tmp_path)
    (out := tmp_path / "out").mkdir()
    for name in EARLIER:
        (out / name).write_text("green")
    return lambda: [name for name in EARLIER if (out / name).exists()]


@pytest.mark.parametrize("mistake", ["--level=all", "-nmany"])
def test_bad_usage_of_pytest_leaves_nothing_green(small_suite, earlier, mistake):
    assert (small_suite("", *OUTPUTS, mistake).returncode, earlier()) == (4, [])


def test_bad_usage_that_no_plugin_sees_leaves_nothing_green(earlier, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(OUTPUTS))
    assert (run_suite(["--tb=all"]), earlier()) == (4, [])


def test_metrics_go_even_if_their_results_were_moved_away(earlier, tmp_path):
    (tmp_path / "out" / "results.json").unlink()
    discard_earlier(OUTPUTS)
    assert earlier() == []


@pytest.mark.parametrize("option", ["--collect-only", "--help"])
def test_what_is_no_run_removes_nothing(earlier, option):
    discard_earlier([*OUTPUTS, option])
    assert earlier() == list(EARLIER)


@pytest.mark.parametrize(
    "claim",
    [lock_results, lambda out, claims: lock_file(out / "junit.xml", claims), lambda o, c: lock_allure(o, False, c)],
)
def test_an_output_has_one_run_at_a_time(tmp_path, claim):
    with ExitStack() as first:
        claim(tmp_path, first)
        with pytest.raises(FatalError, match="another run is writing it"), ExitStack() as second:
            claim(tmp_path, second)
    with ExitStack() as third:
        claim(tmp_path, third)


def test_a_second_run_is_refused_and_leaves_the_firsts_results(small_suite, tmp_path):
    second = """
    def test_second_run(check):
        import subprocess, sys
        env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "GPUCONFORM"))}
        command = [sys.executable, "-m", "pytest", "--out=out", "-k", "sound"]
        ended = subprocess.run(command, env=env, capture_output=True, text=True)
        check(Finding("second", failure=f"{ended.returncode} {os.path.exists('out/results.json')} {ended.stderr}"))
    """
    ended = small_suite(second, "-n0", "-k", "sound or second or a=b")
    run = read_run(tmp_path / "out")
    assert "4 True Exit: out/results.json: another run is writing it" in run.tests[-1].reason
    assert run.selection == ("-k", "sound or second or a=b")
    assert "only a part of the level: -k 'sound or second or a=b'" in ended.stdout


@pytest.mark.parametrize(
    ("paths", "options", "selection"),
    [
        (["tests"], {"markexpr": " gpu", "override_ini": ["faulthandler_timeout=8"]}, ()),
        (["/suite/tests/", "tests/test_a.py"], {}, ()),
        (
            ["/suite/tests/test_b.py::test[x/../y]", "tests/test_a.py"],
            {},
            ("tests/test_a.py", "tests/test_b.py::test[x/../y]"),
        ),
        (["."], {"markexpr": "gpu and not alone"}, ("-m", "gpu and not alone")),
        (
            ["."],
            {"deselect": ["a"], "ignore": ["/suite/b"], "ignore_glob": ["*c"]},
            ("--deselect=a", "--ignore=b", "--ignore-glob=*c"),
        ),
        (["."], {"lf": True, "stepwise": True, "example": "{}"}, ("--lf", "--stepwise", "--example={}")),
        (["."], {"override_ini": ["python_functions=test_e"]}, ("--override-ini=python_functions=test_e",)),
    ],
)
def test_a_selection_holds_what_narrows_the_level(paths, options, selection):
    unset = dict.fromkeys(("deselect", "ignore", "ignore_glob", "example", "override_ini"))
    given, root = unset | {"keyword": "", "markexpr": ""} | options, Path("/suite")
    where = {"rootpath": root, "invocation_params": SimpleNamespace(dir=root), "args": paths}
    assert selection_of(SimpleNamespace(option=SimpleNamespace(**given), getoption=given.get, **where)) == selection


@pytest.mark.parametrize(
    ("on", "suspect", "words"),
    [
        ("h100", "card", "the card"),
        ("cpu", "card", "this machine"),
        ("h100", "library", "library"),
        ("h100", "kernel", "kernel"),
    ],
)
def test_every_report_says_what_a_failure_points_to(tmp_path, request, on, suspect, words):
    device = request.getfixturevalue(on)
    failed = CheckRecord("t.py::test", Verdict.FAILED, device.id, reason="wrong", suspect=suspect)
    run = RunRecord("1", "2030-01-01T00:00:00Z", 1, "smoke", 0, (device,), {}, "", ExitCode.FAILED, (failed,))
    write_results(begin_results(tmp_path, clean=False), run)
    write_json(tmp_path / "results.json", run)
    assert run_command("report", tmp_path, f"--out={tmp_path}/page.html").exit_code == 0
    (allure,) = tmp_path.glob("*-result.json")
    for text in (junit_xml(run).decode(), allure.read_text(), (tmp_path / "page.html").read_text()):
        assert re.search(rf"This points to [^.]*{words}\.", text)


def test_a_soak_needs_a_gpu_unless_the_cpu_is_named(small_suite):
    ended = small_suite("", "--soak=1s")
    assert (ended.returncode, "--soak needs a GPU" in ended.stdout) == (5, True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_a_refresh_ends_its_run_and_worker(tmp_path, number):
    stuck = (
        "import os, pathlib, time\npathlib.Path('pids').write_text(f'{os.getpid()} {os.getppid()}')\ntime.sleep(120)"
    )
    (tmp_path / "stuck.py").write_text(stuck)
    command = [sys.executable, "-m", "gpuconform", "baseline", "refresh", "--device=cpu", "--kernels=stuck.py"]
    note, deadline = tmp_path / "pids", time.monotonic() + 100
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*command, "--baselines=mine"], cwd=tmp_path, env=environment) as refresh:
        while not (note.exists() and note.read_text()) and refresh.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        refresh.send_signal(number)
    pids = note.read_text().split()
    while number == signal.SIGKILL and any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.2)
    assert (refresh.returncode, list(filter(is_running, pids))) == (-9 if number == signal.SIGKILL else 2, [])
