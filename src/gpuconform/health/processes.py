"""Telling other people's processes from the suite's own."""

import os
from pathlib import Path

PROC = Path("/proc")
HOST_NAMESPACE = "pid:[4026531836]"
"""Linux gives its first PID namespace this fixed number."""

IN_CONTAINER = "InContainer"


def others_among(pids: list[int], at_the_start: bool) -> list[int] | str:
    """Return the PIDs that are not the suite's, or the reason that they cannot be told apart.

    In a container NVML may give the host's PIDs, or leave out other containers' processes.
    """
    if not _on_the_host():
        return IN_CONTAINER
    # Later on, a PID that names no process may be that of a worker which has just ended.
    if at_the_start and not all(map(_is_alive, pids)):
        return "NoSuchProcess"
    return [pid for pid in pids if _is_foreign(pid)]


def _on_the_host() -> bool:
    try:
        return str((PROC / "self/ns/pid").readlink()) == HOST_NAMESPACE
    except OSError:
        return False


def _is_foreign(pid: int) -> bool:
    """Whether neither a process nor any ancestor is in our process group, which a crashed worker's child keeps."""
    try:
        while pid > 1:
            if os.getpgid(pid) == os.getpgrp():
                return False
            pid = int((PROC / f"{pid}/stat").read_text().rpartition(")")[2].split()[1])
    except ProcessLookupError:
        # It has ended since, and may have been a worker.
        return False
    except OSError:
        # A /proc that hides other users' processes never hides ours.
        return _is_alive(pid)
    return True


def _is_alive(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
