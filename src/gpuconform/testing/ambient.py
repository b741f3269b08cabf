"""Keeping the settings of torch that an author's test has made away from the judge."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gpuconform.device import torch_state

NEUTRAL: torch_state.Changes = {
    "default dtype": torch.float32,
    "default device": torch.device("cpu"),
    "autocast on cpu": False,
    "autocast on cuda": False,
    "flushing of subnormals": False,
    "anomaly detection": False,
    "deterministic algorithms": 0,
    "backends.mkldnn.matmul.fp32_precision": "ieee",
    "backends.mkldnn.conv.fp32_precision": "ieee",
}


@contextmanager
def neutral_torch() -> Iterator[torch_state.Changes]:
    """Run a block with gradients and with neutral settings. Yield the settings that those have replaced."""
    ambient = {name: torch_state.SETTINGS[name].read() for name in NEUTRAL}
    with torch_state.applied(NEUTRAL | {"grad mode": True, torch_state.INFERENCE_MODE: False}):
        yield {name: value for name, value in ambient.items() if value != NEUTRAL[name]}
