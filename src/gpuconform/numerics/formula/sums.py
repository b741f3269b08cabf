"""The error rules of steps that add many terms: products, reductions, scans and scatters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpuconform.numerics.bounds import FP32_SMALLEST_NORMAL, error_scale
from gpuconform.numerics.dependence import INDEPENDENT, dependence_of, sum_dependence
from gpuconform.numerics.formula import steps
from gpuconform.numerics.formula.pointwise import ULP
from gpuconform.numerics.formula.products import Product, product_of
from gpuconform.numerics.formula.program import Step
from gpuconform.numerics.reference import Reference

SAMPLED_VALUES = 4096


def product_reference(
    step: Step,
    args: Sequence[Any],
    value: Tensor,
    rounded_to: Sequence[torch.dtype | None] = (None, None),
    plain: bool = False,
) -> Reference:
    """Describe a product step as sums of products. `rounded_to` holds the dtype that each factor was rounded to.

    `plain` takes the errors to be independent and the factors to be normal numbers, which can only lower the budget.
    """
    product = product_of(step.name, args)
    factors, is_matrix = (product.first, product.second), step.name in ("mm", "bmm")
    norm, row_peak_norm = _norms(product, is_matrix)
    scales = [
        factor if plain else _error_scale(factor, dtype) for factor, dtype in zip(factors, rounded_to, strict=True)
    ]
    subnormal = any(scale is not factor for scale, factor in zip(scales, factors, strict=True))
    rounded = [(factor, dtype) for factor, dtype in zip(factors, rounded_to, strict=True) if dtype]
    sources = [step.args[position].source_dtype for position in product.positions]
    return Reference(
        value,
        norm,
        math.prod(axis.terms for axis in product.summed),
        independent=min([_distinct(factor) for factor, _ in rounded] or [factor.numel() for factor in factors]),
        bias=product.bias,
        factor_dtype=min(sources, key=lambda dtype: dtype.itemsize),
        factor_error=math.hypot(*(torch.finfo(dtype).eps / 2 for _, dtype in rounded)),
        error_norm=product.contract(*(scale.square() for scale in scales)).sqrt_() if subnormal else None,
        row_peak_norm=row_peak_norm,
        dependence=INDEPENDENT if plain else dependence_of(*factors, product.summed, norm, is_matrix),
    )


def sum_reference(args: Sequence[Any], value: Tensor, plain: bool = False) -> Reference:
    """Describe an `aten.sum` as sums of terms. `plain` takes their errors to be independent."""
    x = args[0].double()
    axes = sorted(axis % max(1, x.dim()) for axis in (args[1] if len(args) > 1 and args[1] else range(x.dim())))
    terms = x.numel() // max(1, value.numel())
    lines = x.movedim(axes[: x.dim()], list(range(-min(len(axes), x.dim()), 0))).reshape(*value.shape, terms)
    norm = torch.linalg.vector_norm(lines, dim=-1)
    return Reference(
        value, norm, terms, independent=x.numel(), dependence=INDEPENDENT if plain else sum_dependence(lines, norm)
    )


def accumulation_error(step: Step, args: Sequence[Any], kwargs: dict[str, Any], value: Tensor) -> Tensor:
    """Return the budget of a scan, a scatter or a pooling, in roundoffs."""
    x, name = args[0].double(), step.name
    if name in ("prod", "cumprod", "logcumsumexp"):
        terms = x.numel() // value.numel() if name == "prod" else x.size(args[1]) if x.dim() else 1
        # Each step of a scan of logarithms takes an exponential and a logarithm.
        return math.sqrt(terms) * (value.abs() + (5 * ULP if name == "logcumsumexp" else 0))

    def applied_to(change: Any) -> Tensor:
        changed = [change(a) if isinstance(a, Tensor) and a.is_floating_point() else a for a in (x, *args[1:])]
        return step.op(*changed, **kwargs).abs_()  # type: ignore[no-any-return]

    squares = applied_to(torch.square)
    if name in steps.WINDOWED_SUMS:
        # Few values meet in a window, so this takes the worst case: all of them are equal.
        terms = applied_to(torch.ones_like).max().clamp_min(x.numel() / value.numel())
        terms = terms.clamp_min(math.prod(args[1]) if name.startswith("avg_pool") and "back" not in name else 4)
        return applied_to(torch.abs).mul_(terms + 2)
    source = torch.atleast_1d(x if name == "cumsum" else args[2] if "index_put" in name else args[3])
    terms, share, run = applied_to(torch.ones_like), 0.0, 1.0
    for axis in range(source.dim()) if "index_put" in name else [args[1]]:
        lines = source.movedim(axis, -1)
        dependence = sum_dependence(lines, lines[..., 0])
        share = max(share, (float(torch.as_tensor(dependence.copies).max()) - 1) / lines.shape[-1])
        run = max(run, float(torch.as_tensor(dependence.run).max()))
    # Scattered terms may arrive in any order, and a scan has passed through every earlier sum.
    partial_sums = value.square().cummax(axis).values if name == "cumsum" else value.square()
    partial_sums += squares * terms.clamp_max(1 if name == "cumsum" else run)
    return torch.sqrt(terms * (1 + share * terms) * partial_sums)


def _error_scale(factor: Tensor, rounded_to: torch.dtype | None) -> Tensor:
    """Return the factor itself, unless it has values so small that their errors are not relative to them."""
    floor = torch.finfo(rounded_to).smallest_normal if rounded_to else FP32_SMALLEST_NORMAL
    small = factor.abs().nan_to_num_(0).neg_()
    if not small.numel() or functional.threshold(small, -floor, 0, inplace=True).amin() == 0:
        return factor
    return factor if rounded_to and torch.equal(small.to(rounded_to).double(), small) else error_scale(factor, floor)


def _distinct(factor: Tensor) -> int:
    """Estimate how many rounding errors a factor has. Equal values, as of quantized weights, have equal errors."""
    sample = factor.take(torch.arange(SAMPLED_VALUES, device=factor.device) * 1_000_003 % factor.numel())
    distinct = len(sample.unique())
    return distinct if 8 * distinct < SAMPLED_VALUES else factor.numel()


def _norms(product: Product, is_matrix: bool) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """Return the `norm` and the `row_peak_norm` of a Reference."""
    first, second = product.first.square(), product.second.square()
    norm = product.contract(first, second).sqrt_()
    return norm, (first.amax(-1, keepdim=True).sqrt_(), second.sum(-2, keepdim=True).sqrt_()) if is_matrix else None
