"""A traced formula: a list of ATen steps, each with the dtype that the formula declares for it."""

import functools
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch

BRANCHES = (list, tuple, dict)


class FormulaError(ValueError):
    """A formula cannot be given a reference and a budget. The message names the cause."""


class Kind(Enum):
    """How a step treats the values that it is given."""

    EXACT = auto()
    """It moves, selects or compares values, or works on integers."""
    ROUND = auto()
    """It rounds to a narrower floating-point dtype."""
    QUANTIZE = auto()
    """It rounds to an 8-bit float. The reference does so too, since the steps are too coarse to count as error."""
    POINTWISE = auto()
    SUM = auto()
    PRODUCT = auto()
    """It sums products of two operands, as a matrix product or a convolution does."""


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    """Stands for a tensor of the formula. Views of one tensor have its `base`.

    `source_dtype` is the dtype that the values last had before any widening, which decides whether tensor cores
    can multiply them.
    """

    index: int
    base: int
    dtype: torch.dtype
    source_dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Step:
    """One call of `op`, with a Slot in place of each tensor. It may also round to a `coarse` dtype on its way."""

    op: Callable[..., Any]
    name: str
    kind: Kind
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[Slot, ...]
    results: tuple[Slot | None, ...]
    coarse: torch.dtype | None = None

    @functools.cached_property
    def result(self) -> Slot:
        return next(filter(None, self.results))

    @functools.cached_property
    def is_flat(self) -> bool:
        """Whether every tensor is a positional argument, and none lies in a list."""
        return sum(type(argument) is Slot for argument in self.args) == len(self.inputs)

    @property
    def rounds(self) -> bool:
        return self.kind not in (Kind.EXACT, Kind.QUANTIZE)


@dataclass
class Program:
    """`operands` and `constants` hold the tensors that no step makes, as they were before the formula ran.

    `forward` names the outputs that are no gradients, and `differentiable` those of them that have one.
    `mutated` holds the bases that some step writes in place, and `inexact` those that a rounding error can reach.
    `has_ties` says that a correct kernel may choose either of two equal values, and `has_jumps` that a rounding error
    can tip a comparison or a quantization. It `read_values` if the operands' values chose its steps or shapes,
    and `cast_values` if they decided that a cast is exact. Otherwise it holds for any operands of the same shapes.
    """

    operands: dict[Slot, torch.Tensor] = field(default_factory=dict)
    constants: dict[Slot, torch.Tensor] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: dict[str, Slot] = field(default_factory=dict)
    forward: list[str] = field(default_factory=list)
    differentiable: list[str] = field(default_factory=list)
    mutated: set[int] = field(default_factory=set)
    inexact: set[int] = field(default_factory=set)
    has_ties: bool = False
    has_jumps: bool = False
    read_values: bool = False
    cast_values: bool = False

    def on(self, operands: Iterable[torch.Tensor]) -> "Program":
        return replace(self, operands=dict(zip(self.operands, operands, strict=True)))

    def steps_for(self, wanted: Iterable[Slot]) -> list[Step]:
        """Return the steps that these tensors depend on, in order."""
        needed, steps = {slot.base for slot in wanted}, []
        for step in reversed(self.steps):
            if any(slot and slot.base in needed for slot in step.results):
                needed.update(slot.base for slot in step.inputs)
                steps.append(step)
        return steps[::-1]

    def reached_by(self, steps: Container[Step]) -> set[int]:
        """Return the bases of the tensors that the errors of these steps reach."""
        reached: set[int] = set()
        for step in self.steps:
            if step in steps or any(slot.base in reached for slot in step.inputs):
                reached.update(slot.base for slot in step.results if slot)
        return reached

    def producer(self, slot: Slot) -> Step | None:
        """Return the step that makes a tensor, unless it is an operand or is written in place."""
        if slot.base in self.mutated:
            return None
        return next((step for step in reversed(self.steps) if slot in step.results), None)


def leaves(tree: Any) -> Iterator[Any]:
    """Yield what nested lists, tuples and dictionaries hold."""
    if isinstance(tree, BRANCHES):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def replaced(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Copy nested lists, tuples and dictionaries, with each leaf of one type changed."""
    if isinstance(tree, kind):
        return change(tree)
    if not isinstance(tree, BRANCHES) or not tree or type(tree) is torch.Size:
        return tree
    if isinstance(tree, dict):
        return {name: replaced(branch, kind, change) for name, branch in tree.items()}
    return getattr(tree, "_make", type(tree))([replaced(branch, kind, change) for branch in tree])
