"""What the probes need to know about an operator."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any, Generic, TypeVar

import pydantic
import torch

from gpuconform.numerics.draws import RandomSource
from gpuconform.numerics.formula.program import leaves
from gpuconform.numerics.formula.references import references_of
from gpuconform.numerics.formula.tracing import trace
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
MAX_OWN_ELEMENTS = 2**30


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
        return replace(self, operands={name: tensor for name, tensor in self.operands.items() if not is_upstream(name)})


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
class SampleAxis:
    """An axis along which samples do not touch. It says where that axis lies in some operands and some outputs."""

    label: str
    operands: Mapping[str, int]
    outputs: Mapping[str, int]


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
    large_cases: Callable[[], Iterable[LargeCase[Case]]]
    long_strides: Sequence[Case]
    """Cases whose operands are spread out until their offsets pass 32 bits."""


class Operator(ABC, Generic[Case]):
    """An operator as the probes see it: its cases, its operands, its reference, and how to call a subject."""

    name: str
    case_type: type
    differentiated: tuple[str, ...]
    """The operands whose gradients are judged."""
    nan_propagating: tuple[str, ...]
    """The operands in which a value that is not finite must show in the output."""
    shared_operands: tuple[str, ...]
    """The operands that many outputs read, such as weights, which models hold as views together."""
    packed: tuple[str, ...] = ()
    """The operands that `prepare` reads. The function that it returns reads the others."""
    non_finite_values: tuple[float, ...] = (torch.nan, torch.inf)
    cases: ProbeCases[Case]

    def specialized(self, subject: Subject) -> "Operator[Case]":
        """Return the operator whose formula is the one that this subject has declared."""
        return self

    def looser(self, subject: Subject) -> Iterator[tuple[str, Subject]]:
        """Yield common declarations that a failing subject may have left out, each with the subject that makes it."""
        return looser_precisions(subject)

    def for_subject(self, case: Case, subject: Subject) -> Case:
        """Return the case with the fields that the subject's registration fixes, such as its bits."""
        return case

    @abstractmethod
    def substitutes(self, case: Case) -> Mapping[str, Sequence[Any]]:
        """Return other values of each field, nearest first, for a subject that declines the case."""

    def is_valid(self, case: Case) -> bool:
        return True

    def why_undefined(self, case: Case) -> str | None:
        """Say why the formula has no answer for a valid case, if it has none."""
        return None

    def fields_of(self, case: Case) -> dict[str, Any]:
        """Return a case in a form that JSON can hold."""
        return {name: value for name, value in asdict(case).items() if name != "name"}  # type: ignore[call-overload]

    def cases_from(self, given: Mapping[str, Any]) -> list[Case]:
        """Return the cases that have these fields, or raise ValueError with what is wrong with them."""
        known = {field.name: field.type for field in fields(self.case_type)}
        if unknown := given.keys() - known.keys():
            raise ValueError(f"{min(unknown)!r} is none of {', '.join(known)}")
        pairs = {
            name: (one, one) for name, one in given.items() if isinstance(one, int) and known[name] == tuple[int, int]
        }
        try:
            case: Case = pydantic.TypeAdapter(self.case_type).validate_python({**given, **pairs})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{' > '.join(map(str, first['loc']))}: {first['msg']}") from None
        if not self.is_valid(case):
            raise ValueError(f"{describe_case(case)} is no valid {self.name}")
        return [case]

    def own_cases(self, given: Mapping[str, Any], subject: Subject) -> list[Case]:
        """Return the cases that a subject's author has asked for, or raise ValueError if one cannot be judged."""
        cases = [self.for_subject(case, subject) for case in self.cases_from(given)]
        for case in cases:
            if (count := self.elements(case)) > MAX_OWN_ELEMENTS:
                raise ValueError(f"its largest tensor has {count:,} elements, and the limit is {MAX_OWN_ELEMENTS:,}")
        return cases

    def may_expand(self, operand: str) -> bool:
        """Return whether an operand is still a valid one when it repeats along an axis."""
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

    def timed_call(self, subject: Subject, case: Case, operands: Operands) -> Callable[[], object]:
        """Return a call of the subject that does no other work."""
        return functools.partial(self.prepare(subject, case, operands), case, operands)

    def outputs_of(self, result: Any) -> Outputs:
        """Name what the function from `prepare` has returned."""
        return {OUTPUT: result}

    def upstream_of(self, case: Case) -> dict[str, str]:
        """Map each output that has a gradient to the operand that holds it."""
        return {OUTPUT: UPSTREAM}

    @abstractmethod
    def sample_axes(self, case: Case) -> Iterator[SampleAxis]: ...

    @abstractmethod
    def references(self, case: Case, operands: Operands) -> dict[str, Reference]:
        """Return the reference of each output and, given UPSTREAM, of each gradient: that of x is named dx."""

    @abstractmethod
    def other_batches(self, trial: Trial[Case]) -> Iterator[Trial[Case]]:
        """Yield the trial with other numbers of the same samples, and the same packed operands."""

    def nan_reach(
        self, case: Case, subject: Subject, operand: str, index: tuple[int, ...], hit: torch.Tensor
    ) -> torch.Tensor:
        """Mark the outputs that a NaN at `index` may spoil, given those that it `hit` in the reference."""
        return hit


def is_upstream(operand: str) -> bool:
    """Return whether an operand holds the gradient of an output. Those of several outputs are numbered."""
    return operand.partition(" ")[0] == UPSTREAM


def is_gradient(output: str) -> bool:
    return output.startswith("d")


def formula_references(
    formula: Callable[[Operands], torch.Tensor], operands: Operands, differentiated: Sequence[str]
) -> dict[str, Reference]:
    """Return the references of a formula that has one output."""
    given = {name: tensor for name, tensor in operands.items() if name != UPSTREAM}
    upstream = {OUTPUT: operands[UPSTREAM]} if UPSTREAM in operands else {}
    variables = [name for name in differentiated if name in given and upstream]
    return references_of(trace(lambda named: {OUTPUT: formula(named)}, given, upstream, variables))


def looser_precisions(subject: Subject) -> Iterator[tuple[str, Subject]]:
    if subject.dtype == torch.float32:
        yield from with_arithmetic(subject, operands="3xtf32")
        yield from with_arithmetic(subject, operands="tf32")
    else:
        yield from with_arithmetic(subject, operands="exact")
        yield from with_arithmetic(subject, sums="16-bit")


def with_arithmetic(subject: Subject, **changes: Any) -> Iterator[tuple[str, Subject]]:
    """Yield the subject with one more declaration and the words for it, unless it makes that declaration already."""
    if (arithmetic := replace(subject.arithmetic, **changes)) != subject.arithmetic:
        words = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in changes.items())
        words = re.sub(r"\b[A-Z]\w+\(", r"gpuconform.\g<0>", words)
        yield f"arithmetic=gpuconform.Arithmetic({words})", replace(subject, arithmetic=arithmetic)


def describe_case(case: Any) -> str:
    """A case's fields that differ from their defaults, as `name=value`."""
    values = {f.name: getattr(case, f.name) for f in fields(case) if f.repr}
    shown = (f.name for f in fields(case) if f.repr and (f.default is MISSING or values[f.name] != f.default))
    return " ".join(f"{name}={values[name]}".replace(", ", "x").replace("(", "").replace(")", "") for name in shown)


def longest_axis(case: Any) -> int:
    return max(value for value in leaves([getattr(case, f.name) for f in fields(case)]) if isinstance(value, int))
