"""What lets one test run for hours: a sign of life after each step, and a folder that all processes of the run see."""

import faulthandler
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

MAX_WAIT_S = 600.0
POLL_S = 0.05


@dataclass(frozen=True)
class Barrier:
    """Where the workers of a run's `devices` wait for each other, and learn that the run has ended."""

    folder: Path
    devices: int

    def arrive(self, index: int | None) -> None:
        (self.folder / f"arrived-{index}").touch()

    def end(self) -> None:
        (self.folder / "ended").touch()

    @property
    def all_have_arrived(self) -> bool:
        return len(list(self.folder.glob("arrived-*"))) >= self.devices

    @property
    def has_ended(self) -> bool:
        return (self.folder / "ended").exists()


@dataclass(frozen=True)
class Watchdog:
    """Turns the limit on a whole test into one on the time between two beats. Tracebacks go to `descriptor`.

    A worker also has a `meeting`, and a `note` whose age tells the controller a hang from a crash.
    """

    limit_s: float
    exits: bool
    descriptor: int
    meeting: Barrier | None = None
    note: Path | None = None

    def beat(self) -> None:
        if self.limit_s > 0:
            faulthandler.dump_traceback_later(self.limit_s, exit=self.exits, file=self.descriptor)
        if self.meeting and self.meeting.has_ended:
            raise KeyboardInterrupt
        if self.note:
            # A cleaner of temporary files must not end a soak of days.
            with suppress(OSError):
                os.utime(self.note)

    def wait_for_the_others(self, index: int | None) -> bool:
        """Whether they all came in time."""
        if self.meeting is None:
            return True
        self.meeting.arrive(index)
        deadline = time.monotonic() + MAX_WAIT_S
        while not self.meeting.all_have_arrived and time.monotonic() < deadline:
            self.beat()
            time.sleep(POLL_S)
        return self.meeting.all_have_arrived
