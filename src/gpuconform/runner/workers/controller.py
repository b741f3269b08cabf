"""The main process's side of a run with workers.

The controller imports neither torch nor a user's kernels. It learns devices and tests from the workers' status files.
"""

import math
import os
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import pytest

from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.device import host, nvml
from gpuconform.device.cache import RUN_FOLDER_VARIABLE
from gpuconform.device.discovery import DeviceRef
from gpuconform.device.processes import EXIT_WAIT_S, describe_exit
from gpuconform.runner.check_log import put_record, record_in
from gpuconform.runner.collection import CollectedTests
from gpuconform.runner.outputs import WORKER_VARIABLE
from gpuconform.runner.recorder import RunRecorder
from gpuconform.runner.suite import with_paths_attached
from gpuconform.runner.workers.scheduling import DeviceScheduling, Node
from gpuconform.runner.workers.watchdog import Barrier
from gpuconform.runner.workers.worker import INPUT_KEY, hang_limit_s, read_status

MAX_RESTARTS = 10_000
"""Each restart costs a test, so they cannot go on for ever. A worker that dies before any test ends the run."""

GIB = 2**30
GPU_BYTES_OF_WORKERS = (12 * GIB,) * 3 + (3 * GIB,) * 11
"""The memory that each further worker of a GPU needs. The largest cases are few, so few workers have one at a time."""

HOST_BYTES_PER_WORKER = 5 * GIB
SPARE_CORES = 2
"""These are left for the controller, and for the processes that get ready to measure memory."""


def wants_workers(config: pytest.Config) -> bool:
    """Say whether to use workers. A debugger, or output that is not captured, needs the tests in this process."""
    option = config.option
    interactive = option.usepdb or option.trace or option.capture == "no"
    # A test's id names one GPU, so the workers of the others would not find it.
    replays = "," in (option.gpus or "") and any("[" in argument.partition("::")[2] for argument in config.args)
    workers = config.getoption("numprocesses", default=0)
    return bool(workers) or (workers is None and not interactive and not replays)


def default_workers(config: pytest.Config, refs: Sequence[DeviceRef]) -> int:
    """Count the workers. Checking values is mostly the host's work, so a whole run on one GPU takes several."""
    option, uuid = config.option, refs[0].uuid
    is_partial = option.keyword or option.recording == "measurements" or all(".py" in path for path in config.args)
    if not uuid or option.gpus or is_partial:
        return len(refs)
    free_bytes = nvml.free_bytes(uuid) or 0
    fit_on_gpu = sum(needed <= free_bytes for needed in accumulate(GPU_BYTES_OF_WORKERS))
    return max(1, min(fit_on_gpu, (host.free_bytes() or 0) // HOST_BYTES_PER_WORKER, host.cores() - SPARE_CORES))


class ControllerPlugin:
    """A pytest plugin that gives each worker one device, and reports the crash or hang of a worker."""

    def __init__(self, config: pytest.Config, refs: Sequence[DeviceRef], recorder: RunRecorder) -> None:
        option = config.option
        if option.dist not in ("no", "load") or set(option.tx) - {"popen"}:
            raise FatalError("--dist and --tx do not apply: the suite places tests itself. Use -n and --gpus.")
        workers = max(len(option.tx) or default_workers(config, refs), len(refs))
        option.dist, option.tx = "load", ["popen"] * workers
        option.maxworkerrestart = option.maxworkerrestart or str(MAX_RESTARTS)
        # Workers parse the command line anew, by when the folder of `--out` exists.
        given = config.invocation_params
        config.invocation_params = replace(given, args=tuple(with_paths_attached(list(map(str, given.args)))))
        self._config, self._refs, self._recorder = config, refs, recorder
        self._folder = tempfile.TemporaryDirectory(prefix="gpuconform-")
        config.add_cleanup(self._folder.cleanup)
        self._collected: dict[Node, CollectedTests] = {}
        self._started: dict[str, float] = {}
        self._finished: set[str] = set()
        self._workloads: dict[str, str] = {}
        self._barrier = Barrier(Path(self._folder.name), len(refs))
        self._running: set[Node] = set()
        self._leaving: set[Node] = set()
        self._restarts_left = int(option.maxworkerrestart)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        for number, spec in enumerate(specs):
            spec.env[WORKER_VARIABLE] = str(number)
            if uuid := self._refs[number % len(self._refs)].uuid:
                spec.env["CUDA_VISIBLE_DEVICES"], spec.env[RUN_FOLDER_VARIABLE] = uuid, self._folder.name
                # Each would otherwise take every core for its references, and its threads spin while they wait.
                if len(specs) > 1:
                    spec.env["OMP_NUM_THREADS"] = str(_threads_each(len(specs)))

    def pytest_configure_node(self, node: Node) -> None:
        ref, status_path = self._refs[self._slot_of(node)], str(self._status_path(node))
        self._running.add(node)
        node.workerinput[INPUT_KEY] = {
            "device": astuple(ref),
            "is_primary": self._is_primary(node),
            "devices": list(map(astuple, self._refs)),
            "status_path": status_path,
        }

    def pytest_xdist_make_scheduler(self) -> DeviceScheduling:
        def alone_for(node: Node) -> frozenset[str]:
            return frozenset() if self._is_only_worker(node) else self._collected[node].alone

        self._scheduling = DeviceScheduling(
            len(self._refs), self._slot_of, alone_for, self._is_primary, self._finished, self._workloads
        )
        return self._scheduling

    def pytest_xdist_node_collection_finished(self, node: Node) -> None:
        status = read_status(self._status_path(node))
        assert status is not None
        self._collected[node] = status.collected
        self._workloads.update((test.id, test.workload) for test in status.collected.tests)
        self._recorder.add_tests(status.collected)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._started[nodeid] = time.monotonic()
        self._finished.discard(nodeid)
        # xdist counts the tests of one worker, and so of one device.
        self._session.testscollected = self._scheduling.test_count

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A test that finds its device busy may have met our own workers, whose largest cases can coincide."""
        node = vars(report)["node"]
        record = record_in(report, None) if report.skipped and not self._is_only_worker(node) else None
        if record and record.verdict is Verdict.UNFIT and self._scheduling.repeat_alone(node):
            reason = f"left until it has its device alone: {record.reason}"
            put_record(report, replace(record, verdict=Verdict.NOT_RUN, reason=reason, duration_s=0))

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._finished.add(nodeid)

    def pytest_testnodedown(self, node: Node, error: object) -> None:
        status = read_status(self._status_path(node))
        if status and status.fatal_error:
            message, exit_code = status.fatal_error
            raise FatalError(message, ExitCode(exit_code) if exit_code in list(ExitCode) else ExitCode.INTERRUPTED)
        if error == "keyboard-interrupt":
            raise KeyboardInterrupt
        if error and node not in self._collected:
            ref = self._refs[self._slot_of(node)]
            device = ref.uuid or ("Vulkan" if ref.vulkan else "the CPU")
            raise FatalError(
                f"the worker for {device} {self._describe_exit(node)} before any test: {error}", ExitCode.FAILED
            )
        self._running.discard(node)
        if not error:
            self._clear_device_of(node)
        self._restarts_left -= bool(error)
        is_replaced = error and self._restarts_left >= 0
        if not is_replaced and not any(map(self._slot_of, self._running)):
            with suppress(OSError):
                self._barrier.hand_over()

    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        limit_s, now = hang_limit_s(self._config), time.monotonic()
        report.duration = now - self._started.get(crashitem, now)
        node = vars(report)["node"]
        if limit_s and min(report.duration, self._since_heartbeat_s(node)) >= limit_s * 0.95:
            reason = f"hang: no answer in {limit_s:g} s; `-o faulthandler_timeout=SECONDS` changes the limit"
        else:
            reason = f"crash: the worker {self._describe_exit(node)}"
        if any(word in reason for word in ("SIGTERM", "SIGKILL", "died")):
            # A job's time limit signals its processes one by one. If this one is next, the test has not failed.
            time.sleep(1)
        report.when, report.longrepr = "call", f"{reason}\n{self._recorder.replay_command(crashitem)}"

    def pytest_keyboard_interrupt(self) -> None:
        """SIGTERM reaches only this process, and xdist would let a long test go on for some seconds."""
        with suppress(OSError):
            self._barrier.end()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        from xdist.dsession import Interrupted  # type: ignore[import-untyped]

        try:
            return (yield)
        except Interrupted as reason:
            # xdist ends a run with -x as if it had been interrupted.
            raise session.Failed(str(reason)) from None
        except FatalError as error:
            self._recorder.abort_code = error.exit_code
            pytest.exit(str(error), error.exit_code)

    def _clear_device_of(self, node: Node) -> None:
        """End a finished worker now, or its context and operands would take memory from the one that measures.

        Freeing them disturbs the GPU, so the last worker gets its tests only once the others are gone.
        """
        slot = self._slot_of(node)
        if left := [other for other in self._running if self._slot_of(other) == slot]:
            node.gateway.exit()
            self._leaving.add(node)
        if len(left) == 1:
            deadline = time.monotonic() + EXIT_WAIT_S
            for other in [other for other in self._leaving if self._slot_of(other) == slot]:
                self._leaving.remove(other)
                self._wait_for_exit(other, deadline)

    def _slot_of(self, node: Node) -> int:
        return _number_of(node) % len(self._refs)

    def _is_primary(self, node: Node) -> bool:
        return _number_of(node) < len(self._refs)

    def _is_only_worker(self, node: Node) -> bool:
        return len(self._config.option.tx) <= self._slot_of(node) + len(self._refs)

    def _status_path(self, node: Node) -> Path:
        return Path(self._folder.name, f"{node.workerinput['workerid']}.json")

    def _since_heartbeat_s(self, node: Node) -> float:
        path = self._status_path(node)
        return time.time() - path.stat().st_mtime if path.exists() else math.inf

    def _describe_exit(self, node: Node) -> str:
        """Describe how the worker ended. It closes its pipes a moment before its status can be had."""
        ended = self._wait_for_exit(node, time.monotonic() + 2)
        return describe_exit(ended) if ended else "died"

    def _wait_for_exit(self, node: Node, deadline: float) -> os.waitid_result | None:
        status = read_status(self._status_path(node))
        with suppress(ChildProcessError):
            while status and time.monotonic() < deadline:
                if ended := os.waitid(os.P_PID, status.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    return ended
                time.sleep(0.02)
        return None


def _number_of(node: Node) -> int:
    """Read a worker's number from its environment, which its replacement inherits. That gets a new xdist id."""
    return int(node.gateway.spec.env[WORKER_VARIABLE])


def _threads_each(workers: int) -> int:
    share, given = max(1, host.cores() // workers), os.environ.get("OMP_NUM_THREADS", "")
    return min(share, int(given)) if given.isdecimal() else share
