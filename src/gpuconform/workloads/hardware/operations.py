"""The scalar operations, each with its operands and its exact IEEE 754 result."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpuconform.workloads.hardware.bit_patterns import (
    hard_operands,
    perturbed,
    random_bits,
    specials,
    with_low_bits_cleared,
)
from gpuconform.workloads.hardware.formats import BF16, FP16, FP32, FP64, Bits, FloatFormat, Reals

INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class ScalarOperation:
    """One instruction, from a `source` format to a `target` format. A format of None is int32.

    `cancels` says that the last operand is added to the product of the others. `function` works in float64, and its
    result is rounded again. That is harmless for a sum, product, quotient or root, since 53 >= 2 * 24 + 2.
    """

    id: str
    source: FloatFormat | None
    target: FloatFormat | None
    function: Callable[..., Reals] = np.positive
    arity: int = 1
    cancels: bool = False

    def reference(self, operands: Bits) -> Bits:
        """Returns the results for operands of shape [arity, count], with one bit pattern for every NaN."""
        values = self.source.decode(operands) if self.source else operands.astype(np.int32).astype(np.float64)
        with np.errstate(all="ignore"):
            results = self.function(*values)
        if self.target:
            return self.target.encode(results)
        # IEEE 754 leaves these results open. PTX saturates, and makes 0 of a NaN.
        return np.clip(np.nan_to_num(results), INT32.min, INT32.max).astype(np.int64) & 0xFFFF_FFFF

    def operands(self, random: np.random.Generator, count: int) -> Bits:
        """Returns [arity, n] bit patterns: every combination of special values, and `count` of each random kind."""
        format_ = self.source
        if format_ is None:
            return _integers(random, count)[None]
        if format_ == FP16 and self.arity == 1:
            return np.arange(1 << format_.width)[None]
        parts = [
            np.stack([grid.ravel() for grid in np.meshgrid(*[specials(format_)] * self.arity)]),
            random_bits(random, format_.width, (self.arity, count)),
            np.stack([hard_operands(random, format_, count) for _ in range(self.arity)]),
        ]
        if self.cancels:
            factors = np.stack([hard_operands(random, format_, count) for _ in range(self.arity - 1)])
            with np.errstate(invalid="ignore"):
                opposite = format_.encode(-format_.decode(factors).prod(axis=0))
            parts.append(np.vstack([factors, perturbed(random, format_, opposite)]))
        if self.target and self.target.width < format_.width:
            parts.append(_around_ties(random, format_, self.target, count)[None])
        return np.hstack(parts)


def fma(a: Reals, b: Reals, c: Reals) -> Reals:
    """Computes a * b + c for operands of up to fp32. It rounds to odd, so that a second rounding does no harm."""
    product = a * b
    total = product + c
    # Knuth's two-sum: what the addition lost, exactly.
    from_c = total - product
    lost = (product - (total - from_c)) + (c - from_c)
    move = np.isfinite(total) & (lost != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _integers(random: np.random.Generator, count: int) -> Bits:
    of_any_length = random.integers(INT32.min, INT32.max, count) >> random.integers(0, 32, count)
    too_long = with_low_bits_cleared(random, random_bits(random, 32, count), 32 - FP32.fraction_bits)
    numbers: Bits = np.hstack([np.array([0, 1, -1, INT32.min, INT32.max]), of_any_length, too_long])
    return numbers & 0xFFFF_FFFF


def _around_ties(random: np.random.Generator, source: FloatFormat, target: FloatFormat, count: int) -> Bits:
    """Returns midpoints between the target's numbers, those at underflow and overflow too, and their neighbours."""
    below = np.hstack([specials(target), hard_operands(random, target, count // 3)])
    negative, exponent, significand = target.split(below)
    midpoints = source.encode(np.ldexp(significand + 0.5, exponent - target.fraction_bits))
    return np.hstack([source.signed(midpoints + step, negative) for step in (-1, 0, 1)])


def _arithmetic(format_: FloatFormat) -> list[ScalarOperation]:
    return [
        ScalarOperation(f"{format_.name}-add", format_, format_, np.add, 2, cancels=True),
        ScalarOperation(f"{format_.name}-multiply", format_, format_, np.multiply, 2),
        ScalarOperation(f"{format_.name}-fma", format_, format_, fma, 3, cancels=True),
        ScalarOperation(f"{format_.name}-divide", format_, format_, np.divide, 2),
        ScalarOperation(f"{format_.name}-sqrt", format_, format_, np.sqrt),
    ]


OPERATIONS = (
    *_arithmetic(FP32),
    *_arithmetic(FP16),
    ScalarOperation("fp16-to-fp32", FP16, FP32),
    ScalarOperation("fp32-to-fp16", FP32, FP16),
    ScalarOperation("fp32-to-bf16", FP32, BF16),
    ScalarOperation("fp64-to-fp32", FP64, FP32),
    ScalarOperation("fp32-to-int32-nearest", FP32, None, np.rint),
    ScalarOperation("fp32-to-int32-truncated", FP32, None, np.trunc),
    ScalarOperation("int32-to-fp32", None, FP32),
)
