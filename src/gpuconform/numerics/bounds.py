"""From declared arithmetic to error bounds. docs/bounds.md derives each term.

An output's *budget* is the root of the sum of the squares of the largest error that each rounding on the
way to it can make. The last rounding, to the output's dtype, is not in it: checks take that out exactly.
"""

import math
from collections.abc import Sequence

import torch

from gpuconform.numerics.arithmetic import Arithmetic, Fft, Transform, Winograd
from gpuconform.numerics.reference import Filtering, Reference
from gpuconform.numerics.winograd import error_gain

FALSE_ALARM_CHANCE = 1e-9
"""Of one check on a sound subject."""

FP32_ROUNDOFF = 2.0**-24
SMALLEST_BUDGET = 2.0**-149
OPERAND_TRUNCATION = {"tf32": 2.0**-10, "3xtf32": 2.0**-20}
"""Of each operand. Split into two TF32 numbers, it keeps twice the bits."""

PRODUCTS_PER_TRUNCATION = 8
ROUNDINGS_PER_BUTTERFLY = 4
FFTS_PER_CONVOLUTION = 3


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of rounding to nearest."""
    return torch.finfo(dtype).eps / 2


def half_ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The farthest that a real number can lie from each float64 value and still round to it in `dtype`."""
    magnitudes = values.abs().clamp_min(torch.finfo(dtype).smallest_normal)
    return magnitudes / torch.frexp(magnitudes).mantissa * (roundoff(dtype) / 2)


def rounding_budget(
    reference: Reference, arithmetic: Arithmetic, dtype: torch.dtype, averaged: bool = False
) -> torch.Tensor:
    """The budget of each output of a subject that takes and returns `dtype` on the reference's device.

    A Winograd tile's outputs differ in accuracy. Each gets the worst one's budget, or their mean if `averaged`.
    """
    on_gpu = reference.for_gpu or reference.value.is_cuda
    if reference.own_budget:
        return reference.own_budget(arithmetic, dtype, on_gpu).clamp_min(SMALLEST_BUDGET)
    products = reference.norm.square() + reference.unbiased.square()
    partial_sums = products if reference.bias is None else products + 2 * reference.bias.square()
    sums = squared_sum_error(reference.terms, arithmetic, dtype, on_gpu)
    operands = _operand_error(reference, arithmetic, dtype) ** 2
    squared = sums * partial_sums + operands * products

    # A library that chooses among algorithms rounds operands only in the direct ones.
    transformed_operands = 0.0 if isinstance(arithmetic.transform, tuple) else operands
    for transform in usable_transforms(arithmetic, reference.filtering):
        assert reference.filtering is not None
        runs = reference.value.shape[-2:] if averaged and reference.filtering.dense else (1, 1)
        roundings, norm = _transform_terms(transform, reference.filtering, runs)
        per_norm = _sum_roundoff(arithmetic, dtype) ** 2 * roundings + transformed_operands
        squared = torch.maximum(squared, per_norm * (norm.square() + partial_sums))
    return squared.sqrt().clamp_min(SMALLEST_BUDGET)


def squared_sum_error(terms: int, arithmetic: Arithmetic, dtype: torch.dtype, on_gpu: bool) -> float:
    """The squared budget of adding up products, relative to the mean square of the partial sums."""
    squared = _sum_roundoff(arithmetic, dtype) ** 2 * (terms + 2)
    if on_gpu and (dtype != torch.float32 or arithmetic.operands in OPERAND_TRUNCATION):
        products = terms * (3 if arithmetic.operands == "3xtf32" else 1)
        squared += (FP32_ROUNDOFF * products / PRODUCTS_PER_TRUNCATION) ** 2
    return squared


def product_error(arithmetic: Arithmetic) -> float:
    """The relative budget of one product that comes from truncating both operands."""
    return math.sqrt(2) * OPERAND_TRUNCATION.get(arithmetic.operands, 0.0)


def element_factor(outputs: int) -> float:
    """Budgets that no output's error exceeds (Hoeffding's inequality, over all outputs)."""
    return math.sqrt(2 * math.log(2 * outputs / FALSE_ALARM_CHANCE))


def mean_square_allowance(reference: Reference, arithmetic: Arithmetic, dtype: torch.dtype) -> float:
    """By what part chance may lift a mean of squared errors over their variance (Laurent and Massart's tail)."""
    count = reference.value.numel()
    if reference.own_budget or _operand_error(reference, arithmetic, dtype):
        count = min(count, reference.independent)
    tail = -math.log(FALSE_ALARM_CHANCE) / count
    return 2 * math.sqrt(tail) + 2 * tail


def usable_transforms(arithmetic: Arithmetic, filtering: Filtering | None) -> list[Transform]:
    """The declared transforms that could be at work on this convolution."""
    if filtering is None:
        return []
    return [
        transform
        for transform in arithmetic.transforms
        if isinstance(transform, Fft)
        or transform.filter_size is None
        or (filtering.dense and filtering.filter_size == (transform.filter_size, transform.filter_size))
    ]


def _operand_error(reference: Reference, arithmetic: Arithmetic, dtype: torch.dtype) -> float:
    """The relative budget of one product that comes from rounding its operands."""
    return roundoff(dtype) if reference.dequantized and arithmetic.operands == "exact" else product_error(arithmetic)


def _sum_roundoff(arithmetic: Arithmetic, dtype: torch.dtype) -> float:
    return roundoff(dtype) if arithmetic.sums == "16-bit" else FP32_ROUNDOFF


def _transform_terms(transform: Transform, filtering: Filtering, runs: Sequence[int]) -> tuple[float, torch.Tensor]:
    """The number of roundings between operands and output, and the magnitude at which they happen."""
    if isinstance(transform, Winograd):
        sides = filtering.filter_size
        gain = math.sqrt(math.prod(error_gain(transform.tile, *axis) for axis in zip(sides, runs, strict=True)))
        roundings = sum(2 * (transform.tile + taps - 1) + taps for taps in sides)
        return filtering.channels + roundings, gain * filtering.peak_norm(transform.tile - 1)
    # Padding to a convenient size at most doubles each side.
    stages = FFTS_PER_CONVOLUTION * math.log2(4 * filtering.pixels)
    return filtering.channels + ROUNDINGS_PER_BUTTERFLY * stages, filtering.peak_norm(None)
