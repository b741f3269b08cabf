"""A limit between the heartbeats of a test that runs for hours, and a barrier across the run's devices."""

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
    """A folder in which the workers of `devices` devices wait for each other, and learn that the run has ended."""

    folder: Path
    devices: int

    def arrive(self, index: int | None) -> None:
        (self.folder / f"arrived-{index}").touch()

    def end(self) -> None:
        (self.folder / "ended").touch()

    def hand_over(self) -> None:
        """Say that only the first device still has workers, which may now use all devices."""
        (self.folder / "handed-over").touch()

    def wait_for_hand_over(self) -> None:
        """Wait with no limit, since each test of the other devices has its own."""
        while self.devices > 1 and not (self.folder / "handed-over").exists():
            if self.has_ended or not self.folder.exists():
                raise KeyboardInterrupt
            time.sleep(POLL_S)

    @property
    def all_have_arrived(self) -> bool:
        return len(list(self.folder.glob("arrived-*"))) >= self.devices

    @property
    def has_ended(self) -> bool:
        return (self.folder / "ended").exists()


@dataclass(frozen=True)
class Watchdog:
    """Turns the time limit of a whole test into one between two heartbeats. Tracebacks go to `descriptor`.

    In a worker it also touches the status file, by whose age the controller tells a hang from a crash.
    """

    limit_s: float
    exits: bool
    descriptor: int
    barrier: Barrier | None = None
    status_path: Path | None = None

    def heartbeat(self) -> None:
        if self.limit_s > 0:
            faulthandler.dump_traceback_later(self.limit_s, exit=self.exits, file=self.descriptor)
        if self.barrier and self.barrier.has_ended:
            raise KeyboardInterrupt
        if self.status_path:
            # A cleaner of temporary files must not end a test of days.
            with suppress(OSError):
                os.utime(self.status_path)

    def wait_for_other_devices(self, index: int | None) -> bool:
        """Wait at the barrier, and return whether all other devices arrived in time."""
        if self.barrier is None:
            return True
        self.barrier.arrive(index)
        deadline = time.monotonic() + MAX_WAIT_S
        while not self.barrier.all_have_arrived and time.monotonic() < deadline:
            self.heartbeat()
            time.sleep(POLL_S)
        return self.barrier.all_have_arrived
