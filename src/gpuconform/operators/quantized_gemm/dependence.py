"""When the rounding errors of a quantized product are not independent. docs/methods/bounds.md derives each term.

Quantized weights always repeat: a group has at most 2^bits values, and their mean is not 0. Activations with random
signs hide both. Those with a mean of their own, such as constant ones, do not.
"""

from collections.abc import Iterable

import torch

from gpuconform.numerics.bounds import beyond_chance
from gpuconform.numerics.dependence import (
    INDEPENDENT,
    Dependence,
    distinct_outputs,
    free_values,
    most_copies,
    repeating_axes,
)
from gpuconform.operators.quantized_gemm.case import Weights

Tables = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""Codes, zeros and scales in float64, each with one row for an output and one column for a term."""


def product_dependence(x: torch.Tensor, weights: Weights, norm: torch.Tensor, rows_at_once: int) -> Dependence:
    """The dependence in float64 `x` times the transposed weights."""
    parts = (_tables(weights, slice(first, first + rows_at_once)) for first in range(0, norm.shape[1], rows_at_once))
    return _dependence(x, weights, 1, parts, weights.group_index, norm)


def gradient_dependence(upstream: torch.Tensor, weights: Weights, norm: torch.Tensor) -> Dependence:
    """The dependence in float64 `upstream` times the weights. That sum crosses no groups, so it counts as one."""
    parts = ((codes.T, zeros.T, scales.T) for codes, zeros, scales in map(_tables, [weights]))
    return _dependence(upstream, weights, 0, parts, weights.group_index.new_zeros(len(weights.codes)), norm)


def _tables(weights: Weights, rows: slice = slice(None)) -> Tables:
    zeros, scales = (table[rows].double()[:, weights.group_index] for table in (weights.zeros, weights.scales))
    return weights.codes[rows].double(), zeros, scales


def _dependence(
    x: torch.Tensor, weights: Weights, summed: int, parts: Iterable[Tables], groups: torch.Tensor, norm: torch.Tensor
) -> Dependence:
    """`summed` is the axis of the weights that the sum runs along. `parts` is read only where it is needed."""
    x_axes, code_axes, scale_axes = map(repeating_axes, (x, weights.codes + 1, weights.scales))
    terms, squares, total = x.shape[1], x.square().sum(1, keepdim=True), x.sum(1, keepdim=True).square()
    one_sided = beyond_chance(squares, total) | (1 in x_axes)
    has_mean = bool(one_sided.any())
    if not (has_mean or x_axes or code_axes or scale_axes):
        return INDEPENDENT

    free = min(distinct_outputs(norm), free_values(weights.scales, scale_axes))
    if has_mean or summed in code_axes:
        # All rows of x then meet much the same sum of a column's errors, or all columns that of a row's.
        free = min(free, *norm.shape)
    else:
        return Dependence(free_errors=free)

    mean_square = (total / terms**2).where(one_sided, 0)
    weight_copies, offsets = [], []
    for codes, zeros, scales in parts:
        # Terms are alike if their codes and scales are. The half keeps a code of 0 from hiding its scale.
        weight_copies.append(most_copies((codes + 0.5) * scales) if has_mean else codes.new_ones(len(codes)))
        # A kernel may sum the codes of a group first, and take the zero off afterwards.
        reach = torch.maximum(codes, zeros.abs()) * scales.abs()
        by_group = reach.new_zeros(len(reach), int(groups.max()) + 1).index_add_(1, groups, reach)
        offsets.append(x.square() @ reach.square().T + mean_square * by_group.square().sum(1))
    alike = torch.cat(weight_copies)
    copies = most_copies(x)[:, None].where(one_sided, 1) * alike / terms
    run = (mean_square * terms / squares).nan_to_num(0) * alike
    return Dependence(copies.clamp_min(1), run.clamp_min(1), torch.cat(offsets, 1), free)
