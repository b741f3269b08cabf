"""Closed ranges, with a pair of ends for each thread, and int32 arithmetic on them."""

from typing import Any, NamedTuple

import numpy as np

Column = Any
"""A column is an array with an entry for each thread, or one NumPy scalar for all."""

MIN_INT, MAX_INT = -(2**31), 2**31 - 1


class UnjudgeableError(ValueError):
    """The program does something for which no bound can be derived here."""


class Range(NamedTuple):
    """A closed range for each thread. The ends are float64 for floats, and int64 for integers."""

    low: Column
    high: Column

    def exactly(self, what: str) -> Column:
        if np.any(self.low != self.high):
            raise UnjudgeableError(f"{what} depends on rounding or on the order of threads")
        return self.low


def pick(column: Column, at: Column) -> Column:
    return column[at] if np.ndim(column) else column


def integer_operation(operator: str, a: Range, b: Range) -> Range:
    match operator:
        case "+":
            return wrapped(a.low + b.low, a.high + b.high)
        case "-":
            return wrapped(a.low - b.high, a.high - b.low)
        case "*":
            corners = np.array(np.broadcast_arrays(*(x * y for x in a for y in b)))
            return wrapped(corners.min(axis=0), corners.max(axis=0))
        case "min" | "max":
            choose = np.minimum if operator == "min" else np.maximum
            return Range(choose(a.low, b.low), choose(a.high, b.high))
        case ">>":
            shift = b.exactly("a shift")
            return Range(a.low >> shift, a.high >> shift)
    exact = {"//": np.floor_divide, "%": np.mod, "&": np.bitwise_and}[operator]
    result = exact(*(operand.exactly(f"an operand of {operator}") for operand in (a, b)))
    return Range(result, result)


def wrapped(low: Column, high: Column) -> Range:
    """Reduce a range modulo 2³². One that this would cut in two becomes the range of all int32."""
    if np.min(low, initial=0) >= MIN_INT and np.max(high, initial=0) <= MAX_INT:
        return Range(low, high)
    wraps = (low - MIN_INT) >> 32
    unbroken = wraps == (high - MIN_INT) >> 32
    return Range(np.where(unbroken, low - (wraps << 32), MIN_INT), np.where(unbroken, high - (wraps << 32), MAX_INT))
