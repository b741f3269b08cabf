"""The memory that a process takes from the driver, as NVML shows it, and whether other processes are in that figure.

A GPU that only computes is read as a whole, which needs no list of processes. A desktop takes and frees memory all the
time, so beside one a process reads its own entry in that list.
"""

import os
import time
from collections.abc import Callable

from gpuconform.core.outcomes import BusyOrThrottled, CheckSkipped, Inconclusive, NotApplicable
from gpuconform.device import nvml
from gpuconform.device.discovery import Device

RELEASE_WAIT_S = 3.0
NVML_PAGE_BYTES = 2**21
UNREADABLE = "NVML cannot read this GPU's memory"


class DriverMemory:
    """Counts this process's bytes. Make it before the process has a CUDA context."""

    def __init__(self, device: Device) -> None:
        self._uuid = device.uuid or ""
        self._start_bytes = _whole_gpu_bytes(self._uuid)
        self._earlier_pids = set(nvml.process_bytes(self._uuid, "Compute"))
        self._pid: int | None = None

    def taken_bytes(self) -> int | None:
        if self._start_bytes is None:
            return self._listed_bytes()
        used = nvml.used_bytes(self._uuid)
        return None if used is None else used - self._start_bytes

    def _listed_bytes(self) -> int | None:
        listed = nvml.process_bytes(self._uuid, "Compute")
        if self._pid is None:
            # In a container NVML may give the host's PIDs. Ours is then the one that came with the context.
            new = listed.keys() - self._earlier_pids
            self._pid = new.pop() if len(new) == 1 else os.getpid() if os.getpid() in new else None
        return None if self._pid is None else listed.get(self._pid)


class OtherProcesses:
    """Watches the other processes' memory. Make it before a measuring process begins."""

    def __init__(self, device: Device) -> None:
        self._uuid = device.uuid or ""
        self._start_bytes = _whole_gpu_bytes(self._uuid)
        self._earlier_pids = set(nvml.process_bytes(self._uuid, "Compute"))

    def disturbance(self, was_read: bool) -> CheckSkipped | None:
        """Say, once that process has ended, why its readings give no answer. `was_read` is whether it had any."""
        if self._start_bytes is not None:
            return self._drift(self._start_bytes)
        # On a small card, memory that is not yet free would leave the next measurement no room.
        _wait_for_release(lambda: nvml.process_bytes(self._uuid, "Compute").keys() <= self._earlier_pids)
        if was_read:
            return None if _whole_gpu_bytes(self._uuid) is None else BusyOrThrottled("a desktop left the GPU meanwhile")
        if _has_desktop(self._uuid):
            return NotApplicable("this GPU drives a display, and NVML does not tell a process's memory from the rest")
        return Inconclusive(UNREADABLE)

    def _drift(self, start_bytes: int) -> CheckSkipped | None:
        def is_settled() -> bool:
            used = nvml.used_bytes(self._uuid)
            return used is not None and abs(used - start_bytes) <= NVML_PAGE_BYTES

        if _wait_for_release(is_settled):
            return None
        if (used := nvml.used_bytes(self._uuid)) is None:
            return Inconclusive(UNREADABLE)
        return BusyOrThrottled(f"other processes' memory moved by {(used - start_bytes) / 2**20:+.0f} MiB meanwhile")


def _wait_for_release(is_released: Callable[[], bool]) -> bool:
    """Wait for the driver to free an ended process's memory, and return whether that happened in time."""
    deadline = time.monotonic() + RELEASE_WAIT_S
    while not (released := is_released()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return released


def _whole_gpu_bytes(uuid: str) -> int | None:
    """Return the memory that all processes use, or None if it cannot be read or a desktop moves it."""
    used = nvml.used_bytes(uuid)
    return None if used is None or _has_desktop(uuid) else used


def _has_desktop(uuid: str) -> bool:
    """Whether a desktop uses the GPU, even as a laptop's second one. Our own Vulkan draws too, but also computes."""
    draws = nvml.process_bytes(uuid, "Graphics").keys() - nvml.process_bytes(uuid, "Compute").keys()
    return bool(draws or nvml.drives_a_display(uuid))
