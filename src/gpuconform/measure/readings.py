"""What the timer and the meters return. It is a module of its own, so that reading results needs no torch."""

import math
import statistics
from dataclasses import dataclass

TIMING_METHOD = 1
"""The version of the timer, which is part of every timed case's hash. Raise it if a change moves the figures."""

ALLOCATOR = "allocator"
NVML = "nvml"

MemoryReading = dict[str, int]
"""The bytes that each meter shows. A meter that could not be read is absent."""


@dataclass(frozen=True)
class Timing:
    """The sampled times of one call. `dropped` counts further samples that were taken while the GPU was throttled."""

    samples_us: tuple[float, ...]
    dropped: int = 0
    kernels: tuple[str, ...] = ()
    first_call_us: float | None = None

    @property
    def median_us(self) -> float:
        """The median, or NaN unless there are samples and each is a real time: a median would hide a few bad ones."""
        usable = self.samples_us and all(0 < sample < math.inf for sample in self.samples_us)
        return statistics.median(self.samples_us) if usable else math.nan
