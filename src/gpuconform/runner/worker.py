"""A worker's side of a run. It writes a note for the controller, since xdist's own output dies with the process."""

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
from gpuconform.device.processes import end_spares
from gpuconform.runner.collection import soaks
from gpuconform.runner.pulse import Barrier
from gpuconform.runner.roster import CollectedTests, roster_of

INPUT_KEY = "gpuconform"
WORKER = "gpuconform-worker"


@dataclass(frozen=True)
class Note:
    """`stop` is the message and the exit code of a worker that cannot go on."""

    pid: int
    roster: CollectedTests = field(default_factory=CollectedTests)
    stop: tuple[str, int | None] | None = None


NOTES = pydantic.TypeAdapter(Note)


def read_note(path: Path) -> Note | None:
    return NOTES.validate_json(path.read_bytes()) if path.exists() else None


def hang_limit_s(config: pytest.Config) -> float:
    return float(config.getini("faulthandler_timeout") or 0)


def _leave() -> None:
    """At once: CUDA's own clean-up may fail or hang."""
    end_spares()
    os._exit(0)


class Worker:
    """A pytest plugin. The worker that `leads` makes its device's measurements. The run has `devices` in all."""

    def __init__(self, config: pytest.Config) -> None:
        given: dict[str, Any] = vars(config)["workerinput"][INPUT_KEY]
        self.pin = DeviceRef(*given["pin"])
        self.leads: bool = given["leads"]
        self.devices: int = given["devices"]
        self.note_path, self._note = Path(given["note"]), Note(os.getpid())
        self.meeting = Barrier(self.note_path.parent, self.devices)
        self._tell()
        # pytest watches each test for a hang, but not the imports before them.
        if limit_s := hang_limit_s(config):
            faulthandler.dump_traceback_later(max(limit_s, 120), exit=True, file=sys.__stderr__ or 2)

    def stop(self, message: str, exit_code: int | None) -> None:
        self._tell(stop=(message, exit_code))
        _leave()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._tell(roster=roster_of(session))
        # No other device's soak should wait for one that has none.
        if not any(map(soaks, session.items)):
            self.meeting.arrive(self.pin.index)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self.stop(excinfo.value.msg, excinfo.value.returncode)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logfinish(self) -> Generator[None]:
        """The test's reports have been sent. A fresh worker takes over from one whose context is lost."""
        yield
        from gpuconform.device import errors

        if self.pin.uuid and errors.context_is_lost():
            _leave()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        """The process lives until the run ends, and another may be about to measure."""
        if self.pin.uuid:
            import torch

            torch.cuda.empty_cache()

    def _tell(self, **changes: Any) -> None:
        self._note = replace(self._note, **changes)
        write_atomically(self.note_path, NOTES.dump_json(self._note))
