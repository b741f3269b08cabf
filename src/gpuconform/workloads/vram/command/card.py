"""How much memory a card has, and how much of it is free."""

import re
from dataclasses import dataclass
from pathlib import Path

from gpuconform.core.outcomes import FatalError, escaped
from gpuconform.device import nvml
from gpuconform.device.discovery import Device

MIB, GIB = 2**20, 2**30
MAX_CARD_BYTES = 1024 * GIB


@dataclass(frozen=True)
class Card:
    name: str
    total_bytes: int


H100_CARD = Card("an H100 80GB", 85_017_493_504)
"""This is the capacity that CUDA reports on the H100 80GB HBM3. The driver keeps the rest."""


def card_of(size: str) -> Card:
    """Parses the value of `--card`. A GB is a GiB, as on a card's label."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?([GM])i?B?", size.strip(), re.IGNORECASE | re.ASCII)
    total = int(float(found[1]) * (GIB if found[2] in "Gg" else MIB)) if found else 0
    if not MIB <= total <= MAX_CARD_BYTES:
        limit = f"{MAX_CARD_BYTES // GIB} GiB"
        raise FatalError(f"--card={escaped(size)}: expected a size of up to {limit}, such as 24GiB, 80GB or 23034MiB")
    return Card("the card", total)


def card_in(device: Device) -> Card:
    import torch

    return Card(device.hardware.model, torch.cuda.get_device_properties(device.torch).total_memory)


def free_bytes(device: Device) -> int | None:
    """For the CPU, this is what Linux can give without swapping, within a container's limit."""
    if device.is_cuda:
        return nvml.free_bytes(device.uuid or "")
    available = re.findall(r"MemAvailable: +(\d+) kB", _text(Path("/proc/meminfo")))
    limit = re.findall(r"\d+", _text(Path("/sys/fs/cgroup/memory.max")))
    return min([*(1024 * int(size) for size in available), *map(int, limit)], default=None)


def _text(path: Path) -> str:
    return path.read_text() if path.exists() else ""
