"""A pytest plugin that makes a large GPU stand in for an 8 GB card in the VRAM tests.

See docs/reference/workloads/vram.md.
"""

from dataclasses import replace

import pytest

from gpuconform.device import discovery
from gpuconform.workloads.vram.free_memory import GIB, OTHER_PROCESSES_BYTES

CARD_BYTES = int(7.6 * GIB)
"""The driver keeps the rest of the 8."""

_cuda_device = discovery._cuda_device
discovery._cuda_device = lambda index: replace(_cuda_device(index), memory_bytes=CARD_BYTES)

_ballast: list[object] = []


@pytest.fixture(autouse=True)
def filled(device: discovery.Device, current_device: None) -> None:
    """Leaves as much free as such a card has beside a desktop, so that a job which is too large really fails."""
    import torch

    if device.is_cuda and not _ballast:
        spare_bytes = torch.cuda.mem_get_info()[0] - (CARD_BYTES - OTHER_PROCESSES_BYTES)
        _ballast.append(torch.empty(spare_bytes, dtype=torch.uint8, device=device.torch))
