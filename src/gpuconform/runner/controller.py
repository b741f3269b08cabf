"""Running the tests in xdist workers, each pinned to one device, so that a crash costs one test.

The controller imports neither torch nor a user's kernels. It learns devices and tests from the workers' notes.
"""

import math
import os
import signal
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import pytest

from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device import nvml
from gpuconform.device.discovery import DeviceRef
from gpuconform.runner.audit import Audit
from gpuconform.runner.outputs import WORKER_VARIABLE
from gpuconform.runner.pulse import Barrier
from gpuconform.runner.roster import CollectedTests
from gpuconform.runner.scheduling import Node, SeatScheduling
from gpuconform.runner.suite import with_paths_attached
from gpuconform.runner.worker import INPUT_KEY, hang_limit_s, read_note

MAX_RESTARTS = 10_000
"""Each costs a test, so they cannot go on for ever. A worker that dies before any test ends the run."""

MAX_SHARING, CORES_EACH, BYTES_EACH = 6, 2, 12 * 2**30


def wants_workers(config: pytest.Config) -> bool:
    """A debugger, or output that is not captured, needs the tests in this process."""
    option = config.option
    interactive = option.usepdb or option.trace or option.capture == "no"
    workers = config.getoption("numprocesses", default=0)
    return bool(workers) or (workers is None and config.pluginmanager.has_plugin("xdist") and not interactive)


def default_workers(config: pytest.Config, pins: Sequence[DeviceRef]) -> int:
    """Checking values is mostly the host's work, so the whole suite on one GPU takes several where there is room."""
    option, uuid = config.option, pins[0].uuid
    in_part = option.keyword or option.recording == "measurements" or all(".py" in path for path in config.args)
    if not uuid or option.gpus or in_part:
        return len(pins)
    return max(1, min(MAX_SHARING, _cores() // CORES_EACH, (nvml.free_bytes(uuid) or 0) // BYTES_EACH))


class Controller:
    """A pytest plugin."""

    def __init__(self, config: pytest.Config, pins: Sequence[DeviceRef], audit: Audit) -> None:
        option = config.option
        if option.dist not in ("no", "load") or set(option.tx) - {"popen"}:
            raise FatalError("--dist and --tx do not apply: the suite places tests itself. Use -n and --gpus.")
        workers = max(len(option.tx) or default_workers(config, pins), len(pins))
        option.dist, option.tx = "load", ["popen"] * workers
        option.maxworkerrestart = option.maxworkerrestart or str(MAX_RESTARTS)
        # Workers parse the command line anew, by when the folder of `--out` exists.
        given = config.invocation_params
        config.invocation_params = replace(given, args=tuple(with_paths_attached(list(map(str, given.args)))))
        self._config, self._pins, self._audit = config, pins, audit
        self._folder = tempfile.TemporaryDirectory(prefix="gpuconform-")
        config.add_cleanup(self._folder.cleanup)
        self._rosters: dict[Node, CollectedTests] = {}
        self._started: dict[str, float] = {}
        self._finished: set[str] = set()

    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        for number, spec in enumerate(specs):
            spec.env[WORKER_VARIABLE] = str(number)
            if uuid := self._pins[number % len(self._pins)].uuid:
                spec.env["CUDA_VISIBLE_DEVICES"] = uuid
                # Each would otherwise take every core for its references, and its threads spin while they wait.
                if len(specs) > 1:
                    spec.env["OMP_NUM_THREADS"] = str(_threads_each(len(specs)))

    def pytest_configure_node(self, node: Node) -> None:
        pin, note = self._pins[self._seat_of(node)], str(self._note_path(node))
        node.workerinput[INPUT_KEY] = {
            "pin": astuple(pin),
            "leads": self._leads(node),
            "devices": len(self._pins),
            "note": note,
        }

    def pytest_xdist_make_scheduler(self) -> SeatScheduling:
        def alone_for(node: Node) -> frozenset[str]:
            return frozenset() if self._is_sole(node) else self._rosters[node].alone

        return SeatScheduling(len(self._pins), self._seat_of, alone_for, self._leads, self._finished)

    def pytest_xdist_node_collection_finished(self, node: Node) -> None:
        note = read_note(self._note_path(node))
        assert note is not None
        self._rosters[node] = note.roster
        self._audit.enrol(note.roster)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._started[nodeid] = time.monotonic()

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._finished.add(nodeid)

    def pytest_testnodedown(self, node: Node, error: object) -> None:
        note = read_note(self._note_path(node))
        if note and note.stop:
            message, exit_code = note.stop
            raise FatalError(message, ExitCode(exit_code) if exit_code in list(ExitCode) else ExitCode.INTERRUPTED)
        if error == "keyboard-interrupt":
            raise KeyboardInterrupt
        if error and node not in self._rosters:
            pin = self._pins[self._seat_of(node)]
            device = pin.uuid or ("Vulkan" if pin.vulkan else "the CPU")
            raise FatalError(f"the worker for {device} {self._ending(node)} before any test: {error}", ExitCode.FAILED)

    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        limit_s, now = hang_limit_s(self._config), time.monotonic()
        report.duration = now - self._started.get(crashitem, now)
        node = vars(report)["node"]
        if limit_s and min(report.duration, self._since_last_beat_s(node)) >= limit_s * 0.95:
            reason = f"hang: no answer in {limit_s:g} s; `-o faulthandler_timeout=SECONDS` changes the limit"
        else:
            reason = f"crash: the worker {self._ending(node)}"
        report.when, report.longrepr = "call", f"{reason}\n{self._audit.replay_command(crashitem)}"

    def pytest_keyboard_interrupt(self) -> None:
        """SIGTERM reaches only this process, and xdist would let a soak go on for some seconds."""
        with suppress(OSError):
            Barrier(Path(self._folder.name), len(self._pins)).end()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        from xdist.dsession import Interrupted  # type: ignore[import-untyped]

        try:
            return (yield)
        except Interrupted as reason:
            # xdist ends a run with -x as if it had been interrupted.
            raise session.Failed(str(reason)) from None
        except FatalError as stop:
            self._audit.stopped = stop.exit_code
            pytest.exit(str(stop), stop.exit_code)

    def _seat_of(self, node: Node) -> int:
        return _number_of(node) % len(self._pins)

    def _leads(self, node: Node) -> bool:
        return _number_of(node) < len(self._pins)

    def _is_sole(self, node: Node) -> bool:
        return len(self._config.option.tx) <= self._seat_of(node) + len(self._pins)

    def _note_path(self, node: Node) -> Path:
        return Path(self._folder.name, f"{node.workerinput['workerid']}.json")

    def _since_last_beat_s(self, node: Node) -> float:
        path = self._note_path(node)
        return time.time() - path.stat().st_mtime if path.exists() else math.inf

    def _ending(self, node: Node) -> str:
        """How the process ended. It closes its pipes a moment before its status can be had."""
        note, deadline = read_note(self._note_path(node)), time.monotonic() + 2
        while note and time.monotonic() < deadline:
            try:
                status = os.waitid(os.P_PID, note.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                break
            if status and status.si_code == os.CLD_EXITED:
                return f"exited with status {status.si_status}"
            if status:
                hint = ", as when the host is out of memory" if status.si_status == signal.SIGKILL else ""
                return f"was ended by {signal.Signals(status.si_status).name}{hint}"
            time.sleep(0.02)
        return "died"


def _number_of(node: Node) -> int:
    """From its environment, which a worker that replaces it inherits. Its id is not."""
    return int(node.gateway.spec.env[WORKER_VARIABLE])


def _threads_each(workers: int) -> int:
    share, given = max(1, _cores() // workers), os.environ.get("OMP_NUM_THREADS", "")
    return min(share, int(given)) if given.isdecimal() else share


def _cores() -> int:
    return len(os.sched_getaffinity(0))
