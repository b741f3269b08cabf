"""From declared arithmetic to error bounds. docs/methods/bounds.md derives each term.

An output's *budget* is the root of the sum of the squares of the largest error that each rounding on the
way to it can make. The last rounding, to the output's dtype, is not in it: checks take that out exactly.
"""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from gpuconform.numerics.arithmetic import Arithmetic, Fft, Transform, Winograd
from gpuconform.numerics.dependence import FP32_ROUNDOFF, INDEPENDENT
from gpuconform.numerics.reference import ConvGeometry, OutOfDomain, Reference, require_finite
from gpuconform.numerics.winograd import error_gain

FALSE_ALARM_CHANCE = 1e-9
"""The chance that a correct kernel fails one check by bad luck."""

MIN_BUDGET = 2.0**-149
FP32_SMALLEST_NORMAL = 2.0**-126
FLOAT64_EXPONENT_BITS = 0x7FF << 52
OPERAND_TRUNCATION = {"tf32": 2.0**-10, "3xtf32": 2.0**-20}
"""The relative error of truncating an operand. Split into two TF32 numbers, it keeps twice the bits."""

ACTIVATION_ERRORS = {"int8": (0.0, 1 / 254), "fp8": (2.0**-4, 2.0**-10 / 448)}
"""The error of quantizing an activation: relative to itself, and relative to the largest magnitude in its row."""

REFERENCE_ERROR = 2.0**-40
PRODUCTS_PER_TRUNCATION = 8
PRODUCTS_PER_SHORT_TRUNCATION = 16
ROUNDINGS_PER_BUTTERFLY = 4
FFTS_PER_CONVOLUTION = 3


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of rounding to nearest."""
    return torch.finfo(dtype).eps / 2


def half_ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The farthest that a real number can lie from each float64 value and still round to it in `dtype`."""
    if not dtype.is_floating_point:
        return torch.zeros_like(values)
    powers_of_two = values.view(torch.int64).bitwise_and(FLOAT64_EXPONENT_BITS).view(torch.float64)
    return powers_of_two.clamp_min_(torch.finfo(dtype).smallest_normal).mul_(roundoff(dtype))


def rounding_budget(
    reference: Reference, arithmetic: Arithmetic, dtype: torch.dtype, averaged: bool = False
) -> torch.Tensor:
    """The budget of each output of a subject that takes and returns `dtype` on the reference's device.

    A Winograd tile's outputs differ in accuracy. Each gets the worst one's budget, or their mean if `averaged`.
    Raises WrongReference if a budget is not finite.
    """
    if reference.spread:
        budget = reference.spread_for(arithmetic).squares.div(reference.runs).sqrt_()
    elif reference.terms:
        budget = squared_budget_of_sums(reference, arithmetic, dtype, reference.on_gpu, averaged).sqrt_()
    else:
        budget = reference.value.new_zeros(reference.value.shape)
    if reference.spread and not budget.sum().isfinite():
        raise OutOfDomain("one rounding error in the formula can make this output infinite or NaN")
    require_finite(budget, "error budget")
    # The float64 reference has errors of its own. A float64 output has them in its budget, and an integer has none.
    own_error = (
        REFERENCE_ERROR if (reference.dtype or dtype).is_floating_point and reference.dtype != torch.float64 else 0.0
    )
    return budget.add_(reference.value.abs(), alpha=own_error).clamp_min_(MIN_BUDGET)


def squared_budget_of_sums(
    reference: Reference, arithmetic: Arithmetic, dtype: torch.dtype, on_gpu: bool, averaged: bool = False
) -> torch.Tensor:
    """The squared budget of outputs that are plain sums, for a subject whose operands have this `dtype`."""
    if not reference.factor_dtype:
        arithmetic = Arithmetic(sums=arithmetic.sums)
    norm = reference.norm if reference.error_norm is None else reference.error_norm
    dependence, squares, total = reference.dependence, norm.square(), reference.unbiased.square()
    partial_sums = products = squares + total
    if dependence is not INDEPENDENT:
        products = torch.maximum(products, dependence.run * squares)
        partial_sums = products + dependence.offsets
    if reference.bias is not None:
        partial_sums = partial_sums.add(reference.bias.square(), alpha=2)
    sums = _sum_roundoff(arithmetic, dtype) ** 2 * (reference.terms * dependence.copies + 2)
    if on_gpu and _takes_tensor_cores(reference, arithmetic):
        count = reference.terms * (3 if arithmetic.operands == "3xtf32" else 1)
        truncations = 1 / PRODUCTS_PER_TRUNCATION + _one_sided_part(reference.terms, squares, total) / 2
        sums = sums + (FP32_ROUNDOFF * count * truncations) ** 2
    if (short := arithmetic.accumulator) and reference.factor_dtype:
        count = min(reference.terms, short.terms or reference.terms)
        truncations = 1 / PRODUCTS_PER_SHORT_TRUNCATION + reference.prevailing_sign / 2
        sums = sums + 4.0 ** (1 - short.bits) * (
            count * torch.as_tensor(dependence.copies).clamp_max(count) + (count * truncations) ** 2
        )
    operands = _operand_error(reference, arithmetic) ** 2
    squared = sums * partial_sums
    if operands:
        squared.add_(products, alpha=operands)
    if reference.row_peak_norm and arithmetic.activations in ACTIVATION_ERRORS:
        peak_norm = ACTIVATION_ERRORS[arithmetic.activations][1] * torch.mul(*reference.row_peak_norm)
        squared += peak_norm.square_() * (products / squares).nan_to_num_(1)
    # Below the normal range a rounding's error no longer shrinks with the value, and products may all vanish.
    squared.add_(squares.sign(), alpha=(reference.terms * MIN_BUDGET / 2) ** 2)

    # A library that chooses among algorithms rounds operands only in the direct ones.
    transformed_operands = 0.0 if isinstance(arithmetic.transform, tuple) else operands
    for transform in usable_transforms(arithmetic, reference.geometry):
        assert reference.geometry is not None
        runs = reference.value.shape[-2:] if averaged and reference.geometry.dense else (1, 1)
        roundings, norm = _transform_terms(transform, reference.geometry, runs)
        in_step = roundings + reference.geometry.channels * (dependence.copies - 1)
        per_norm = _sum_roundoff(arithmetic, dtype) ** 2 * in_step + transformed_operands
        squared.clamp_min_(torch.add(partial_sums, dependence.run * norm.square()).mul_(per_norm))
    return squared


def _takes_tensor_cores(reference: Reference, arithmetic: Arithmetic) -> bool:
    narrow = reference.factor_dtype not in (torch.float32, torch.float64)
    return reference.factor_dtype is not None and (narrow or arithmetic.operands in OPERAND_TRUNCATION)


def beyond_chance(squares: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """Mark the sums whose square, `total`, is too large for terms with random signs and these summed `squares`."""
    return total > element_factor(total.numel()) ** 2 * squares


def _one_sided_part(terms: int, squares: torch.Tensor, total: torch.Tensor) -> torch.Tensor | float:
    """The fraction of the products by which one sign prevails. It is 0 wherever random signs explain the sum."""
    ratio, limit = (total / squares).nan_to_num_(0, math.inf), element_factor(total.numel()) ** 2
    if terms < limit or not ratio.amax() > limit:
        return 0.0
    return functional.threshold(ratio, limit, 0, inplace=True).div_(terms).sqrt_()


def error_scale(operand: torch.Tensor, floor: float = FP32_SMALLEST_NORMAL) -> torch.Tensor:
    """The magnitudes that a float64 operand's rounding errors are relative to: a subnormal errs as the `floor` does."""
    return operand.abs().clamp_min_(floor).mul_(operand != 0)


def element_factor(outputs: int) -> float:
    """The multiple of its budget that no output's error exceeds, by Hoeffding's inequality over all outputs."""
    return math.sqrt(2 * math.log(2 * outputs / FALSE_ALARM_CHANCE))


def sampling_slack(reference: Reference) -> float:
    """The factor by which a spread may fall short of the true budget by chance (Chernoff's bound on chi-squared).

    Only every other run is sure to see a given kind of error.
    """
    chance = FALSE_ALARM_CHANCE / reference.value.numel()
    return math.inf if reference.has_jumps else math.sqrt(2 * math.e * chance ** (-4 / reference.runs))


def mean_square_allowance(reference: Reference, arithmetic: Arithmetic) -> float:
    """The fraction by which a mean of squared errors may exceed their variance by chance (Laurent and Massart)."""
    count = reference.value.numel()
    if reference.spread:
        count = min(count, reference.spread_for(arithmetic).free_errors)
    elif _operand_error(reference, arithmetic):
        count = min(count, reference.independent or count)
    if reference.row_peak_norm and arithmetic.activations in ACTIVATION_ERRORS:
        count = min(count, reference.row_peak_norm[0].numel())
    count = min(count, reference.dependence.free_errors or count)
    tail = -math.log(FALSE_ALARM_CHANCE) / count
    return 2 * math.sqrt(tail) + 2 * tail


def usable_transforms(arithmetic: Arithmetic, geometry: ConvGeometry | None) -> list[Transform]:
    """The declared transforms that could be at work on this convolution."""
    if geometry is None:
        return []
    return [
        transform
        for transform in arithmetic.transforms
        if isinstance(transform, Fft)
        or transform.filter_size is None
        or (geometry.dense and geometry.filter_size == (transform.filter_size, transform.filter_size))
    ]


def _operand_error(reference: Reference, arithmetic: Arithmetic) -> float:
    """The relative budget of one product that comes from rounding its factors."""
    if not reference.factor_dtype:
        return 0.0
    return math.hypot(
        math.sqrt(2) * OPERAND_TRUNCATION.get(arithmetic.operands, 0.0),
        0.0 if arithmetic.operands == "unrounded" else reference.factor_error,
        ACTIVATION_ERRORS.get(arithmetic.activations, (0.0,))[0],
    )


def _sum_roundoff(arithmetic: Arithmetic, dtype: torch.dtype) -> float:
    return max(roundoff(dtype), FP32_ROUNDOFF) if arithmetic.sums == "16-bit" else FP32_ROUNDOFF


def _transform_terms(transform: Transform, geometry: ConvGeometry, runs: Sequence[int]) -> tuple[float, torch.Tensor]:
    """The number of roundings between operands and output, and the magnitude at which they happen."""
    if isinstance(transform, Winograd):
        sides = geometry.filter_size
        gain = math.sqrt(math.prod(error_gain(transform.tile, *axis) for axis in zip(sides, runs, strict=True)))
        roundings = sum(2 * (transform.tile + taps - 1) + taps for taps in sides)
        return geometry.channels + roundings, gain * geometry.peak_norm(transform.tile - 1)
    # Padding to a convenient size at most doubles each side.
    stages = FFTS_PER_CONVOLUTION * math.log2(4 * geometry.pixels)
    return geometry.channels + ROUNDINGS_PER_BUTTERFLY * stages, geometry.peak_norm(None)
