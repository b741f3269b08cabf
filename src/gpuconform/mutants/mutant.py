"""A mutant: a fault that the suite must catch, or a sound variant that it must pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device

EVERY_TEST = "not latency"


class Kind(StrEnum):
    """The kind of fault that a mutant has, or SOUND for a variant that must pass."""

    SOUND = "sound"
    OFFSET = "32-bit offset"
    GRID = "grid limit"
    TAIL = "tile tail"
    STRIDES = "strides ignored"
    ALIGNMENT = "alignment"
    LAYOUT = "layouts differ"
    COMBINATION = "parameters"
    MEMORY = "foreign memory"
    RACE = "race"
    STREAM = "stream, graph"
    DEGENERATE = "degenerate shape"
    STATE = "state across calls"
    PRECISION = "precision drop"
    ROUNDING = "accumulator, rounding"
    OVERFLOW = "overflow"
    NAN = "NaN, crosstalk"
    SCALES = "scale group"
    ZEROS = "zero point"
    ORDER = "order"
    GRADIENT = "gradient"
    GROWTH = "memory grows"
    LEAK = "leak"
    HIDDEN = "hidden memory"
    SLOW = "slow"
    CORRUPTION = "corruption"
    DEATH = "process dies"
    HANG = "hang"


@dataclass(frozen=True)
class Mutant:
    """One fault or variant, and the tests that it meets."""

    workload: str
    name: str
    kind: Kind
    applied: Callable[[Device], AbstractContextManager[object]]
    """The context that keeps it in place for one run of the tests."""

    backend: Literal["cpu", "cuda", "vulkan"] | None = None
    """The one backend that it needs. With None it runs on the CPU or on CUDA."""

    level: Level = Level.STANDARD
    keyword: str = EVERY_TEST
    """The `-k` expression that selects its tests."""

    cpu_sample: str | None = None
    """On the CPU, its tests must match this `-k` expression too."""

    needs_baseline: bool = False
    """Whether the tests first record their figures without it."""

    alone: bool = False
    """Whether it needs the whole GPU."""

    test_files: tuple[str, ...] = ()
    """The files to run in place of the workload's own, without their `test_` and `.py`."""

    options: tuple[str, ...] = ()
    """More options for the tests' command line."""

    supports: Callable[[Device], bool] = lambda device: True
    """Whether a GPU can run the code that it changes."""

    @property
    def id(self) -> str:
        return f"{self.workload}/{self.name}"

    def is_run_with(self, device: Device) -> bool:
        """A selftest of a CUDA device also runs the CPU's mutants, on the CPU. One of Vulkan runs only Vulkan's."""
        if "vulkan" in (self.backend, device.kind):
            return self.backend == device.kind
        return self.supports(device) if device.is_cuda else self.backend != "cuda"


def name_of(function: Callable[..., Any]) -> str:
    """Names a mutant after the function that defines it."""
    return function.__name__.replace("_", "-")
