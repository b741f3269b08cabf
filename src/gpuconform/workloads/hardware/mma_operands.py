"""Operands for the tensor cores. Each family stresses one rule of the model, so a mismatch points to that rule."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from gpuconform.workloads.hardware.bit_patterns import in_binades, perturbed, random_bits
from gpuconform.workloads.hardware.formats import FP16, FP32, Bits, FloatFormat

STEPS = 4
ExponentRange = tuple[int, int]
SUBNORMAL_16 = (-FP16.bias, -FP16.bias)


@dataclass(frozen=True)
class Chains:
    """The operands of chains of mma: a is [chains, STEPS, 16, 16], b [chains, STEPS, 8, 16], start [chains, 16, 8]."""

    a: Bits
    b: Bits
    start: Bits


def _drawn(random: Generator, count: int, a: ExponentRange, b: ExponentRange, start: ExponentRange) -> Chains:
    return Chains(
        in_binades(random, FP16, (count, STEPS, 16, 16), *a),
        in_binades(random, FP16, (count, STEPS, 8, 16), *b),
        in_binades(random, FP32, (count, 16, 8), *start),
    )


def _signed_zeros(bits: Bits, format_: FloatFormat) -> Bits:
    """Returns zeros with the same signs."""
    return bits & ~format_.magnitude


def ordinary(random: Generator, count: int) -> Chains:
    return _drawn(random, count, (-3, 1), (-3, 1), (-4, 4))


def carries(random: Generator, count: int) -> Chains:
    """Terms of one sign and one exponent make the longest sums."""
    drawn = _drawn(random, count, (0, 0), (0, 0), (0, 0))
    return Chains(drawn.a & FP16.magnitude, drawn.b & FP16.magnitude, drawn.start & FP32.magnitude)


def wide_exponents(random: Generator, count: int) -> Chains:
    normal = (1 - FP16.bias, FP16.bias)
    return _drawn(random, count, normal, normal, (-60, 60))


def cancellation(random: Generator, count: int) -> Chains:
    """Products nearly cancel in pairs, which exposes the bits that alignment drops."""
    drawn = _drawn(random, count, (-6, 6), (-6, 6), (-20, 4))
    a, b = drawn.a[..., :8], drawn.b[..., :8]
    opposite = perturbed(random, FP16, a) ^ (FP16.magnitude + 1)
    return Chains(np.concatenate([a, opposite], axis=-1), np.concatenate([b, b], axis=-1), drawn.start)


def subnormal_operands(random: Generator, count: int) -> Chains:
    """The subnormals have every length, and none is zero. Their leading zeros use up the aligned bits."""
    drawn = _drawn(random, count, SUBNORMAL_16, (-FP16.bias, -4), (-50, -24))
    fraction = (drawn.a & FP16.magnitude) >> random.integers(0, FP16.fraction_bits, drawn.a.shape)
    return Chains(_signed_zeros(drawn.a, FP16) | np.maximum(fraction, 1), drawn.b | 1, drawn.start)


def zero_products(random: Generator, count: int) -> Chains:
    """Zeros meet huge numbers. If such a product set the alignment, the tiny ones beside it would be lost."""
    drawn = _drawn(random, count, (-14, -10), (-14, -10), (-30, -22))
    huge = in_binades(random, FP16, drawn.b.shape, 10, FP16.bias)
    zero = random_bits(random, 1, (count, STEPS, 1, 16))
    return Chains(np.where(zero, _signed_zeros(drawn.a, FP16), drawn.a), np.where(zero, huge, drawn.b), drawn.start)


def zero_accumulators(random: Generator, count: int) -> Chains:
    drawn = _drawn(random, count, (-14, -8), (-14, -8), (0, 0))
    return Chains(drawn.a, drawn.b, _signed_zeros(drawn.start, FP32))


def idle_accumulators(random: Generator, count: int) -> Chains:
    """With every product zero, an accumulator of any normal size must come through unchanged."""
    drawn = _drawn(random, count, (0, 0), (-14, 15), (1 - FP32.bias, FP32.bias))
    return Chains(_signed_zeros(drawn.a, FP16), drawn.b, drawn.start)


def subnormal_accumulators(random: Generator, count: int) -> Chains:
    drawn = _drawn(random, count, (0, 0), (-14, 15), (-FP32.bias, -FP32.bias))
    return Chains(_signed_zeros(drawn.a, FP16), drawn.b, drawn.start)


def zero_sums(random: Generator, count: int) -> Chains:
    """Products cancel exactly, and take with them an accumulator too small to survive alignment."""
    drawn = _drawn(random, count, (-3, 3), (-3, 3), (-60, -40))
    a, b = drawn.a[..., :8], drawn.b[..., :8]
    opposite = a ^ (FP16.magnitude + 1)
    return Chains(np.concatenate([a, opposite], axis=-1), np.concatenate([b, b], axis=-1), drawn.start)


def signed_zeros(random: Generator, count: int) -> Chains:
    """Every term is zero, and all products of a sum share a sign, so that some sums have only -0 in them."""
    drawn = _drawn(random, count, (0, 0), (0, 0), (0, 0))
    a, b = _signed_zeros(drawn.a[..., :1], FP16), drawn.b[..., :1]
    return Chains(a.repeat(16, axis=-1), b.repeat(16, axis=-1), _signed_zeros(drawn.start, FP32))


FAMILIES: dict[str, Callable[[Generator, int], Chains]] = {
    "ordinary": ordinary,
    "carries": carries,
    "wide-exponents": wide_exponents,
    "cancellation": cancellation,
    "subnormal-operands": subnormal_operands,
    "zero-products": zero_products,
    "zero-accumulators": zero_accumulators,
    "idle-accumulators": idle_accumulators,
    "subnormal-accumulators": subnormal_accumulators,
    "zero-sums": zero_sums,
    "signed-zeros": signed_zeros,
}
