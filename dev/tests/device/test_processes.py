"""Workers, pools, fresh processes and commands. None of these processes imports torch, so each starts quickly."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from commands import is_running

from gpuconform.device import processes
from gpuconform.device.processes import Pool, ProcessCrashed, ProcessHung, Worker, run_captured


def test_a_worker_survives_an_exception_and_is_set_up_again_after_a_crash_or_a_hang(tmp_path):
    with Worker(partial(os.chdir, tmp_path)) as worker:
        pids = [worker.call(os.getpid)]
        with pytest.raises(ValueError, match="invalid literal"):
            worker.call(int, "x")
        assert worker.call(os.getpid) == pids[0]
        with pytest.raises(ProcessCrashed, match="_exit died, status 3") as crash:
            worker.call(os._exit, 3)
        pids.append(worker.call(os.getpid))
        with pytest.raises(ProcessHung, match=r"no answer in 0\.1 s"):
            worker.call(time.sleep, 600, limit_s=0.1)
        pids.append(worker.call(os.getpid))
        assert (crash.value.status, Path(worker.call(os.getcwd))) == (3, tmp_path)
    assert (len(set(pids)), list(filter(is_running, pids))) == (3, [])


def test_a_worker_leaves_ctrl_c_to_its_parent():
    with Worker() as worker:
        assert worker.call(signal.raise_signal, signal.SIGINT) is None


@pytest.mark.fresh_python
def test_a_busy_worker_ends_with_a_parent_that_is_killed(python):
    script = """
import os, signal, threading, time
from gpuconform.device.processes import Worker
worker = Worker(isolated=True)
print(worker.call(os.getpid), flush=True)
threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGKILL)).start()
worker.call(time.sleep, 60)
"""
    pid, deadline = int(python("-c", script).stdout), time.monotonic() + 20
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not is_running(pid)


def test_only_an_isolated_worker_ignores_the_current_folder_and_our_path(tmp_path, monkeypatch):
    (tmp_path / "stray.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    processes.in_fresh_process(exec, "import stray")
    with Worker(isolated=True) as worker, pytest.raises(ModuleNotFoundError):
        worker.call(exec, "import stray")


def test_a_crash_in_a_pool_costs_one_task():
    with Pool(1) as pool:
        crashed, after = pool.submit(os._exit, 1), pool.submit(int, "11", base=2)
    assert (type(crashed.exception()), after.result()) == (ProcessCrashed, 3)


def test_an_interrupted_pool_kills_its_task_and_starts_no_other():
    def interrupt():
        with Pool(1) as pool:
            pool.submit(os.getpid).result()
            tasks.extend(pool.submit(time.sleep, 60) for _ in range(2))
            while not tasks[0].running():
                time.sleep(0.01)
            raise KeyboardInterrupt

    tasks = []
    with pytest.raises(KeyboardInterrupt):
        interrupt()
    assert (tasks[0].exception().status, tasks[1].cancelled()) == (-signal.SIGKILL, True)


def test_a_fresh_process_gets_its_own_environment(monkeypatch):
    monkeypatch.setenv("UNWANTED", "1")
    assert processes.in_fresh_process_with({"UNWANTED": None}, os.getenv, "UNWANTED") is None
    assert processes.in_fresh_process_with({"UNWANTED": "2"}, os.getenv, "UNWANTED") == "2"
    assert os.environ["UNWANTED"] == "1"


def test_a_spare_process_serves_only_if_it_began_with_the_wanted_variables(monkeypatch):
    processes.start_spares([{"SETTING": "early"}], ["no_such_module"])
    monkeypatch.setenv("WITNESS", "late")
    assert processes.in_fresh_process_with({"SETTING": None}, os.getenv, "SETTING") is None
    assert processes.in_fresh_process_with({"SETTING": "early"}, os.getenv, "WITNESS") is None


def test_a_command_gets_its_input_and_a_time_limit():
    ended = run_captured([sys.executable, "-c", "raise SystemExit('first\\n' + input())"], os.environ, "last")
    assert (ended.status, ended.last_line) == (1, "last")
    with pytest.raises(ProcessHung):
        run_captured(["sleep", "60"], os.environ, limit_s=0.05)
