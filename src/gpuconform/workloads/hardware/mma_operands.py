"""Operands for the tensor cores. Each family stresses one rule of the model, so a mismatch points to that rule."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from gpuconform.workloads.hardware.bit_patterns import in_binades, perturbed, random_bits, specials
from gpuconform.workloads.hardware.formats import FP32, Bits, FloatFormat, Reals

ExponentRange = tuple[int, int]


@dataclass(frozen=True)
class Operands:
    """The operands of independent instructions: a is [count, 16, terms], b [count, 8, terms], and c [count, 16, 8]."""

    a: Bits
    b: Bits
    c: Bits


@dataclass(frozen=True)
class Draw:
    """Draws the operands of `count` instructions that each sum `terms` products."""

    random: Generator
    count: int
    terms: int
    format: FloatFormat

    @property
    def low(self) -> int:
        """The exponent of the smallest normal number, but not so low that a product would leave fp32's range."""
        return max(1 - self.format.bias, -50)

    @property
    def high(self) -> int:
        return min(self.format.bias + (not self.format.has_infinity), 50)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.count, 16, self.terms), (self.count, 8, self.terms), (self.count, 16, 8)

    def between(self, a: ExponentRange, b: ExponentRange, c: ExponentRange) -> Operands:
        """Draws finite numbers of either sign, with exponents in these ranges."""
        formats = self.format, self.format, FP32
        drawn = []
        for format_, shape, exponents in zip(formats, self.shapes, (a, b, c), strict=True):
            bits = in_binades(self.random, format_, shape, *exponents)
            drawn.append(bits - ((bits & format_.magnitude) > format_.largest))
        return Operands(*drawn)

    def encoded(self, a: Reals, b: Reals, c: Reals) -> Operands:
        return Operands(self.format.encode(a), self.format.encode(b), FP32.encode(c))


def _zeros(bits: Bits, format_: FloatFormat) -> Bits:
    """Returns zeros with the same signs."""
    return bits & ~format_.magnitude


def _in_opposite_pairs(draw: Draw, drawn: Operands, moved: Callable[[Bits], Bits]) -> Operands:
    a, b = drawn.a[..., : draw.terms // 2], drawn.b[..., : draw.terms // 2]
    opposite = moved(a) ^ (draw.format.magnitude + 1)
    return Operands(np.concatenate([a, opposite], axis=-1), np.concatenate([b, b], axis=-1), drawn.c)


def exact(draw: Draw) -> Operands:
    """Small integers, whose sums no tensor core has to round. The half in c keeps every sum from being zero."""
    a, b, c = (draw.random.integers(-7, 7, shape, endpoint=True).astype(np.float64) for shape in draw.shapes)
    return draw.encoded(a, b, 64 * c + 0.5)


def as_recorded(draw: Draw, terms: int) -> Operands:
    """The recordings have `terms` normally distributed factors, next to no subnormals, and c between 0 and 1."""
    a, b = (draw.random.standard_normal(shape) for shape in draw.shapes[:2])
    a, b = (np.copysign(np.maximum(abs(x), 2.0**draw.low), x) * (np.arange(draw.terms) < terms) + 0.0 for x in (a, b))
    return draw.encoded(a, b, draw.random.random(draw.shapes[2]))


def ordinary(draw: Draw) -> Operands:
    return draw.between((-3, 1), (-3, 1), (-4, 4))


def carries(draw: Draw) -> Operands:
    """Terms of one sign and one exponent make the longest sums."""
    drawn = draw.between((0, 0), (0, 0), (0, 0))
    return Operands(drawn.a & draw.format.magnitude, drawn.b & draw.format.magnitude, drawn.c & FP32.magnitude)


def wide_exponents(draw: Draw) -> Operands:
    normal = draw.low, draw.high
    return draw.between(normal, normal, (2 * draw.low - 25, 2 * draw.high + 25))


def cancellation(draw: Draw) -> Operands:
    """Products nearly cancel in pairs, which exposes the bits that alignment drops."""
    drawn = draw.between((-6, 6), (-6, 6), (-20, 4))
    return _in_opposite_pairs(draw, drawn, lambda a: perturbed(draw.random, draw.format, a))


def subnormal_operands(draw: Draw) -> Operands:
    """The subnormals have every length, and none is zero. Their leading zeros use up the aligned bits."""
    format_, bias = draw.format, draw.format.bias
    top = draw.high if bias == FP32.bias else 11 - bias
    drawn = draw.between((-bias, -bias), (top - 11, top), (top - bias - 30, top - bias - 4))
    fraction = (drawn.a & format_.magnitude) >> draw.random.integers(0, format_.fraction_bits, drawn.a.shape)
    return replace(drawn, a=_zeros(drawn.a, format_) | np.maximum(fraction, 1))


def zero_products(draw: Draw) -> Operands:
    """Zeros meet huge numbers. If such a product set the alignment, the tiny ones beside it would be lost."""
    tiny = max(1 - draw.format.bias, -63)
    drawn = draw.between((tiny, tiny + 4), (tiny, tiny + 4), (2 * tiny, 2 * tiny + 6))
    huge = draw.between((0, 0), (draw.format.bias - 2, draw.format.bias), (0, 0)).b
    zero = random_bits(draw.random, 1, (draw.count, 1, draw.terms))
    return Operands(np.where(zero, _zeros(drawn.a, draw.format), drawn.a), np.where(zero, huge, drawn.b), drawn.c)


def zero_accumulators(draw: Draw) -> Operands:
    tiny = draw.low, draw.low + 6
    drawn = draw.between(tiny, tiny, (0, 0))
    return replace(drawn, c=_zeros(drawn.c, FP32))


def idle_accumulators(draw: Draw) -> Operands:
    """With every product zero, an accumulator of any normal size must keep all the bits that a result has."""
    drawn = draw.between((0, 0), (draw.low, draw.high), (1 - FP32.bias, FP32.bias))
    return replace(drawn, a=_zeros(drawn.a, draw.format))


def subnormal_accumulators(draw: Draw) -> Operands:
    drawn = draw.between((0, 0), (draw.low, draw.high), (-FP32.bias, -FP32.bias))
    return replace(drawn, a=_zeros(drawn.a, draw.format))


def zero_sums(draw: Draw) -> Operands:
    """Products cancel exactly, and take with them an accumulator too small to survive alignment."""
    return _in_opposite_pairs(draw, draw.between((-3, 3), (-3, 3), (-60, -40)), lambda a: a)


def signed_zeros(draw: Draw) -> Operands:
    """Every term is zero, and all products of a sum share a sign, so that some sums have only -0 in them."""
    drawn = draw.between((0, 0), (0, 0), (0, 0))
    a, b = _zeros(drawn.a[..., :1], draw.format), drawn.b[..., :1]
    return Operands(a.repeat(draw.terms, axis=-1), b.repeat(draw.terms, axis=-1), _zeros(drawn.c, FP32))


def not_finite(draw: Draw) -> Operands:
    """About one term of each sum has a special value, such as an infinity, a NaN, a zero or the largest number."""
    drawn = ordinary(draw)

    def sprinkled(bits: Bits, format_: FloatFormat, chance: float) -> Bits:
        return np.where(
            draw.random.random(bits.shape) < chance, draw.random.choice(specials(format_), bits.shape), bits
        )

    a, b = (sprinkled(bits, draw.format, 1 / draw.terms) for bits in (drawn.a, drawn.b))
    return Operands(a, b, sprinkled(drawn.c, FP32, 0.25))


def underflow(draw: Draw) -> Operands:
    """Each instruction's products are of about one size, from fp32's smallest normal to far below its subnormals."""
    drawn = draw.between((-66, -63), (-66, -63), (-FP32.bias, -FP32.bias))
    lower = draw.random.integers(0, 24, (draw.count, 1, 1)) << draw.format.fraction_bits
    return Operands(drawn.a - lower, drawn.b, np.where(random_bits(draw.random, 2, drawn.c.shape), 0, drawn.c))


def overflow(draw: Draw) -> Operands:
    """Some products and some sums pass the end of fp32's range."""
    return draw.between((61, 64), (61, 63), (120, FP32.bias))


Family = Callable[[Draw], Operands]

FAMILIES: tuple[Family, ...] = (
    ordinary,
    carries,
    wide_exponents,
    cancellation,
    subnormal_operands,
    zero_products,
    zero_accumulators,
    idle_accumulators,
    subnormal_accumulators,
    zero_sums,
    signed_zeros,
    not_finite,
)
FOR_WIDE_FORMATS: tuple[Family, ...] = (underflow, overflow)
"""Only the formats with fp32's exponents can reach the ends of its range."""


def integers(random: Generator, count: int, terms: int) -> dict[str, Operands]:
    """Returns the families of int8: any bytes, the longest carries, and sums that wrap round."""
    shapes = (count, 16, terms), (count, 8, terms)
    a, b = (random_bits(random, 8, shape) for shape in shapes)
    end_a, end_b = (random.choice([0x7F, 0x80, 0xFF], (*shape[:2], 1)).repeat(terms, axis=-1) for shape in shapes)
    c = random_bits(random, 32, (count, 16, 8))
    near_the_end = 2**31 + random.integers(-(2**15), 2**15, c.shape)
    return {
        "ordinary": Operands(a, b, c),
        "carries": Operands(end_a, end_b, c),
        "wrapping": Operands(a, b, near_the_end),
    }
