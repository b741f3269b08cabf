"""The cores and the memory of the host that this process may use."""

import os
import re
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def free_bytes() -> int | None:
    """Return what Linux can give without swapping, within the limits of a container or of a Slurm job."""
    available = re.findall(r"MemAvailable: +(\d+) kB", _text(Path("/proc/meminfo")))
    limits = []
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)$", _text(Path("/proc/self/cgroup")), re.M):
        # The first version of cgroups has a tree for each controller, and the second has one for all.
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            limits += re.findall(r"\d+", _text(CGROUPS / controller / folder / name))
    return min([*(1024 * int(size) for size in available), *map(int, limits)], default=None)


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
