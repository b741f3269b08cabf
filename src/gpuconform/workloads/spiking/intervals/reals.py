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
"""An ULP is at most this fraction of a value. WGSL may round to either neighbour, so a rounding costs a whole ULP."""

DIVISION_ULPS = 3
"""WGSL allows 2.5. `bounds` spends one on rounding outward, which just below a power of two gains only half."""

MIN_NORMAL, MIN_SUBNORMAL, MAX_FINITE = 2.0**-126, 2.0**-149, float(np.finfo(np.float32).max)
MAX_DIVISOR = 2.0**126
HIGHER_ORDERS = 1 / (1 - 2**13 * ULP)
"""This factor covers the errors of errors, for up to 2¹³ roundings of one product."""

FLOAT64_ERROR = 2.0**-48
SPARE_BITS = 2**29 - 1
"""This masks the bits of a float64's significand that an f32 lacks."""


@dataclass(frozen=True)
class Real:
    """A float expression in affine arithmetic, with the counts that bound its rounding errors.

    Its exact value is within `remainder` of `centre` plus each `noise` coefficient times its own symbol in [−1, 1].
    An uncertain operand that occurs twice has one symbol, so `x - rate * x` shrinks the uncertainty of x.
    """

    centre: Column
    noise: dict[object, Column]
    remainder: Column
    magnitude: Column  # the sum of the products' magnitudes
    roundings: Column  # the same sum, with each product weighted by the roundings within it
    products: Column  # the number of products that are not zero
    operations: Column
    flushes: Column  # a bound on what flushing intermediates can cost, in units of MIN_NORMAL

    @property
    def radius(self) -> Column:
        return sum(map(np.abs, self.noise.values()), self.remainder)

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.remainder, self.magnitude, self.roundings, self.products, self.operations, self.flushes

    def at(self, at: Column) -> "Real":
        noise = {symbol: pick(term, at) for symbol, term in self.noise.items()}
        return Real(pick(self.centre, at), noise, *(pick(column, at) for column in self.columns))


ZERO = np.float64(0)


def operand(low: Column, high: Column) -> Real:
    """Return an f32 that lies in this range, and may be flushed if it is subnormal."""
    return _between(*_flushable(low, high))


def _between(low: Column, high: Column) -> Real:
    centre, noise, magnitude = low, {}, np.maximum(np.abs(low), np.abs(high))
    if np.any(low != high):
        centre, radius = (low + high) / 2, (high - low) / 2
        short = (centre - radius > low) | (centre + radius < high)
        noise = {object(): radius * (1 + FLOAT64_ERROR * short)}
    return Real(centre, noise, ZERO, magnitude, ZERO, np.sign(magnitude), ZERO, magnitude + 2)


def combined(parts: Sequence[Real], combine: Callable[[Sequence[Column]], Column]) -> Real:
    """Assemble one value from those that different threads hold."""
    symbols = dict.fromkeys(symbol for part in parts for symbol in part.noise)
    noise = {symbol: combine([part.noise.get(symbol, ZERO) for part in parts]) for symbol in symbols}
    others = map(combine, zip(*(part.columns for part in parts), strict=True))
    return Real(combine([part.centre for part in parts]), noise, *others)


def negated(a: Real) -> Real:
    return Real(-a.centre, {symbol: -term for symbol, term in a.noise.items()}, *a.columns)


def add(a: Real, b: Real) -> Real:
    centre = a.centre + b.centre
    # float64 may swallow a tiny addend, which could still tip the rounding.
    inexact = (centre - a.centre != b.centre) | (centre - b.centre != a.centre)
    remainder, magnitude, roundings, products, operations, flushes = map(np.add, a.columns, b.columns)
    remainder = remainder + FLOAT64_ERROR * magnitude * inexact
    # Adding zero neither rounds nor makes a new subnormal.
    operations = operations + ((a.magnitude > 0) & (b.magnitude > 0))
    return Real(centre, _summed(a.noise, b.noise), remainder, magnitude, roundings, products, operations, flushes)


def multiply(a: Real, b: Real, ulps: int | None = None) -> Real:
    if ulps is None:
        ulps = 0 if _is_power_of_two(a) or _is_power_of_two(b) else 1
    noise = _summed(*({key: term * y.centre for key, term in x.noise.items()} for x, y in ((a, b), (b, a))))
    magnitude = a.magnitude * b.magnitude
    return Real(
        a.centre * b.centre,
        noise,
        a.radius * b.radius + np.abs(a.centre) * b.remainder + np.abs(b.centre) * a.remainder,
        magnitude,
        a.roundings * b.magnitude + b.roundings * a.magnitude + ulps * magnitude,
        a.products * b.products,
        a.operations + b.operations + 1,
        a.flushes * b.flushes,
    )


def divide(a: Real, b: Real) -> Real:
    """WGSL promises nothing for a divisor that is not normal, or whose reciprocal is not."""
    low, high = bounds(b)
    valid = ((low >= MIN_NORMAL) | (high <= -MIN_NORMAL)) & (np.maximum(-low, high) <= MAX_DIVISOR)
    reciprocal = _between(np.where(valid, 1 / high, -np.inf)[()], np.where(valid, 1 / low, np.inf)[()])
    return multiply(a, reciprocal, DIVISION_ULPS)


def extreme(operator: str, a: Real, b: Real) -> Real:
    """Return the min or the max. Of two subnormals, WGSL allows either."""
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
    valid = ((a.low < 0) == (a.high < 0)) & np.isfinite(ends[0]) & np.isfinite(ends[1])
    return operand(np.where(valid, np.minimum(*ends), -np.inf), np.where(valid, np.maximum(*ends), np.inf))


def materialized(a: Real) -> Real:
    """Round an expression to an f32, whose operands no later reordering can reach."""
    return operand(*bounds(a)) if np.any(a.operations) or len(a.noise) > 1 else a


def as_factor(a: Real) -> Real:
    """Materialize the threads in which `a` is a sum, so that it is not multiplied out."""
    if not np.any(sums := a.products > 1):
        return a
    return materialized(a) if np.all(sums) else combined([materialized(a), a], lambda pair: np.where(sums, *pair))


def limits_if_less(less: Column, a: Range, b: Range) -> tuple[Range, Range]:
    """Return the limits on a and on b that follow from whether a < b. A subnormal may have been compared as zero."""
    below_b, above_a = _down(np.nextafter(b.high, -np.inf)), -_down(np.nextafter(-a.low, -np.inf))
    of_a = Range(np.where(less, -np.inf, b.low), np.where(less, below_b, np.inf))
    of_b = Range(np.where(less, above_a, -np.inf), np.where(less, np.inf, a.high))
    return _past_subnormals(of_a), _past_subnormals(of_b)


def _past_subnormals(a: Range) -> Range:
    low, high = (np.abs(end) < MIN_NORMAL for end in a)
    return Range(np.where(low, -MIN_NORMAL, a.low), np.where(high, MIN_NORMAL, a.high))


def bounds(a: Real) -> Range:
    """Return the range of f32 values that an expression may give.

    The last operation rounds to either neighbour, so it is left out of the count and the ends are rounded outward.
    """
    radius = a.radius
    if not np.any(a.operations):
        return _finite(a.centre - radius, a.centre + radius)
    # Taking a factor out, as in x - r * x = x * (1 - r), gives a product a multiplication that it did not have.
    factored = (a.products > 1) & (a.roundings > 0)
    inner = np.maximum(a.roundings + (a.products - 2 + factored) * a.magnitude, 0)
    error = HIGHER_ORDERS * ULP * inner + FLOAT64_ERROR * a.magnitude * ((radius > 0) & (a.operations > 0))
    radius = radius + error + MIN_NORMAL * a.flushes * ((a.operations > 1) & (a.magnitude > 0))
    return _finite(*_flushable(_down(a.centre - radius), -_down(-a.centre - radius)))


def _finite(low: Column, high: Column) -> Range:
    """After an overflow WGSL allows any value."""
    finite = (low >= -MAX_FINITE) & (high <= MAX_FINITE)
    return Range(low, high) if np.all(finite) else Range(np.where(finite, low, -np.inf), np.where(finite, high, np.inf))


def _down(x: Column) -> Column:
    """Return the largest f32 that is not above x."""
    rounded = ((x.view(np.int64) + SPARE_BITS * (x < 0)) & ~SPARE_BITS).view(np.float64)
    subnormal = (np.abs(x) < MIN_NORMAL) & (x != 0)
    if np.any(subnormal):
        return np.where(subnormal, np.floor(x / MIN_SUBNORMAL) * MIN_SUBNORMAL, rounded)[()]
    return rounded


def _flushable(low: Column, high: Column) -> Range:
    return Range(low * ((low <= 0) | (low >= MIN_NORMAL)), high * ((high >= 0) | (high <= -MIN_NORMAL)))


def _summed(a: dict[object, Column], b: dict[object, Column]) -> dict[object, Column]:
    return a | b | {symbol: a[symbol] + b[symbol] for symbol in a if symbol in b}


def _is_power_of_two(a: Real) -> bool:
    return not (np.ndim(a.centre) or a.noise or a.operations) and abs(np.frexp(a.centre)[0]) == 0.5
