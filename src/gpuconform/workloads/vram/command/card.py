"""How much memory a card has, and how much of it is free."""

import re
from dataclasses import dataclass

from gpuconform.core.outcomes import FatalError, escaped
from gpuconform.device import host, nvml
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
    return nvml.free_bytes(device.uuid or "") if device.is_cuda else host.free_bytes()
