"""What `gpuconform.operator` can be told about operands and axes. Importing this needs no torch."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

NAME_OR_NUMBER = r"(?:[^\W\d]\w*(?:\.\w+)?|[1-9]\d*)"
PRODUCT = rf"{NAME_OR_NUMBER}(?:\*{NAME_OR_NUMBER})*"
SIZE = re.compile(rf"(ceil\()?({PRODUCT})(?:/({NAME_OR_NUMBER}))?(?(1)\))(?:\+(\d+))?")


@dataclass(frozen=True)
class Size:
    """The length of an operand along one axis, such as `width`, `2*half`, `k/128`, `ceil(k/128)` or `batch+1`.

    A name may be that of a parameter, or of its attribute as in `ceil(k/scaling.depth)`.
    """

    text: str
    factors: tuple[str, ...]
    divisor: str
    rounds_up: bool
    extra: int

    @property
    def names(self) -> list[str]:
        return [name.partition(".")[0] for name in (*self.factors, self.divisor) if not name.isdecimal()]

    def of(self, fields: Mapping[str, Any]) -> int:
        divisor, *factors = (value_of(name, fields) for name in (self.divisor, *self.factors))
        return -(-math.prod(factors) // divisor) + self.extra


def value_of(name_or_number: str, fields: Mapping[str, Any]) -> int:
    name, _, attribute = name_or_number.partition(".")
    return int(name if name.isdecimal() else getattr(fields[name], attribute) if attribute else fields[name])


@functools.cache
def sizes_in(axes: str) -> tuple[Size, ...]:
    sizes = []
    for text in re.sub(r"\s*([*/+])\s*", r"\1", axes).replace(",", " ").split():
        if not (found := SIZE.fullmatch(text)):
            raise ValueError(f"{text!r} is no axis; write a name, a number, a*b, a/b, ceil(a/b) or a+1")
        sizes.append(Size(text, tuple(found[2].split("*")), found[3] or "1", bool(found[1]), int(found[4] or 0)))
    return tuple(sizes)


@dataclass(frozen=True)
class Axis:
    """Restricts the lengths of the axis that it is declared for. It is not passed to the formula.

    Axes that are declared so count as the last ones, which get the longest lengths.
    """

    _: KW_ONLY
    multiple_of: int = 1
    at_least: int = 1
    at_most: int | None = None
    sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        numbers = (self.multiple_of, self.at_least, self.at_most or 1, *(self.sizes or ()))
        if not all(isinstance(number, int) and number > 0 for number in numbers) or self.sizes in ([], ()):
            raise ValueError(f"{self}: lengths must be positive integers")
        if self.at_most is not None and self.at_most // self.multiple_of * self.multiple_of < self.at_least:
            raise ValueError(f"{self} allows no length")


@dataclass(frozen=True)
class Declared:
    """What all kinds of operand have: the names of their axes, and whether the formula also takes None for them."""

    axes: str
    _: KW_ONLY
    optional: bool = False

    @property
    def sizes(self) -> tuple[Size, ...]:
        return sizes_in(self.axes)

    @property
    def named_sizes(self) -> tuple[Size, ...]:
        """Every size that the declaration mentions."""
        return self.sizes


@dataclass(frozen=True)
class Operand(Declared):
    """A tensor operand. With the defaults, it is what a plain string of axes declares.

    dtype: its dtype, if that is not the subject's. It may be an 8-bit float, an integer type or `torch.bool`.
    low, high: its smallest and largest values, both included.
    restrict: maps any values to ones that the operator takes, such as `lambda x: x.softmax(-1)`.
    in_place: the subject may write to it. If the formula does too, what it writes is judged as an output.
    differentiable: whether its gradient is judged, for a subject that has gradients.
    masked: it may hold minus infinity, as the input of a softmax does.
    unused: marks the elements that may hold anything, NaN included. Its parameters name the operands that it reads.
    """

    _: KW_ONLY
    dtype: torch.dtype | None = None
    low: float | None = None
    high: float | None = None
    restrict: Callable[[torch.Tensor], torch.Tensor] | None = None
    in_place: bool = False
    differentiable: bool = True
    masked: bool = False
    unused: Callable[..., torch.Tensor] | None = None

    def __post_init__(self) -> None:
        if self.low is not None and self.high is not None and not self.low <= self.high:
            raise ValueError(f"Operand({self.axes!r}): low={self.low} is above high={self.high}")

    @property
    def is_floating(self) -> bool:
        return self.dtype is None or self.dtype.is_floating_point


@dataclass(frozen=True)
class Index(Declared):
    """Integers that index the axis `into`. They are int64 unless `dtype` says otherwise.

    unique: True if no value occurs twice, or "last axis" if none does within a row.
    ignore: a value, such as −100, that some of them take in place of an index.
    """

    into: str
    _: KW_ONLY
    unique: bool | str = False
    ignore: int | None = None
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if self.unique not in (False, True, "last axis"):
            raise ValueError(f"Index({self.axes!r}, unique={self.unique!r}): choose from False, True and 'last axis'")

    @property
    def named_sizes(self) -> tuple[Size, ...]:
        return self.sizes + sizes_in(self.into)


@dataclass(frozen=True)
class Lengths(Declared):
    """Ragged lengths, each from `at_least` to the length of the axis `up_to`."""

    up_to: str
    _: KW_ONLY
    at_least: int = 1
    dtype: torch.dtype | None = None

    @property
    def named_sizes(self) -> tuple[Size, ...]:
        return self.sizes + sizes_in(self.up_to)


@dataclass(frozen=True)
class Offsets(Declared):
    """Where each ragged part of the axis `into` ends. Parts may be empty, and the last ends with the axis.

    With axes such as `"batch+1"`, a zero comes first, as in `cu_seqlens`.
    """

    into: str
    _: KW_ONLY
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if len(self.sizes) != 1:
            raise ValueError(f"Offsets({self.axes!r}): offsets have one axis")

    @property
    def named_sizes(self) -> tuple[Size, ...]:
        return self.sizes + sizes_in(self.into)
