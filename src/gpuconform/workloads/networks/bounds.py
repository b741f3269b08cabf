"""What declared arithmetic allows a layer with trained weights, and the logits.

docs/reference/workloads/networks.md derives both.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from gpuconform.numerics.bounds import (
    FP32_ROUNDOFF,
    OPERAND_TRUNCATION,
    PRODUCTS_PER_TRUNCATION,
    half_ulp,
    rounding_budget,
    roundoff,
)
from gpuconform.numerics.reference import Reference, WrongReference
from gpuconform.operators.conv2d.case import ConvInputs
from gpuconform.operators.conv2d.reference import host_terms, taps
from gpuconform.operators.subjects import Subject


def for_trained_weights(answer: Reference, inputs: ConvInputs) -> Reference:
    """The same answer, with room for partial sums of products whose signs follow their position in the filter."""
    case = inputs.case
    filters, magnitudes = inputs.weight.double().unflatten(0, (case.groups, -1)), torch.zeros_like(answer.value)
    for row, column, view in taps(case, inputs.x.double()):
        magnitudes += (filters[..., row, column] @ view.flatten(-2)).abs_().view(case.out_shape)
    _audit_largest(magnitudes, inputs)
    farthest = (magnitudes + answer.unbiased.abs()) / 2
    walk = answer.norm.square() * max(1, math.prod(case.filter_size) / 4)
    # The budget adds the square of the sum itself.
    return replace(answer, norm=(walk + (farthest.square() - answer.unbiased.square()).clamp_min(0)).sqrt())


def _audit_largest(magnitudes: torch.Tensor, inputs: ConvInputs) -> None:
    """They widen the bound, so the CPU recomputes the largest. NaN counts as largest."""
    index = tuple(int(i) for i in np.unravel_index(int(magnitudes.argmax()), magnitudes.shape))
    (products, _), found = host_terms(inputs)(index), float(magnitudes[index])
    expected = float(np.abs(products.sum(0)).sum())
    if not abs(found - expected) <= products.size * np.finfo(np.float64).eps * np.abs(products).sum():
        raise WrongReference(f"float64 on {magnitudes.device} gave partial sums of {found!r}, the CPU {expected!r}")


def allowed_over_plain(answer: Reference, plain: torch.Tensor, subject: Subject) -> float:
    """The RMS error that a subject may have on a layer, over that which plain torch has."""
    dtype = subject.dtype
    limits = rounding_budget(answer, subject.arithmetic, dtype, averaged=True).square()
    limits += half_ulp(answer.value, dtype).square()
    if subject.arithmetic.bias == "after-rounding":
        limits += half_ulp(answer.unbiased, dtype).square()
    # An error spread evenly up to a limit has a third of the limit's square as its variance.
    rounding = half_ulp(answer.value, dtype).square().mean() / 3
    # A layer that plain torch happens to get exactly right would otherwise lift the bound to infinity.
    return math.sqrt(float(limits.mean() / 3 / (plain.double() - answer.value).square().mean().maximum(rounding)))


def shrinkage(answer: Reference, subject: Subject) -> float:
    """The part by which truncation may make all of a layer's outputs too small."""
    operands = subject.arithmetic.operands
    # Each of two operands loses half of its limit on average.
    lost = OPERAND_TRUNCATION.get(operands, 0.0)
    if (answer.value.is_cuda or answer.for_gpu) and (lost or subject.dtype != torch.float32):
        lost += FP32_ROUNDOFF * answer.terms * (3 if operands == "3xtf32" else 1) / PRODUCTS_PER_TRUNCATION
    return lost


def worst_plain_error(terms: list[int], dtype: torch.dtype) -> float:
    """The relative error of the logits if each layer's sums and rounding did their worst, all in one direction."""
    return sum(FP32_ROUNDOFF * math.sqrt(count + 2) + roundoff(dtype) for count in terms)
