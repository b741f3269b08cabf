"""What a variable holds for many threads: a `Real`, a `Range` of integers, or a column of bools or of cells."""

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


def select(value: Value, active: Column) -> Value:
    if isinstance(value, reals.Real):
        return value.at(active)
    return Range(*(pick(end, active) for end in value)) if isinstance(value, Range) else pick(value, active)


def merged(count: int, parts: Sequence[tuple[Column, Value]]) -> Value:
    """Assemble a value for `count` threads from pairs of some threads and their value. Later pairs win."""

    def combine(columns: Sequence[Column]) -> Column:
        if not any(np.ndim(column) or column != columns[0] for column in columns):
            return columns[0]
        result = np.zeros(count, np.result_type(*columns))
        for (active, _), column in zip(parts, columns, strict=True):
            result[active] = column
        return result

    values = [value for _, value in parts]
    match values[0]:
        case reals.Real():
            return reals.combined(values, combine)
        case Range():
            return Range(*map(combine, zip(*values, strict=True)))
        case list():
            return [merged(count, [(active, items[i]) for active, items in parts]) for i in range(len(values[0]))]
    return combine(values)


@dataclass
class Frame:
    """One call of a function by `threads`. `active` holds the ascending positions of those that run a statement."""

    threads: Column
    variables: dict[str, Value]
    results: list[tuple[Column, Value]] = field(default_factory=list)
    loops: int = 0

    def get(self, name: str, active: Column) -> Value:
        return self.variables[name] if len(active) == len(self.threads) else select(self.variables[name], active)

    def set(self, name: str, active: Column, value: Value) -> None:
        if len(active) < len(self.threads):
            earlier = [(slice(None), self.variables[name])] if name in self.variables else []
            value = merged(len(self.threads), [*earlier, (active, value)])
        self.variables[name] = reals.materialized(value) if self.loops and isinstance(value, reals.Real) else value
