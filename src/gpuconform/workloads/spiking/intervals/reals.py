"""What WGSL allows an f32 expression to give: its specification's section "Floating Point Evaluation".

A compiler may reorder and fuse, so no rounding can be pinned to an operator. An expression is therefore kept
exact, and beside it what its roundings can add up to in any order: written out as a sum of k products, each
product suffers its own roundings and those of at most k − 1 additions (Higham, Accuracy and Stability of
Numerical Algorithms, chapters 3 and 4). `bounds` turns that into a range, where the value must exist as an f32.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpuconform.workloads.spiking.intervals.ranges import MAX_INT, MIN_INT, Column, Range, pick

ULP = 2.0**-23
"""Relative, at most. A correctly rounded result is either neighbour, so a whole one is lost, not half."""

DIVISION_ULPS = 3
"""WGSL's 2.5. `bounds` spends one on rounding outward, which just below a power of two gains only half."""

MIN_NORMAL, MIN_SUBNORMAL, LARGEST = 2.0**-126, 2.0**-149, float(np.finfo(np.float32).max)
MAX_DIVISOR = 2.0**126
HIGHER_ORDERS = 1 / (1 - 2**13 * ULP)
"""The errors of errors, for up to 2¹³ roundings of one product."""

FLOAT64_ERROR = 2.0**-48
SPARE_BITS = 2**29 - 1
"""Those of a float64's significand that an f32 lacks."""


@dataclass(frozen=True)
class Real:
    """The exact value is `centre`, plus each of `doubts` times its own unknown in [−1, 1], within `rest`.

    An uncertain operand that comes twice has one unknown, so that `x - rate * x` shrinks the doubt about x.
    """

    centre: Column
    doubts: dict[object, Column]
    rest: Column
    size: Column  # the sum of the products' magnitudes
    roundings: Column  # the same, with each times the roundings within it
    products: Column  # that are not zero
    operations: Column
    flushes: Column  # in least normals, at least what flushing any intermediates can cost

    @property
    def radius(self) -> Column:
        return sum(map(np.abs, self.doubts.values()), self.rest)

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.rest, self.size, self.roundings, self.products, self.operations, self.flushes

    def at(self, at: Column) -> "Real":
        doubts = {unknown: pick(doubt, at) for unknown, doubt in self.doubts.items()}
        return Real(pick(self.centre, at), doubts, *(pick(column, at) for column in self.columns))


ZERO = np.float64(0)


def operand(low: Column, high: Column) -> Real:
    """An f32 in this range, which may be flushed."""
    return _between(*_flushable(low, high))


def _between(low: Column, high: Column) -> Real:
    centre, doubts, size = low, {}, np.maximum(np.abs(low), np.abs(high))
    if np.any(low != high):
        centre, radius = (low + high) / 2, (high - low) / 2
        short = (centre - radius > low) | (centre + radius < high)
        doubts = {object(): radius * (1 + FLOAT64_ERROR * short)}
    return Real(centre, doubts, ZERO, size, ZERO, np.sign(size), ZERO, size + 2)


def combined(parts: Sequence[Real], combine: Callable[[Sequence[Column]], Column]) -> Real:
    """One value from those that different threads have."""
    unknowns = dict.fromkeys(unknown for part in parts for unknown in part.doubts)
    doubts = {unknown: combine([part.doubts.get(unknown, ZERO) for part in parts]) for unknown in unknowns}
    others = map(combine, zip(*(part.columns for part in parts), strict=True))
    return Real(combine([part.centre for part in parts]), doubts, *others)


def negated(a: Real) -> Real:
    return Real(-a.centre, {unknown: -doubt for unknown, doubt in a.doubts.items()}, *a.columns)


def add(a: Real, b: Real) -> Real:
    centre = a.centre + b.centre
    # float64 may swallow a tiny addend, which could still tip the rounding.
    inexact = (centre - a.centre != b.centre) | (centre - b.centre != a.centre)
    rest, size, roundings, products, operations, flushes = map(np.add, a.columns, b.columns)
    rest = rest + FLOAT64_ERROR * size * inexact
    operations = operations + ((a.size > 0) & (b.size > 0))  # adding zero neither rounds nor makes a new subnormal
    return Real(centre, _summed(a.doubts, b.doubts), rest, size, roundings, products, operations, flushes)


def multiply(a: Real, b: Real, ulps: int | None = None) -> Real:
    if ulps is None:
        ulps = 0 if _is_power_of_two(a) or _is_power_of_two(b) else 1
    doubts = _summed(*({key: doubt * y.centre for key, doubt in x.doubts.items()} for x, y in ((a, b), (b, a))))
    size = a.size * b.size
    return Real(
        a.centre * b.centre,
        doubts,
        a.radius * b.radius + np.abs(a.centre) * b.rest + np.abs(b.centre) * a.rest,
        size,
        a.roundings * b.size + b.roundings * a.size + ulps * size,
        a.products * b.products,
        a.operations + b.operations + 1,
        a.flushes * b.flushes,
    )


def divide(a: Real, b: Real) -> Real:
    """WGSL promises nothing for a divisor that is not normal, or whose reciprocal is not."""
    low, high = bounds(b)
    sound = ((low >= MIN_NORMAL) | (high <= -MIN_NORMAL)) & (np.maximum(-low, high) <= MAX_DIVISOR)
    reciprocal = _between(np.where(sound, 1 / high, -np.inf)[()], np.where(sound, 1 / low, np.inf)[()])
    return multiply(a, reciprocal, DIVISION_ULPS)


def extreme(operator: str, a: Real, b: Real) -> Real:
    """min or max, which of two subnormals may give either."""
    x, y, choose = bounds(a), bounds(b), np.minimum if operator == "min" else np.maximum
    low, high = choose(x.low, y.low), choose(x.high, y.high)
    either = functools.reduce(np.logical_and, [(r.low < MIN_NORMAL) & (r.high > -MIN_NORMAL) for r in (x, y)])
    if np.any(either):
        low = np.where(either, np.minimum(low, np.maximum(np.minimum(x.low, y.low), -MIN_NORMAL)), low)
        high = np.where(either, np.maximum(high, np.minimum(np.maximum(x.high, y.high), MIN_NORMAL)), high)
    return operand(low, high)


def absolute(a: Real) -> Real:
    low, high = bounds(a)
    return operand(np.maximum(np.maximum(low, -high), 0), np.maximum(-low, high))


def truncated(a: Real) -> Range:
    low, high = (np.trunc(np.clip(end, MIN_INT, MAX_INT)).astype(np.int64) for end in bounds(a))
    # WGSL saturates at the largest int32 that is also an f32.
    return Range(np.minimum(low, MAX_INT - 127), high)


def from_integer(a: Range) -> Real:
    return operand(_down(np.float64(a.low)), -_down(-np.float64(a.high)))


def from_bits(a: Range) -> Real:
    ends = [np.asarray(end).astype(np.int32).view(np.float32).astype(np.float64) for end in a]
    sound = ((a.low < 0) == (a.high < 0)) & np.isfinite(ends[0]) & np.isfinite(ends[1])
    return operand(np.where(sound, np.minimum(*ends), -np.inf), np.where(sound, np.maximum(*ends), np.inf))


def settled(a: Real) -> Real:
    """As an f32, whose operands no later reordering can reach."""
    return operand(*bounds(a)) if np.any(a.operations) or len(a.doubts) > 1 else a


def as_factor(a: Real) -> Real:
    """Settled where it is a sum."""
    if not np.any(sums := a.products > 1):
        return a
    return settled(a) if np.all(sums) else combined([settled(a), a], lambda pair: np.where(sums, *pair))


def limits_if_less(less: Column, a: Range, b: Range) -> tuple[Range, Range]:
    """What follows for two f32 from whether a < b. The comparison may have seen a subnormal as zero."""
    below_b, above_a = _down(np.nextafter(b.high, -np.inf)), -_down(np.nextafter(-a.low, -np.inf))
    of_a = Range(np.where(less, -np.inf, b.low), np.where(less, below_b, np.inf))
    of_b = Range(np.where(less, above_a, -np.inf), np.where(less, np.inf, a.high))
    return _past_subnormals(of_a), _past_subnormals(of_b)


def _past_subnormals(a: Range) -> Range:
    low, high = (np.abs(end) < MIN_NORMAL for end in a)
    return Range(np.where(low, -MIN_NORMAL, a.low), np.where(high, MIN_NORMAL, a.high))


def bounds(a: Real) -> Range:
    """The last operation rounds to either neighbour, so it is left out of the count and the ends go outward."""
    radius = a.radius
    if not np.any(a.operations):
        return _finite(a.centre - radius, a.centre + radius)
    # Taking a factor out, as in x - r * x = x * (1 - r), gives a product a multiplication that it did not have.
    factored = (a.products > 1) & (a.roundings > 0)
    inner = np.maximum(a.roundings + (a.products - 2 + factored) * a.size, 0)
    error = HIGHER_ORDERS * ULP * inner + FLOAT64_ERROR * a.size * ((radius > 0) & (a.operations > 0))
    radius = radius + error + MIN_NORMAL * a.flushes * ((a.operations > 1) & (a.size > 0))
    return _finite(*_flushable(_down(a.centre - radius), -_down(-a.centre - radius)))


def _finite(low: Column, high: Column) -> Range:
    """After an overflow WGSL allows any value."""
    finite = (low >= -LARGEST) & (high <= LARGEST)
    return Range(low, high) if np.all(finite) else Range(np.where(finite, low, -np.inf), np.where(finite, high, np.inf))


def _down(x: Column) -> Column:
    """The largest f32 that is not above x."""
    rounded = ((x.view(np.int64) + SPARE_BITS * (x < 0)) & ~SPARE_BITS).view(np.float64)
    subnormal = (np.abs(x) < MIN_NORMAL) & (x != 0)
    if np.any(subnormal):
        return np.where(subnormal, np.floor(x / MIN_SUBNORMAL) * MIN_SUBNORMAL, rounded)[()]
    return rounded


def _flushable(low: Column, high: Column) -> Range:
    return Range(low * ((low <= 0) | (low >= MIN_NORMAL)), high * ((high >= 0) | (high <= -MIN_NORMAL)))


def _summed(a: dict[object, Column], b: dict[object, Column]) -> dict[object, Column]:
    return a | b | {unknown: a[unknown] + b[unknown] for unknown in a if unknown in b}


def _is_power_of_two(a: Real) -> bool:
    return not (np.ndim(a.centre) or a.doubts or a.operations) and abs(np.frexp(a.centre)[0]) == 0.5
