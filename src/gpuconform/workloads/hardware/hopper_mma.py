"""A bit-exact model of Hopper's mma.m16n8k16 for finite fp16 operands and fp32 accumulators, in integer arithmetic."""

import numpy as np

from gpuconform.workloads.hardware.formats import FP16, FP32, Bits

ARCHITECTURE = "sm_90"
ALIGNED_FRACTION_BITS = 25
# Below every real exponent, so that a term of zero never decides the alignment.
NO_EXPONENT = -FP32.bias


def mma(a: Bits, b: Bits, c: Bits) -> Bits:
    """Returns a [..., 16, 16] times the transpose of b [..., 8, 16], plus c [..., 16, 8].

    The 17 terms of a sum are aligned to the largest exponent and truncated, then added exactly, and the sum is
    truncated to fp32. A product is not normalized: its exponent is the sum of its operands'.
    """
    a_negative, a_exponent, a_significand = FP16.split(a[..., :, None, :])
    b_negative, b_exponent, b_significand = FP16.split(b[..., None, :, :])
    c_negative, c_exponent, c_significand = FP32.split(c[..., None])
    products = a_significand * b_significand << (ALIGNED_FRACTION_BITS - 2 * FP16.fraction_bits)
    sizes = np.concatenate([products, c_significand << (ALIGNED_FRACTION_BITS - FP32.fraction_bits)], axis=-1)
    negative = np.concatenate([a_negative ^ b_negative, c_negative], axis=-1)
    exponents = np.where(sizes, np.concatenate([a_exponent + b_exponent, c_exponent], axis=-1), NO_EXPONENT)

    largest = exponents.max(axis=-1)
    aligned = sizes >> np.minimum(largest[..., None] - exponents, 63)
    total = np.where(negative, -aligned, aligned).sum(axis=-1)

    size = np.abs(total)
    excess = np.maximum(np.frexp(size)[1] - (FP32.fraction_bits + 1), 0)
    # Nothing is left to round: only an accumulator passed through can be subnormal. An integer has no -0.
    return FP32.encode(np.ldexp(np.sign(total) * (size >> excess << excess), largest - ALIGNED_FRACTION_BITS))


def chained(a: Bits, b: Bits, start: Bits) -> Bits:
    """Returns the accumulators [chains, steps + 1, 16, 8], from `start` to those after the last instruction."""
    sums = [start]
    for step in range(a.shape[1]):
        sums.append(mma(a[:, step], b[:, step], sums[-1]))
    return np.stack(sums, axis=1)
