"""What the probes need to know about an operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch

from gpuconform.numerics.draws import Draws
from gpuconform.numerics.reference import Reference
from gpuconform.operators.covering import Space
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
    """Operands on the host. If `exact`, no step but the last may round.

    `equivalent` operands have the same answer and a sharper budget, so the reference is made from those.
    """

    case: Case
    operands: Operands
    exact: bool = False
    label: str = "random operands"
    equivalent: Operands | None = None

    def __str__(self) -> str:
        return f"{self.label}; {spell(self.case)}"

    def forward_only(self) -> "Trial[Case]":
        return replace(self, operands={name: tensor for name, tensor in self.operands.items() if name != UPSTREAM})


Pattern = Callable[[Trial[Any]], Trial[Any] | None]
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
class Cases(Generic[Case]):
    """The shapes of each probe. `typical` ones have several samples; `siblings` differ only in their parameters.

    The spaces `for_views` and `for_values` hold the shapes and parameters by which kernels choose their code path.
    `in_models` holds those that kernels are often written for alone, where the search for an accepted case starts.
    `other_paths` are changes that take a case past the grid limit down another path.
    """

    typical: Sequence[Case]
    several_tiles: Sequence[Case]
    tails: Sequence[Case]
    combinations: Sequence[Case]
    for_views: Space[Case]
    for_values: Space[Case]
    degenerate: Space[Case]
    in_models: Space[Case]
    past_the_grid: Sequence[Case]
    other_paths: Sequence[Mapping[str, Any]]
    short_sums: Sequence[Case]
    long_sums: Sequence[Case]
    many_rows: Sequence[Case]
    siblings: Sequence[Case]
    filling_a_gpu: Case
    stretches: Sequence[LargeCase[Case]]
    spread_out: Sequence[Case]


class Operator(ABC, Generic[Case]):
    """`carrier` is the operand that the output is linear in, sample by sample along the first axis.

    `prepare` reads the `packed` operands, and the function that it returns reads the others. A value that is not
    finite in one of the `contagious` operands must show in the output. Many outputs read the `shared` operands,
    which models therefore hold as views together.
    """

    name: ClassVar[str]
    case_type: ClassVar[type]
    carrier: ClassVar[str]
    contagious: ClassVar[tuple[str, ...]]
    shared: ClassVar[tuple[str, ...]]
    packed: ClassVar[tuple[str, ...]] = ()
    poisons: ClassVar[tuple[float, ...]] = (torch.nan, torch.inf)
    cases: Cases[Case]

    def for_subject(self, case: Case, subject: Subject) -> Case:
        """The case with whatever the subject's registration fixes."""
        return case

    @abstractmethod
    def substitutes(self, case: Case) -> Mapping[str, Sequence[Any]]:
        """Other values of each field, nearest first, for a subject that declines the case."""

    def is_valid(self, case: Case) -> bool:
        return True

    @abstractmethod
    def elements(self, case: Case) -> int:
        """The size of the largest tensor that the reference needs."""

    @abstractmethod
    def draw_case(self, integer: Callable[[int, int], int]) -> Case:
        """Any valid case, from integers in the ranges asked for. Smaller integers give a simpler case."""

    @abstractmethod
    def random(self, case: Case, subject: Subject, draws: Draws) -> Operands: ...

    def whole(self, case: Case, subject: Subject, draws: Draws, wide: str | None = None) -> Operands | None:
        """Operands with an exact answer, if there are any. A `wide` one needs all its bits."""
        return None

    @abstractmethod
    def patterns(self, subject: Subject) -> Mapping[str, Pattern]:
        """Values far from the usual whose answer still fits the dtype, by their labels. They suit any shape."""

    def extremes(self, subject: Subject, fit: Callable[[Case], Case | None], draws: Draws) -> Iterator[Trial[Case]]:
        """Such values that need a shape of their own."""
        return iter(())

    @abstractmethod
    def prepare(self, subject: Subject, case: Case, operands: Operands) -> Callable[[Case, Operands], Any]:
        """The subject as a function of case and operands."""

    @abstractmethod
    def references(self, case: Case, operands: Operands) -> dict[str, Reference]:
        """Of the OUTPUT and, given UPSTREAM, of the gradient of each operand that has one, under its name."""

    @abstractmethod
    def parts(self, trial: Trial[Case]) -> Iterator[Trial[Case]]:
        """Trials with other numbers of the same samples, and the same packed operands."""

    def reach(
        self, case: Case, subject: Subject, operand: str, index: tuple[int, ...], hit: torch.Tensor
    ) -> torch.Tensor:
        """The outputs that a NaN at `index` may spoil, given those that it `hit` in the reference."""
        return hit


def spell(case: Any) -> str:
    """A case's fields that differ from their defaults, as `name=value`."""
    values = {f.name: getattr(case, f.name) for f in fields(case) if f.repr}
    shown = (f.name for f in fields(case) if f.repr and (f.default is MISSING or values[f.name] != f.default))
    return " ".join(f"{name}={values[name]}".replace(", ", "x").replace("(", "").replace(")", "") for name in shown)


def longest_axis(case: Any) -> int:
    values = (getattr(case, f.name) for f in fields(case))
    return max(max(value) if isinstance(value, tuple) else value for value in values if isinstance(value, int | tuple))
