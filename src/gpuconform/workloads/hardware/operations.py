"""The scalar operations, each with its operands and its exact IEEE 754 result."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpuconform.workloads.hardware.formats import BF16, FP16, FP32, FP64, Bits, Format, Reals
from gpuconform.workloads.hardware.patterns import any_bits, awkward, nearly, shortened, specials

INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class Operation:
    """A format of None is int32. `cancels` says that the last operand is added to the product of the others.

    `function` works in float64, and its result is rounded again. That is harmless for a sum, product, quotient or
    root, since 53 bits are at least 2 * 24 + 2.
    """

    id: str
    source: Format | None
    target: Format | None
    function: Callable[..., Reals] = np.positive
    arity: int = 1
    cancels: bool = False

    def reference(self, operands: Bits) -> Bits:
        """The results for operands of shape [arity, count], with one pattern for every NaN."""
        values = self.source.decode(operands) if self.source else operands.astype(np.int32).astype(np.float64)
        with np.errstate(all="ignore"):
            results = self.function(*values)
        if self.target:
            return self.target.encode(results)
        # IEEE 754 leaves these results open. PTX saturates, and makes 0 of a NaN.
        return np.clip(np.nan_to_num(results), INT32.min, INT32.max).astype(np.int64) & 0xFFFF_FFFF

    def operands(self, random: np.random.Generator, count: int) -> Bits:
        """[arity, n] patterns: every combination of special values, and `count` of each kind of random ones."""
        form = self.source
        if form is None:
            return _integers(random, count)[None]
        if form == FP16 and self.arity == 1:
            return np.arange(1 << form.width)[None]
        parts = [
            np.stack([grid.ravel() for grid in np.meshgrid(*[specials(form)] * self.arity)]),
            any_bits(random, form.width, (self.arity, count)),
            np.stack([awkward(random, form, count) for _ in range(self.arity)]),
        ]
        if self.cancels:
            factors = np.stack([awkward(random, form, count) for _ in range(self.arity - 1)])
            with np.errstate(invalid="ignore"):
                opposite = form.encode(-form.decode(factors).prod(axis=0))
            parts.append(np.vstack([factors, nearly(random, form, opposite)]))
        if self.target and self.target.width < form.width:
            parts.append(_around_ties(random, form, self.target, count)[None])
        return np.hstack(parts)


def fused(a: Reals, b: Reals, c: Reals) -> Reals:
    """a * b + c for operands of up to fp32, rounded to odd, so that a second rounding gives what a single one would."""
    product = a * b
    total = product + c
    # Knuth's two-sum: what the addition lost, exactly.
    from_c = total - product
    lost = (product - (total - from_c)) + (c - from_c)
    move = np.isfinite(total) & (lost != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _integers(random: np.random.Generator, count: int) -> Bits:
    of_any_length = random.integers(INT32.min, INT32.max, count) >> random.integers(0, 32, count)
    too_long = shortened(random, any_bits(random, 32, count), 32 - FP32.fraction_bits)
    numbers: Bits = np.hstack([np.array([0, 1, -1, INT32.min, INT32.max]), of_any_length, too_long])
    return numbers & 0xFFFF_FFFF


def _around_ties(random: np.random.Generator, source: Format, target: Format, count: int) -> Bits:
    """Midpoints between the target's numbers, the thresholds of underflow and overflow among them, and neighbours."""
    below = np.hstack([specials(target), awkward(random, target, count // 3)])
    negative, exponent, significand = target.split(below)
    midpoints = source.encode(np.ldexp(significand + 0.5, exponent - target.fraction_bits))
    return np.hstack([source.signed(midpoints + step, negative) for step in (-1, 0, 1)])


def _arithmetic(form: Format) -> list[Operation]:
    return [
        Operation(f"{form.name}-add", form, form, np.add, 2, cancels=True),
        Operation(f"{form.name}-multiply", form, form, np.multiply, 2),
        Operation(f"{form.name}-fma", form, form, fused, 3, cancels=True),
        Operation(f"{form.name}-divide", form, form, np.divide, 2),
        Operation(f"{form.name}-sqrt", form, form, np.sqrt),
    ]


OPERATIONS = (
    *_arithmetic(FP32),
    *_arithmetic(FP16),
    Operation("fp16-to-fp32", FP16, FP32),
    Operation("fp32-to-fp16", FP32, FP16),
    Operation("fp32-to-bf16", FP32, BF16),
    Operation("fp64-to-fp32", FP64, FP32),
    Operation("fp32-to-int32-nearest", FP32, None, np.rint),
    Operation("fp32-to-int32-truncated", FP32, None, np.trunc),
    Operation("int32-to-fp32", None, FP32),
)
