"""What the timer and the meters return. Apart from them, so that reading results needs no torch."""

import statistics
from dataclasses import dataclass

TIMING_METHOD = 1
"""Part of every latency case's hash. Raise it with any change of the timer that moves the figures."""

ALLOCATOR = "allocator"
NVML = "nvml"

Reading = dict[str, int]
"""Bytes by meter. A meter that could not be read is absent."""


@dataclass(frozen=True)
class Timing:
    """Times of one call. `slowdown` names what held the GPU's clocks down meanwhile, if anything did."""

    samples_us: tuple[float, ...]
    slowdown: str | None = None

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)
