"""What a variable holds for many threads: a `Real`, a `Range` of integers, or a column of truths or of cells."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuconform.workloads.spiking.intervals import reals
from gpuconform.workloads.spiking.intervals.ranges import Column, Range, pick
from gpuconform.workloads.spiking.translate.program import Scalar

Value = Any


def from_range(of: Scalar, value: Range) -> Value:
    if of is Scalar.FLOAT:
        return reals.operand(*value)
    return value.low != 0 if of is Scalar.BOOL else value


def to_range(value: Value) -> Range:
    if isinstance(value, reals.Real):
        return reals.bounds(value)
    return value if isinstance(value, Range) else Range(np.int64(value), np.int64(value))


def taken(value: Value, at: Column) -> Value:
    if isinstance(value, reals.Real):
        return value.at(at)
    return Range(*(pick(end, at) for end in value)) if isinstance(value, Range) else pick(value, at)


def merged(count: int, parts: Sequence[tuple[Column, Value]]) -> Value:
    """A value for `count` threads, from pairs of some of them and their value. Later pairs win."""

    def combine(columns: Sequence[Column]) -> Column:
        if not any(np.ndim(column) or column != columns[0] for column in columns):
            return columns[0]
        whole = np.zeros(count, np.result_type(*columns))
        for (at, _), column in zip(parts, columns, strict=True):
            whole[at] = column
        return whole

    values = [value for _, value in parts]
    match values[0]:
        case reals.Real():
            return reals.combined(values, combine)
        case Range():
            return Range(*map(combine, zip(*values, strict=True)))
        case list():
            return [merged(count, [(at, items[i]) for at, items in parts]) for i in range(len(values[0]))]
    return combine(values)


@dataclass
class Frame:
    """One call of a function. `at`, here and elsewhere, holds the ascending positions of those still running."""

    threads: Column
    variables: dict[str, Value]
    results: list[tuple[Column, Value]] = field(default_factory=list)
    loops: int = 0

    def get(self, name: str, at: Column) -> Value:
        return self.variables[name] if len(at) == len(self.threads) else taken(self.variables[name], at)

    def set(self, name: str, at: Column, value: Value) -> None:
        if len(at) < len(self.threads):
            earlier = [(slice(None), self.variables[name])] if name in self.variables else []
            value = merged(len(self.threads), [*earlier, (at, value)])
        self.variables[name] = reals.settled(value) if self.loops and isinstance(value, reals.Real) else value
