"""What the probes need to know about an operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch

from gpuconform.numerics.draws import RandomSource
from gpuconform.numerics.reference import Reference
from gpuconform.operators.covering import CaseSpace
from gpuconform.operators.subjects import Subject

Case = TypeVar("Case")
Operands = dict[str, torch.Tensor]
Outputs = dict[str, Any]

OUTPUT = "output"
UPSTREAM = "upstream"
"""The operand that holds the gradient of the output. Where it is present, gradients are judged too."""

TILES = (8, 16, 32, 64, 128, 256)
TAIL_SIZES = tuple(sorted({1, 2, 3, 5, 513, *(size for t in TILES for size in (t // 2, t - 1, t, t + 1, 3 * t // 2))}))
PAST_THE_GRID = 65_537


@dataclass(frozen=True)
class Trial(Generic[Case]):
    """One call of a subject: a case, and its operands on the host.

    If `exact`, no step but the last may round. `equivalent` operands have the same answer and a sharper budget, so the
    reference is made from those.
    """

    case: Case
    operands: Operands
    exact: bool = False
    label: str = "random operands"
    equivalent: Operands | None = None

    def __str__(self) -> str:
        return f"{self.label}; {describe_case(self.case)}"

    def forward_only(self) -> "Trial[Case]":
        return replace(self, operands={name: tensor for name, tensor in self.operands.items() if name != UPSTREAM})


ValuePattern = Callable[[Trial[Any]], Trial[Any] | None]
"""Gives a trial of random operands unusual values, or returns None if it has no meaning for that case."""


@dataclass(frozen=True)
class LargeCase(Generic[Case]):
    """A case that can be made huge by growing one `field`, so that its operands and its output repeat.

    `axes` says along which axis each does. The first one named is made to pass a limit. A case in place of
    this one repeats only if `holds` says so.
    """

    case: Case
    field: str
    axes: Mapping[str, int]
    holds: Callable[[Case], bool] = lambda case: True


@dataclass(frozen=True)
class ProbeCases(Generic[Case]):
    """The shapes and parameters that each probe takes."""

    typical: Sequence[Case]
    """Small, ordinary cases with several samples."""
    several_tiles: Sequence[Case]
    tails: Sequence[Case]
    """Sizes just below, at and just above the usual tile sizes, on each axis in turn."""
    combinations: Sequence[Case]
    for_views: CaseSpace[Case]
    """The shapes and parameters by which kernels choose a code path, to be crossed with layouts."""
    for_values: CaseSpace[Case]
    """The same, to be crossed with extreme values."""
    degenerate: CaseSpace[Case]
    in_models: CaseSpace[Case]
    """Shapes that kernels are often written for alone. The search for a case that a subject accepts starts here."""
    past_the_grid: Sequence[Case]
    """Cases with one axis longer than CUDA's limit on a grid's y and z."""
    other_paths: Sequence[Mapping[str, Any]]
    """Changes of fields that take such a case down another code path."""
    short_sums: Sequence[Case]
    long_sums: Sequence[Case]
    many_rows: Sequence[Case]
    same_shapes: Sequence[Case]
    """Cases that differ only in their parameters, which a cache keyed by shape would confuse."""
    gpu_filling: Case
    large_cases: Sequence[LargeCase[Case]]
    long_strides: Sequence[Case]
    """Cases whose operands are spread out until their offsets pass 32 bits."""


class Operator(ABC, Generic[Case]):
    """An operator as the probes see it: its cases, its operands, its reference, and how to call a subject."""

    name: ClassVar[str]
    case_type: ClassVar[type]
    batched_input: ClassVar[str]
    """The operand that the output is linear in, sample by sample along the first axis."""
    nan_propagating: ClassVar[tuple[str, ...]]
    """The operands in which a value that is not finite must show in the output."""
    shared_operands: ClassVar[tuple[str, ...]]
    """The operands that many outputs read, such as weights, which models hold as views together."""
    packed: ClassVar[tuple[str, ...]] = ()
    """The operands that `prepare` reads. The function that it returns reads the others."""
    non_finite_values: ClassVar[tuple[float, ...]] = (torch.nan, torch.inf)
    cases: ProbeCases[Case]

    def for_subject(self, case: Case, subject: Subject) -> Case:
        """Return the case with the fields that the subject's registration fixes, such as its bits."""
        return case

    @abstractmethod
    def substitutes(self, case: Case) -> Mapping[str, Sequence[Any]]:
        """Return other values of each field, nearest first, for a subject that declines the case."""

    def is_valid(self, case: Case) -> bool:
        return True

    @abstractmethod
    def elements(self, case: Case) -> int:
        """The size of the largest tensor that the reference needs."""

    @abstractmethod
    def draw_case(self, integer: Callable[[int, int], int]) -> Case:
        """Make a valid case from `integer(low, high)`. Smaller integers give a simpler case."""

    @abstractmethod
    def random(self, case: Case, subject: Subject, draws: RandomSource) -> Operands: ...

    def integer_inputs(
        self, case: Case, subject: Subject, draws: RandomSource, wide: str | None = None
    ) -> Operands | None:
        """Return operands with an exact answer, if there are any. The operand named `wide` needs all its bits."""
        return None

    @abstractmethod
    def patterns(self, subject: Subject) -> Mapping[str, ValuePattern]:
        """Return, by label, patterns of extreme values that suit any shape and whose answers still fit the dtype."""

    def special_trials(
        self, subject: Subject, fit: Callable[[Case], Case | None], draws: RandomSource
    ) -> Iterator[Trial[Case]]:
        """Yield trials of extreme values that need a shape of their own."""
        return iter(())

    @abstractmethod
    def prepare(self, subject: Subject, case: Case, operands: Operands) -> Callable[[Case, Operands], Any]:
        """Pack what the subject packs, and return it as a function of a case and its operands."""

    @abstractmethod
    def references(self, case: Case, operands: Operands) -> dict[str, Reference]:
        """Return the reference of the OUTPUT and, given UPSTREAM, that of each operand's gradient under its name."""

    @abstractmethod
    def other_batches(self, trial: Trial[Case]) -> Iterator[Trial[Case]]:
        """Yield the trial with other numbers of the same samples, and the same packed operands."""

    def nan_reach(
        self, case: Case, subject: Subject, operand: str, index: tuple[int, ...], hit: torch.Tensor
    ) -> torch.Tensor:
        """Mark the outputs that a NaN at `index` may spoil, given those that it `hit` in the reference."""
        return hit


def describe_case(case: Any) -> str:
    """A case's fields that differ from their defaults, as `name=value`."""
    values = {f.name: getattr(case, f.name) for f in fields(case) if f.repr}
    shown = (f.name for f in fields(case) if f.repr and (f.default is MISSING or values[f.name] != f.default))
    return " ".join(f"{name}={values[name]}".replace(", ", "x").replace("(", "").replace(")", "") for name in shown)


def longest_axis(case: Any) -> int:
    values = (getattr(case, f.name) for f in fields(case))
    return max(max(value) if isinstance(value, tuple) else value for value in values if isinstance(value, int | tuple))
