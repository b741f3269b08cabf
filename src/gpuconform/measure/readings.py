"""What the timer and the meters return. Apart from them, so that reading results needs no torch."""

import math
import statistics
from dataclasses import dataclass

TIMING_METHOD = 1
"""Part of every latency case's hash. Raise it with any change of the timer that moves the figures."""

ALLOCATOR = "allocator"
NVML = "nvml"

MemoryReading = dict[str, int]
"""Bytes by meter. A meter that could not be read is absent."""


@dataclass(frozen=True)
class Timing:
    """Times of one call, without the `dropped` ones that were taken while the GPU was throttled."""

    samples_us: tuple[float, ...]
    dropped: int = 0
    kernels: tuple[str, ...] = ()
    first_call_us: float | None = None

    @property
    def median_us(self) -> float:
        """NaN unless there are samples and each is a real time, since a median would hide a few that are not."""
        usable = self.samples_us and all(0 < sample < math.inf for sample in self.samples_us)
        return statistics.median(self.samples_us) if usable else math.nan
