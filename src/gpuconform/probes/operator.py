"""What the probes need to know about an operator."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, Generic, TypeVar

import torch

from gpuconform.numerics.draws import Draws
from gpuconform.numerics.reference import Reference
from gpuconform.subjects import Subject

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
    """Operands on the host. If `exact`, no step but the last may round."""

    case: Case
    operands: Operands
    exact: bool = False
    label: str = "random operands"

    def __str__(self) -> str:
        return f"{self.label}; {spell(self.case)}"


@dataclass(frozen=True)
class Stretch(Generic[Case]):
    """A case that can be made huge by growing one `field`: the first axis of `operands`, and one of the output."""

    case: Case
    field: str
    operands: tuple[str, ...]
    output_axis: int


@dataclass(frozen=True)
class Cases(Generic[Case]):
    """The shapes of each probe. `typical` ones have several samples; `siblings` differ only in their parameters."""

    typical: Sequence[Case]
    several_tiles: Sequence[Case]
    tails: Sequence[Case]
    combinations: Sequence[Case]
    past_the_grid: Sequence[Case]
    short_sums: Sequence[Case]
    long_sums: Sequence[Case]
    many_rows: Sequence[Case]
    siblings: Sequence[Case]
    filling_a_gpu: Case
    stretches: Sequence[Stretch[Case]]


class Operator(ABC, Generic[Case]):
    """`carrier` is the operand that the output is linear in, sample by sample along the first axis.

    `prepare` reads the `packed` operands, and the function that it returns reads the others. A value that is not
    finite in one of the `contagious` operands must show in the output.
    """

    name: ClassVar[str]
    case_type: ClassVar[type]
    carrier: ClassVar[str]
    contagious: ClassVar[tuple[str, ...]]
    packed: ClassVar[tuple[str, ...]] = ()
    poisons: ClassVar[tuple[float, ...]] = (torch.nan, torch.inf)
    cases: Cases[Case]

    @abstractmethod
    def nearby(self, case: Case, subject: Subject) -> Iterator[Case]:
        """The case as this subject would meet it, then ever plainer ones, for a subject that declines it."""

    @abstractmethod
    def draw_case(self, integer: Callable[[int, int], int]) -> Case:
        """Any valid case, from integers in the ranges asked for. Smaller integers give a simpler case."""

    @abstractmethod
    def random(self, case: Case, subject: Subject, draws: Draws) -> Operands: ...

    def whole(self, case: Case, subject: Subject, draws: Draws, wide: str | None = None) -> Operands | None:
        """Operands with an exact answer, if there are any. A `wide` one needs all its bits."""
        return None

    @abstractmethod
    def extremes(self, subject: Subject, fit: Callable[[Case], Case | None], draws: Draws) -> Iterator[Trial[Case]]:
        """Operands far from the usual, whose answer still fits the dtype."""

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


def pairwise(factors: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Few settings in which every value of each factor meets every value of each other one."""

    def pairs_of(setting: Mapping[str, Any]) -> set[tuple[tuple[str, Any], tuple[str, Any]]]:
        return set(itertools.combinations(setting.items(), 2))

    uncovered = {
        ((a, x), (b, y)) for a, b in itertools.combinations(factors, 2) for x in factors[a] for y in factors[b]
    }
    settings: list[dict[str, Any]] = []
    while uncovered:
        chosen = dict(min(uncovered, key=repr))
        for name in (name for name in factors if name not in chosen):
            trials = [{n: (chosen | {name: v})[n] for n in factors if n in chosen or n == name} for v in factors[name]]
            # Ties go round, so that factors with nothing left to cover do not all rest on their first value.
            turn = len(settings) % len(trials)
            chosen = max(trials[turn:] + trials[:turn], key=lambda trial: len(pairs_of(trial) & uncovered))
        settings.append(chosen)
        uncovered -= pairs_of(chosen)
    return settings


def scaled(operands: Operands, **exponents: int) -> Operands:
    """Some operands times powers of two, and no UPSTREAM: the gradients might not fit the dtype."""
    forward = {name: tensor for name, tensor in operands.items() if name != UPSTREAM}
    return forward | {name: forward[name] * 2.0**power for name, power in exponents.items() if name in forward}


def far_exponents(dtype: torch.dtype) -> tuple[tuple[int, int], ...]:
    """Powers of two for both factors of a product that reach the ends of the dtype's range, subnormal fp16 included."""
    if dtype == torch.float16:
        return (-14, 10), (10, -10), (-8, -6), (5, 5)
    return (-60, 60), (60, -60), (-40, -40), (40, 40)
