"""Times work under a steady load, while the GPU's clock and link are read.

The graph timer rests between short bursts. NVML renews its readings only about ten times a second, so they say
nothing of the clock in such a burst.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpuconform.device import attributes
from gpuconform.device.attributes import ClockState
from gpuconform.device.discovery import Device

LOAD_US = 300_000
"""The load lasts this long for the clock and its reading to settle, and as long again while it is timed."""

MAX_CALLS = 500
"""Each half of the load has at most this many calls, so that the driver can queue all before the timed half starts."""

READ_EVERY_S = 0.01


@dataclass(frozen=True)
class SustainedTiming:
    """The mean time of a call, and the readings that were taken while the timed calls ran."""

    call_us: float
    readings: tuple[ClockState, ...]


def steady_load(call: Callable[[], object], device: Device) -> SustainedTiming:
    """`call` must be warm, and must only queue its work."""
    with torch.cuda.device(device.torch):
        start, end = _queued(call, 1)
        end.synchronize()
        count = min(MAX_CALLS, math.ceil(LOAD_US / max(1.0, start.elapsed_time(end) * 1e3)))
        _queued(call, count)
        start, end = _queued(call, count)
        start.synchronize()
        readings: list[ClockState] = []
        while True:
            reading = attributes.clock_state_of(device)
            # A reading that ends after the work may be that of an idle GPU.
            if end.query():
                return SustainedTiming(start.elapsed_time(end) * 1e3 / count, tuple(readings))
            readings.append(reading)
            time.sleep(READ_EVERY_S)


def _queued(call: Callable[[], object], count: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(count):
        call()
    end.record()
    return start, end
