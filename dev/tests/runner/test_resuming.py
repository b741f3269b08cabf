"""A stopped run, resumed into one verdict: in real processes, and each cause of a refusal in this one."""

import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import records
from commands import run_command

import gpuconform
from gpuconform.core.files import write_json
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device.discovery import DeviceRef
from gpuconform.device.processes import interrupted_by_termination
from gpuconform.health.memory_errors import ecc
from gpuconform.health.recording import Recording
from gpuconform.results.record import HealthFinding, read_run
from gpuconform.runner import fingerprints, kernels, resuming
from gpuconform.runner.collection import CollectedTests
from gpuconform.runner.outputs import discard_earlier
from gpuconform.runner.settings import Settings

STOPS = """
import json, pathlib, signal, subprocess, time

def first_time(name):
    with open("calls", "a") as calls:
        print(name, file=calls)
    return pathlib.Path("calls").read_text().split().count(name) == 1

def stop(number):
    os.kill(int(pathlib.Path("main").read_text()), number)
"""
# It shortens the times, and stands in for a card's sensors.
PLUGIN = """
import os, pathlib
from gpuconform.results.record import HealthFinding
from gpuconform.runner import health_monitor, recorder, resuming

if os.path.exists("impatient"):
    recorder.SAVE_EVERY_S, resuming.LONG_S, resuming.HANG_RATIO = 0.02, 0.5, 0
xid = (HealthFinding("cpu", "Xid", "critical", "Xid 79", "reboot"),)
health_monitor.HealthMonitor.findings = lambda *_: xid if os.path.exists("sick") else ()
if "GPUCONFORM_WORKER" not in os.environ:
    pathlib.Path("main").write_text(str(os.getpid()))
"""


@pytest.fixture
def suite(small_suite, tmp_path):
    (tmp_path / "quick.py").write_text(PLUGIN)
    return lambda tests, *arguments: small_suite(STOPS + tests, "-p", "quick", *arguments)


def verdicts(tmp_path):
    return {test.id.partition("::test_")[2][:-5]: test.verdict for test in read_run(tmp_path / "out").tests}


def test_crashes_hangs_and_health_of_a_killed_part_count_in_every_output(suite, tmp_path):
    tests = """
def test_crashes(check):
    if first_time("crashes"):
        os._exit(1)
    check(Finding("sound"))
def test_hangs(check):
    if first_time("hangs"):
        pathlib.Path("sick").touch()
        saved = {"health": None}
        while not (saved["health"] and saved["tests"][2]["duration_s"] > 0.5):
            time.sleep(0.05)
            saved = json.loads(pathlib.Path("out/results.json").read_text())
        stop(signal.SIGKILL)
        time.sleep(0.3)
        os._exit(0)
    check(Finding("sound"))
def test_last(check): check(Finding("sound", 0.5))
"""
    (tmp_path / "impatient").touch()
    assert suite(tests, "-o", "faulthandler_timeout=60").returncode == -signal.SIGKILL
    first = read_run(tmp_path / "out")
    (tmp_path / "sick").unlink()
    ended = suite(tests, "--resume", "--junitxml=junit.xml", "--alluredir=allure")
    whole = read_run(tmp_path / "out")
    assert (ended.returncode, whole.exit_code, whole.conditions) == (1, 1, None), ended.stdout
    assert verdicts(tmp_path) == {"sound": "conforms", "crashes": "failed", "hangs": "inconclusive", "last": "conforms"}
    assert (tmp_path / "calls").read_text().split() == ["crashes", "hangs", "hangs"]
    assert (whole.started, len(whole.resumed), whole.health) == (first.started, 1, first.health)
    assert whole.duration_s > first.duration_s
    for words in ("resumed: tests/test_toy.py::test_crashes[cpu] - crash", "may have hung", "Xid 79", "in 2 parts"):
        assert words in ended.stdout
    junit = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [junit.get(name) for name in ("tests", "failures", "errors")] == ["4", "1", "1"]
    allure = sorted(json.loads(path.read_text())["status"] for path in tmp_path.glob("allure/*-result.json"))
    assert allure == ["broken", "failed", "passed", "passed"]
    assert 'gpuconform_tests{device="cpu",verdict="conforms"} 2\n' in (tmp_path / "out/gpuconform.prom").read_text()
    assert "test_crashes" in run_command("fleet", "merge", tmp_path / "out").output


def test_a_run_in_three_parts_ends_as_one(suite, tmp_path):
    tests = """
def test_terminated(check):
    if first_time("terminated"):
        # As at a job's time limit, the worker ends before the main process gets the signal.
        subprocess.Popen(["sh", "-c", f"kill {os.getpid()}; sleep 0.1; kill $(cat main)"])
        time.sleep(60)
    check(Finding("sound", 0.5))
def test_interrupted(check):
    if first_time("interrupted"):
        stop(signal.SIGINT)
    check(Finding("sound", 0.75))
"""
    ended = suite(tests, "--resume")
    assert (ended.returncode, "holds no run to resume" in ended.stdout, "with --resume" in ended.stdout) == (2, 1, 1)
    stored = (tmp_path / "out" / "results.json").read_bytes()
    ended = suite(tests + "def test_more(): pass", "--resume")
    assert (ended.returncode, "test_more[cpu], which only this run has" in ended.stdout) == (4, True)
    assert (tmp_path / "out" / "results.json").read_bytes() == stored
    assert [suite(tests, "-n0", "--resume").returncode for _ in range(2)] == [2, 0]
    whole = read_run(tmp_path / "out")
    assert ([test.findings[0].share for test in whole.tests], len(whole.resumed)) == ([0.25, 0.5, 0.75], 2)
    assert run_command("compare", tmp_path / "out", tmp_path / "out").exit_code == 0


def test_a_test_that_kills_a_run_without_workers_gets_no_second_try(suite, tmp_path):
    tests = """
def test_kills(check):
    if first_time("stops"):
        stop(signal.SIGTERM)
    if first_time("kills"):
        os._exit(9)
    check(Finding("sound"))
"""
    first, second, third = (suite(tests, "-n0", "--resume") for _ in range(3))
    assert (first.returncode, second.returncode, third.returncode) == (2, 9, 4)
    assert "one of its tests may have crashed" in third.stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_comes_twice_interrupts_once(number):
    with interrupted_by_termination():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(number)
        try:
            signal.raise_signal(number)
        except KeyboardInterrupt:
            pytest.fail("the clean-up was interrupted too")


@pytest.mark.parametrize(
    ("stopped_s", "took_s", "verdict", "expected"),
    [
        (59, 1, "conforms", "conforms"),
        (61, 1, "conforms", "inconclusive"),
        (61, 1, "known-fault", "inconclusive"),
        (61, 1, "failed", "failed"),
        (3600, 7200, "conforms", "conforms"),
    ],
)
def test_a_long_first_try_is_held_against_a_short_second(stopped_s, took_s, verdict, expected):
    stopped = resuming.as_stopped(resuming.as_stopped(records.checked(verdict="not-run"), stopped_s), 0.1)
    assert resuming.after_stop(stopped, records.checked(verdict=verdict), took_s).verdict == expected


@pytest.mark.parametrize(("then", "now", "critical"), [(0, 1, 1), (1, 2, 1), (1, 1, 0), (1, 0, 0), ("Unknown", 1, 0)])
def test_ecc_errors_that_a_killed_part_never_read_are_new(then, now, critical):
    def findings(count):
        sample = {"ecc_enabled": 1, "ecc_corrected": 0, "ecc_uncorrected": count}
        return tuple(HealthFinding("cuda0", "ECC", *symptom) for symptom in ecc(Recording(samples=[sample])))

    joined = resuming.health_of_all_parts(replace(records.run([]), health=findings(then)), findings(now))
    assert [finding.severity for finding in joined].count("critical") == critical


class Parts:
    """A stopped run on a made-up GPU, and a second part with some changes."""

    def __init__(self, folder):
        self.folder, self.kernel, self.weights = folder, folder / "mine.cu", folder / "model" / "weights.bin"
        self.weights.parent.mkdir()
        self.kernel.write_text("a")
        self.weights.write_text("a")
        self.tests = (records.checked("a"), records.checked("b", "not-run"))
        run = replace(records.run(self.tests, exit_code=ExitCode.INTERRUPTED), suite_version=gpuconform.__version__)
        self.stack = run.stack
        self.run = replace(run, conditions=self.start().conditions)

    def start(self, uuid="GPU-0", option=(), settings=(), collected=()):
        option = {"device": "auto", "plugins": [], "resume": True, "reproducers": None} | dict(option)
        given = replace(Settings(Level.STANDARD, 0, None, self.folder / "results.json", None, ()), **dict(settings))
        part = resuming.Resumption(SimpleNamespace(option=SimpleNamespace(**option)), given, [DeviceRef(0, uuid)])
        files = {"kernel_files": (str(self.kernel),), "input_options": {"a": [f"--checkpoint={self.weights.parent}"]}}
        part.admit(replace(CollectedTests((records.gpu(),), self.stack, self.tests, **files), **dict(collected)))
        return part

    def resume(self, run=(), **changes):
        write_json(self.folder / "results.json", replace(self.run, **dict(run)))
        return self.start(**changes)


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "suite_fingerprint", lambda: "same")
    return Parts(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"run": {"exit_code": ExitCode.CONFORMS}}, "has ended, with exit code 0"),
        ({"run": {"exit_code": ExitCode.UNFIT}}, "has ended, with exit code 7"),
        ({"run": {"suite_version": "0.0.1"}}, "the suite's version was 0.0.1"),
        ({"settings": {"seed": 1}}, "the seed was 0, and is now 1"),
        ({"settings": {"level": Level.SMOKE}}, "the level was standard, and is now smoke"),
        ({"settings": {"selection": ("-k", "a")}}, "the selection was not given, and is now -k a"),
        ({"settings": {"kernels": ("mine",)}}, "--kernels was not given"),
        ({"settings": {"baselines": Path("/other")}}, "--baselines was not given, and is now /other"),
        ({"settings": {"require_baseline": True}}, "--require-baseline"),
        ({"option": {"device": "cuda"}}, "--device was auto"),
        ({"option": {"plugins": ["slowed"]}}, "-p was not given"),
        ({"uuid": "GPU-1"}, "was 0 (GPU-0), and is now 0 (GPU-1)"),
        ({"collected": {"devices": (records.gpu(watts=350),)}}, "is now NVIDIA H100 80GB HBM3, 350 W"),
        ({"collected": {"stack": {"driver": "590.1"}}}, "driver was 580.1, and is now 590.1"),
        ({"collected": {"left_out": ("Vulkan on cuda0",)}}, "leaves out Vulkan"),
        ({"collected": {"input_options": {"a": ["--soak=1s"]}}}, "and is now --soak=1s"),
        ({"collected": {"input_options": {}}}, "/model, and is now not given"),
        ({"collected": {"tests": (records.checked("a"),)}}, "fp32-b], which only that run has"),
    ],
)
def test_any_difference_is_refused_by_name(parts, changes, cause):
    assert parts.resume().judged == [parts.tests[0].id]
    with pytest.raises(FatalError, match="cannot be resumed") as refusal:
        parts.resume(**changes)
    assert (cause in str(refusal.value), refusal.value.exit_code) == (True, 4), refusal.value


@pytest.mark.parametrize("file", ["kernel", "weights"])
def test_a_changed_file_is_refused_and_a_touched_one_is_not(parts, file):
    os.utime(path := getattr(parts, file), (1, 1))
    parts.resume()
    path.write_text("b")
    with pytest.raises(FatalError, match=f"have changed since: {path}"):
        parts.resume()


def test_changed_code_of_the_suite_is_refused(parts, monkeypatch, tmp_path):
    monkeypatch.setattr(resuming, "suite_fingerprint", fingerprints.suite_fingerprint)
    monkeypatch.setattr(fingerprints, "PACKAGE", tmp_path)
    parts.run = replace(parts.run, conditions=parts.start().conditions)
    (tmp_path / "new.py").touch()
    with pytest.raises(FatalError, match="the suite's code was"):
        parts.resume()


def test_a_kernels_files_are_its_modules_and_the_sources_of_its_project(tmp_path, monkeypatch):
    used = ("project/ops/mine.py", "project/ops/later.py", "project/csrc/deep/mine.cu", "elsewhere/helper.py")
    for name in (*used, "project/pyproject.toml", "project/.venv/a.py", "unrelated/a.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    known = {name.partition(".")[0] for name in sys.modules}
    for name in (used[0], used[-1]):
        monkeypatch.setitem(sys.modules, Path(name).stem, SimpleNamespace(__file__=str(tmp_path / name)))
    subject = SimpleNamespace(function=SimpleNamespace(__module__="mine"))
    assert set(kernels._files_behind([subject], known)) == {str(tmp_path / name) for name in used}


@pytest.mark.parametrize("option", ["--resume", "--resume=yes"])
def test_bad_usage_does_not_cost_the_run_that_was_to_be_resumed(tmp_path, option):
    (tmp_path / "results.json").touch()
    discard_earlier([f"--out={tmp_path}", option, "--level=all"])
    assert (tmp_path / "results.json").exists()
