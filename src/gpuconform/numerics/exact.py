"""Sizing integer operands so that a sound subject makes no error before it rounds the output."""

import math

import torch

from gpuconform.numerics.arithmetic import Arithmetic, Winograd

FP32_EXACT_INTEGERS = 2**24
WINOGRAD_HEADROOM = 32
"""F(2×2, 3×3) works in quarters, on sums up to 64/9 times those of the direct algorithm."""

ROUNDED_OUTPUT_RMS = 4096
"""Outputs of this size must mostly round in fp16, whose last odd integer is 2,047, and are far from overflow."""


def is_exact_on_integers(arithmetic: Arithmetic) -> bool:
    """Whether no step but the last can round. F(2×2, 3×3) is the one transform with only powers of two in it."""
    exact_transforms = () if "tf32" in arithmetic.operands else (Winograd(2, filter_size=3),)
    strict = arithmetic.sums == arithmetic.intermediates == "fp32" and arithmetic.activations == "unquantized"
    return strict and all(transform in exact_transforms for transform in arithmetic.transforms)


def widest_operand(terms: int, dtype: torch.dtype, arithmetic: Arithmetic) -> int:
    """The limit on one operand when all others are −1, 0 or 1: it needs every bit that the subject claims to keep."""
    bits = {"tf32": 11, "3xtf32": 21}.get(arithmetic.operands) or 1 - round(math.log2(torch.finfo(dtype).eps))
    room = FP32_EXACT_INTEGERS // ((terms + 1) * (WINOGRAD_HEADROOM if arithmetic.transforms else 1))
    return max(1, min((1 << bits) - 1, room))


def largest_product(terms: int, dtype: torch.dtype, arithmetic: Arithmetic) -> int:
    """The limit on max|x| × max|w| for uniformly drawn integers."""
    if not is_exact_on_integers(arithmetic):
        return 1
    if dtype == torch.float32:
        return max(1, FP32_EXACT_INTEGERS // (WINOGRAD_HEADROOM * terms))
    # Uniform operands have a third of their limits' product as the RMS of a product.
    return max(1, min(round(3 * ROUNDED_OUTPUT_RMS / math.sqrt(terms)), FP32_EXACT_INTEGERS // terms))
