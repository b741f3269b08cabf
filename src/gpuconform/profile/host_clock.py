"""Timing a call on the host's clock, for figures that are meant to include the cost of launching."""

import time
from collections.abc import Callable

import torch

from gpuconform.device.discovery import Device


def host_us(call: Callable[[], object], device: Device) -> float:
    def now() -> float:
        if device.is_cuda:
            torch.cuda.synchronize(device.torch)
        return time.perf_counter()

    start = now()
    call()
    return (now() - start) * 1e6
