"""The bounds of numerics/checks.py, as the numbers that `Reproducer.problem` takes."""

from dataclasses import replace
from typing import Any

import torch

from gpuconform.numerics.bounds import element_factor, half_ulp, mean_square_allowance, rounding_budget
from gpuconform.numerics.exact import is_exact_on_integers
from gpuconform.numerics.reference import MAX_RUNS, Reference
from gpuconform.operators.subjects import Subject


def limits_of(reference: Reference, subject: Subject, exact: bool) -> dict[str, Any]:
    dtype, value, arithmetic = reference.dtype or subject.dtype, reference.value, subject.arithmetic
    limits: dict[str, Any] = {"dtype": dtype, "value": value}
    twice = reference.bias is not None and arithmetic.bias == "after-rounding" and subject.dtype != torch.float32
    first_rounding = half_ulp(reference.unbiased.to(dtype).double(), dtype).nan_to_num(posinf=0) if twice else 0.0
    if not value.numel() or (exact and is_exact_on_integers(arithmetic)):
        return limits | ({"bound": first_rounding} if twice else {})
    finite = value.isfinite()
    reference = replace(reference, value=value.where(finite, 0), norm=reference.norm.where(finite, 0), runs=MAX_RUNS)
    bound = element_factor(value.numel()) * rounding_budget(reference, arithmetic, subject.dtype)
    limits["bound"] = bound.clamp_min(0.5 * exact) + first_rounding
    if exact or not dtype.is_floating_point:
        return limits
    last_rounding = half_ulp(reference.value, dtype).square() / 3
    variance = rounding_budget(reference, arithmetic, subject.dtype, averaged=True).square() / 3
    if twice:
        variance += half_ulp(reference.unbiased, dtype).square() / 3 + last_rounding
    total = variance + last_rounding
    mean_square = float((variance / total).mean()) + mean_square_allowance(reference, arithmetic)
    return limits | {"variance": total, "mean_square": mean_square}
