"""What can be planted, and helpers that several workloads' faults are made with."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, TypeVar

import torch

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.device.precision import fp32_precision
from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.subjects import DEVICE_KINDS, Subject, only

Body = TypeVar("Body", bound=Callable[..., Any])

GRID_LIMIT = 65_535


class Kind(StrEnum):
    """The kinds of fault, and SOUND for a variant that must pass."""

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


EVERY_TEST = "not latency"
PROBES_OF = {
    Kind.GRID: "past_the_grid",
    Kind.TAIL: "tile_tails",
    Kind.STRIDES: "test_views",
    Kind.ALIGNMENT: "test_views",
    Kind.MEMORY: "own_memory",
    Kind.RACE: "equal_calls",
    Kind.STREAM: "callers_stream or replayed_graph",
    Kind.DEGENERATE: "degenerate_shapes",
    Kind.STATE: "no_state",
    Kind.OVERFLOW: "extreme_values",
    Kind.NAN: "nan_reaches or samples_do_not_touch",
}
"""A kind of fault that has probes of its own must be caught by those, and not by chance in another."""


@dataclass(frozen=True)
class Mutant:
    """`planted` puts it in place for one run of its workload's tests. `on` ties it to one kind of device.

    With `baseline`, the tests first record their figures without it. One that runs `alone` needs the whole GPU.
    Vulkan takes only the mutants that are tied to it. `files` names test files to run in place of the workload's own.
    `options` are added to their command line. `suits` is false of a GPU that cannot run what the mutant changes.
    """

    workload: str
    name: str
    kind: Kind
    planted: Callable[[Device], AbstractContextManager[object]]
    on: Literal["cpu", "cuda", "vulkan"] | None = None
    level: Level = Level.STANDARD
    keyword: str = EVERY_TEST
    baseline: bool = False
    alone: bool = False
    files: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    suits: Callable[[Device], bool] = lambda device: True

    @property
    def id(self) -> str:
        return f"{self.workload}/{self.name}"

    def is_tried_with(self, device: Device) -> bool:
        """A CUDA run also tries the CPU's, on the CPU."""
        if "vulkan" in (self.on, device.kind):
            return self.on == device.kind
        return self.suits(device) if device.is_cuda else self.on != "cuda"


class Garden:
    """Collects the mutants of one operator. Each is a subject, made by `adapt` from a short body."""

    def __init__(self, operator: str, dtype: torch.dtype, adapt: Callable[[Any], Callable[..., Any]]) -> None:
        self.mutants: list[Mutant] = []
        self._operator, self._dtype, self._adapt = operator, dtype, adapt

    def __call__(
        self,
        kind: Kind,
        dtype: torch.dtype | None = None,
        arithmetic: Arithmetic | None = None,
        on: Literal["cuda"] | None = None,
        **fields: Any,
    ) -> Callable[[Body], Body]:
        def mutant(body: Body) -> Body:
            name, declared = body.__name__.replace("_", "-"), arithmetic or Arithmetic()
            described = (self._adapt(body), dtype or self._dtype, DEVICE_KINDS, declared)
            subject = Subject(self._operator, name, *described, timed=False, **fields)
            planted, keyword = functools.partial(_alone, subject), PROBES_OF.get(kind, EVERY_TEST)
            self.mutants.append(Mutant(self._operator, name, kind, planted, on, keyword=keyword))
            return body

        return mutant


@contextmanager
def _alone(subject: Subject, device: Device) -> Iterator[None]:
    with only([subject]), fp32_precision("ieee"):
        yield


def as_if_dense(tensor: torch.Tensor) -> torch.Tensor:
    """What a kernel reads that takes only the address."""
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def from_aligned_address(tensor: torch.Tensor) -> torch.Tensor:
    """What vector loads read, which drop the low bits of the address."""
    return tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() // 4 * 4)


def truncated(tensor: torch.Tensor, bits: int) -> torch.Tensor:
    """In fp32, with only this many leading bits. NaN stays NaN."""
    return (tensor.float().contiguous().view(torch.int32) & -(1 << 24 - bits)).view(torch.float32)


def nudged(tensor: torch.Tensor) -> torch.Tensor:
    """With the last element one unit in the last place larger."""
    flat = tensor.contiguous().view(-1)
    flat[-1] = torch.nextafter(flat[-1], flat.new_tensor(torch.inf))
    return flat.view(tensor.shape)
