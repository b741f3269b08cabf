"""A worker's side of a run. It keeps a status file for the controller, since xdist's messages die with it."""

import faulthandler
import os
import sys
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pydantic
import pytest

from gpuconform.core.files import write_atomically
from gpuconform.device.discovery import DeviceRef
from gpuconform.device.processes import end_spares, freeze_objects
from gpuconform.device.releasing import make_room
from gpuconform.results.record import function_of
from gpuconform.runner.collection import CollectedTests, collected_tests, uses_all_devices
from gpuconform.runner.workers.watchdog import Barrier

INPUT_KEY = "gpuconform"
WORKER = "gpuconform-worker"


@dataclass(frozen=True)
class WorkerStatus:
    """What a worker has told the controller. `fatal_error` is the message and exit code of one that cannot go on."""

    pid: int
    collected: CollectedTests = field(default_factory=CollectedTests)
    fatal_error: tuple[str, int | None] | None = None


STATUS_SCHEMA = pydantic.TypeAdapter(WorkerStatus)


def read_status(path: Path) -> WorkerStatus | None:
    return STATUS_SCHEMA.validate_json(path.read_bytes()) if path.exists() else None


def hang_limit_s(config: pytest.Config) -> float:
    return float(config.getini("faulthandler_timeout") or 0)


def _exit_now() -> None:
    """End the process at once, since CUDA's own clean-up may fail or hang."""
    end_spares()
    os._exit(0)


class WorkerPlugin:
    """A pytest plugin for one worker. Of the workers that share a device, the primary one makes the measurements."""

    def __init__(self, config: pytest.Config) -> None:
        given: dict[str, Any] = vars(config)["workerinput"][INPUT_KEY]
        self.device = DeviceRef(*given["device"])
        self.is_primary: bool = given["is_primary"]
        self.devices = tuple(DeviceRef(*device) for device in given["devices"])
        self.status_path, self._status = Path(given["status_path"]), WorkerStatus(os.getpid())
        self.barrier = Barrier(self.status_path.parent, len(self.devices))
        self._function = ""
        self._update_status()
        # pytest watches each test for a hang, but not the imports before them.
        if limit_s := hang_limit_s(config):
            faulthandler.dump_traceback_later(max(limit_s, 120), exit=True, file=sys.__stderr__ or 2)

    def abort(self, message: str, exit_code: int | None) -> None:
        self._update_status(fatal_error=(message, exit_code))
        _exit_now()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._update_status(collected=collected_tests(session))
        freeze_objects()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        before, self._function = self._function, function_of(nodeid)
        if self.device.uuid:
            make_room(keep_operands=before == self._function)

    # Outermost, so that the wait counts neither as a hang nor as the test's time.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if uses_all_devices(item):
            self.barrier.wait_for_hand_over()
        return (yield)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self.abort(excinfo.value.msg, excinfo.value.returncode)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logfinish(self) -> Generator[None]:
        """Once a test's reports are sent, end a worker whose CUDA context is lost. xdist starts another."""
        yield
        from gpuconform.device import errors

        if self.device.uuid and errors.context_is_lost():
            _exit_now()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        """Free cached GPU memory: a device's last worker lives until the run ends, and a test of links may need it."""
        if self.device.uuid:
            import torch

            torch.cuda.empty_cache()

    def _update_status(self, **changes: Any) -> None:
        self._status = replace(self._status, **changes)
        write_atomically(self.status_path, STATUS_SCHEMA.dump_json(self._status))
