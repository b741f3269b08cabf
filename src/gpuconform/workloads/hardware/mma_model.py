"""A bit-exact model of how tensor cores sum products. Every step of it is exact in float64."""

from dataclasses import dataclass

import numpy as np

from gpuconform.workloads.hardware.formats import FP16, FP32, Bits, FloatFormat, Reals


@dataclass(frozen=True)
class Summation:
    """One kind of tensor core, for one format. docs/reference/workloads/hardware.md describes its steps."""

    block: int
    """The number of products that are aligned and added together with the accumulator."""
    aligned_bits: int
    """The fraction bits that each term keeps, counted from the largest exponent in its block."""
    result_bits: int = FP32.fraction_bits
    min_exponent: int = -133
    """The terms of a block are aligned to this if all their exponents are lower."""
    through_fp16: bool = False
    """Whether the compiler turns an fp8 instruction into two of fp16 and a scalar addition."""
    accumulator: FloatFormat = FP32

    def dot(self, a: Bits, b: Bits, c: Bits, format_: FloatFormat) -> Bits:
        """Return c plus the sum of a times b along their last axis. The other axes broadcast."""
        with np.errstate(invalid="ignore"):
            if not self.through_fp16:
                return self._in_blocks(a, b, c, format_)
            # One instruction takes the low half of each word, and the next the high half.
            order = np.argsort(np.arange(a.shape[-1]) // 2 % 2, kind="stable")
            a, b = (FP16.encode(format_.decode(operand[..., order])) for operand in (a, b))
            total = self._in_blocks(a, b, np.zeros_like(c), FP16)
            return self.accumulator.encode(self.accumulator.decode(total) + self.accumulator.decode(c))

    def _in_blocks(self, a: Bits, b: Bits, c: Bits, format_: FloatFormat) -> Bits:
        for first in range(0, a.shape[-1], self.block):
            x, y = a[..., first : first + self.block], b[..., first : first + self.block]
            terms = np.concatenate([format_.decode(x) * format_.decode(y), self.accumulator.decode(c[..., None])], -1)
            # A product is not normalized: its exponent is the sum of its operands'.
            exponents = [format_.split(x)[1] + format_.split(y)[1], self.accumulator.split(c[..., None])[1]]
            top = np.concatenate(exponents, -1).max(-1, keepdims=True, where=terms != 0, initial=self.min_exponent)
            c = self._rounded(_truncated(terms, top - self.aligned_bits).sum(-1))
        return c

    def _rounded(self, total: Reals) -> Bits:
        """An fp32 result is truncated, and an fp16 result is rounded to nearest. Neither is ever -0."""
        if self.accumulator == FP32:
            total = _truncated(total, np.maximum(np.frexp(total)[1] - 1, 1 - FP32.bias) - self.result_bits)
        return self.accumulator.encode(total + 0.0)


def _truncated(values: Reals, exponents: Bits) -> Reals:
    """Round toward zero, to multiples of two to the `exponents`."""
    unit = np.ldexp(1.0, exponents)
    truncated: Reals = np.trunc(values / unit) * unit
    return truncated


def integer_dot(a: Bits, b: Bits, c: Bits) -> Bits:
    """Return c plus the sum of a times b in int8, which is exact but wraps round in 32 bits, as PTX specifies."""
    total: Bits = c + (a.astype(np.int8).astype(np.int64) * b.astype(np.int8)).sum(-1)
    return total % 2**32
