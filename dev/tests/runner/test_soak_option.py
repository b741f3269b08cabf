"""`--soak` in the runner: its value, its selection, the watch for a hang, and how it ends."""

import argparse
import os
import runpy
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from gpuconform.results.record import read_run
from gpuconform.runner.workers import watchdog
from gpuconform.runner.workers.watchdog import Barrier, Watchdog
from gpuconform.workloads.soak.duration import duration_s

BEATS = """
import ctypes, time
from gpuconform.runner.workers.watchdog import Watchdog
watchdog = Watchdog(limit_s=0.5, exits=True, descriptor=2)
for _ in range(100):
    watchdog.heartbeat()
    time.sleep(0.01)
print("outlived the limit", flush=True)
ctypes.PyDLL(None).sleep(60)
"""


def test_durations():
    assert list(map(duration_s, ["1s", "90s", "10m", "2h", "168h"])) == [1, 90, 600, 7200, 604800]


@pytest.mark.parametrize("text", ["", "90", "0s", "-1s", "1.5h", "1d", "169h", "nans", "٣s", "1s\n", "9" * 5000 + "s"])
def test_other_durations_are_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        duration_s(text)


def test_only_a_soak_is_replayed_with_the_option(root):
    hook = runpy.run_path(root / "fixtures" / "soak.py")["pytest_gpuconform_replay_option"]
    config = SimpleNamespace(option=SimpleNamespace(soak=600))
    options = [hook(SimpleNamespace(nodeid=f"tests/test_{name}.py::test", config=config)) for name in ("soak", "conv")]
    assert options == ["--soak=600s", None]


def test_beats_outlive_the_limit_and_a_hang_does_not(python):
    ended = python("-c", BEATS)
    assert ended.returncode == 1
    assert ended.stdout.startswith("outlived the limit\nTimeout")


def test_a_device_waits_for_the_others_but_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "MAX_WAIT_S", 0.01)
    (status := tmp_path / "status").touch()
    os.utime(status, (0, 0))
    timer = Watchdog(0, False, 2, barrier := Barrier(tmp_path, devices=2), status)
    assert not timer.wait_for_other_devices(0)
    assert status.stat().st_mtime > 0
    assert timer.wait_for_other_devices(3)
    barrier.end()
    with pytest.raises(KeyboardInterrupt):
        timer.heartbeat()


def test_a_run_that_selects_no_soak_is_not_green(cli):
    ended = cli("run", "--device=cpu", "--soak=1s", "-n0", "tests/test_ceilings.py")
    assert (ended.returncode, "no soak test is selected" in ended.stdout) == (5, True)


def test_sigterm_ends_a_long_soak_which_is_then_no_pass(tmp_path):
    command = [sys.executable, "-m", "gpuconform", "run", "--device=cpu", "--soak=2h", "tests/test_soak.py", "--out=."]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
        try:
            assert any("2:00:00 left" in line for line in iter(lambda: os.read(run.stderr.fileno(), 999).decode(), ""))
        finally:
            run.send_signal(signal.SIGTERM)
        assert run.wait(60) == 2
    assert [test.verdict for test in read_run(tmp_path).tests] == ["not-run"]
