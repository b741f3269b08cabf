"""Finding the operands on which rounding errors are not independent. See docs/methods/bounds.md.

What adding a product to a partial sum loses depends only on the product and on the sum's exponent, and what rounding
an operand loses only on the operand. Equal numbers therefore make equal errors, which add up in step.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

FP32_ROUNDOFF = 2.0**-24
MIN_LONG_SUM = 48
"""In a shorter sum, even errors that are all in step stay within the budget of independent ones."""

MIN_RUN = 16
SAMPLED_PAIRS, MIN_PAIRS = 2**15, 32
SAMPLED_LINES, SAMPLED_NEIGHBOURS = 1024, 16
NEGLIGIBLE = 1 / 64
MIN_EQUAL_PART = 0.75
"""An operand repeats if this fraction of neighbours is equal. Random signs on one magnitude make half equal."""


@dataclass(frozen=True)
class Dependence:
    """How far an output's errors are from independent. The tensors broadcast to the outputs.

    `copies` is the largest number of equal products in one sum. `run` is the number of products in a row that move a
    partial sum in one direction, or share the rounding error of an operand. `offsets` is the square of what partial
    sums may hold that cancels later. `free_errors` is the number of errors that vary freely among all outputs.
    """

    copies: torch.Tensor | float = 1.0
    run: torch.Tensor | float = 1.0
    offsets: torch.Tensor | float = 0.0
    free_errors: int | None = None


INDEPENDENT = Dependence()


@dataclass(frozen=True)
class SummedAxis:
    """A sum takes `terms` steps along the axis `first` of one operand and the axis `second` of the other."""

    terms: int
    first: int
    second: int


@dataclass(frozen=True)
class _Lines:
    """What each line of an operand along a summed axis is like. The defaults are those of a line of ones."""

    alike: torch.Tensor | float = 1.0
    """The chance that two of its values lose the same when they are added to a large sum."""
    absorbed: torch.Tensor | float = 0.0
    """The mean of the values that are too small to move the sum at all, in roundoffs of that sum."""
    one_sided: torch.Tensor | float = 1.0
    """The square of its sum over that of its magnitudes: 1 if all have one sign, and 0 if `peak` is."""
    peak: torch.Tensor | float = 0.0
    """Its largest squared partial sum over its sum of squares, or 0 if random signs explain that."""


def dependence_of(
    first: torch.Tensor, second: torch.Tensor, summed: Sequence[SummedAxis], norm: torch.Tensor, is_matrix: bool
) -> Dependence:
    """The dependence in sums of products of two operands, whose outputs have this `norm`.

    In a matrix product each output gets that of its own row and column, and otherwise the mean of all.
    """
    found, axis = _of_constant_axes(first, second, summed, norm), max(summed, key=lambda axis: axis.terms)
    if axis.terms < MIN_LONG_SUM:
        return found
    smaller, larger = sorted(((first, axis.first), (second, axis.second)), key=lambda pair: pair[0].numel())
    # Random signs in either factor hide whatever pattern the other has.
    a = _lines(*smaller, is_matrix)
    if not torch.as_tensor((a.one_sided + a.absorbed**2 + a.alike) * axis.terms + a.peak).max() > 1:
        return found
    b = _lines(*larger, is_matrix)
    copies, run = _in_step(a, b, axis.terms)
    # Equal factors that the formula has rounded share one error.
    run = run + axis.terms * (a.alike * b.one_sided + b.alike * a.one_sided)
    if torch.maximum(copies, run).max() < 1 + NEGLIGIBLE:
        return found
    free = found.free_errors
    if is_matrix and max(torch.as_tensor(lines.one_sided).mean() for lines in (a, b)) > 1 / MIN_RUN:
        # All rows then meet much the same sum of a column's errors, or all columns that of a row's.
        free = min(free or norm.numel(), *norm.shape[-2:])
    return Dependence(copies.clamp_min(found.copies), run.clamp_max(axis.terms).clamp_min(found.run), free_errors=free)


def sum_dependence(lines: torch.Tensor, norm: torch.Tensor) -> Dependence:
    """The dependence in sums along the last axis."""
    if lines.shape[-1] < MIN_LONG_SUM:
        return Dependence(free_errors=distinct_outputs(norm)) if repeating_axes(lines) else INDEPENDENT
    copies, run = _in_step(_lines(lines, -1, by_line=True), _Lines(), lines.shape[-1])
    if (free := distinct_outputs(norm)) == norm.numel() and torch.maximum(copies, run).max() < 1 + NEGLIGIBLE:
        return INDEPENDENT
    return Dependence(copies[..., 0], run[..., 0], free_errors=free)


def _in_step(a: _Lines, b: _Lines, terms: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `copies` and `run` of a Dependence, for the products of two lines."""
    copies = 1 + terms * (a.alike * b.alike + a.absorbed**2 * b.one_sided + b.absorbed**2 * a.one_sided)
    run = 1 + a.peak * b.one_sided + b.peak * a.one_sided
    return torch.as_tensor(copies).clamp_max(terms), torch.as_tensor(run).clamp_max(terms)


def _lines(operand: torch.Tensor, axis: int, by_line: bool) -> _Lines:
    """Rounding is symmetric, so values of opposite signs count against each other."""
    lines = operand.movedim(axis, -1)
    if not by_line and (count := lines.shape[:-1].numel()) > SAMPLED_LINES:
        picks = np.unravel_index(np.random.default_rng(count).integers(0, count, SAMPLED_LINES), lines.shape[:-1])
        lines = lines[tuple(torch.as_tensor(pick, device=lines.device) for pick in picks)]
    lines = lines.contiguous()
    terms, magnitude = lines.shape[-1], lines.abs().sum(-1, keepdim=True)
    pairs = min(terms - 1, max(MIN_PAIRS, SAMPLED_PAIRS * terms // lines.numel()))
    sample = lines[..., _pair_positions(terms, pairs, lines.device)] / (magnitude * FP32_ROUNDOFF)[..., None]
    small = sample.abs() <= 1
    absorbed = sample[..., 0, :].where(small[..., 0, :], 0).mean(-1, keepdim=True)
    left, right = sample.masked_fill_(small, math.nan).split((1, 2), -2)
    # Smoothly spread values are as often one to two roundoffs apart as less than one, so only the surplus counts.
    distance = (left.abs() - right.abs()).abs_()
    near, votes = distance <= 2, (left * right).sign_().mul_(1 - 2 * (distance > 1))
    surplus, count = votes.where(near, 0).sum(-1, keepdim=True), near.sum(-1, keepdim=True)
    every = tuple(range(lines.dim() - 1))
    pooled = (surplus.sum(every) - 3 * count.sum(every).sqrt()).amax() / (pairs * magnitude.numel()) if every else 0
    alike = ((surplus - 3 * count.sqrt()).amax(-2).clamp_min(0) * 2 / pairs).clamp_min(pooled).clamp_max(1)
    partial_sums = lines.cumsum(-1)
    one_sided = (partial_sums[..., -1:] / magnitude).square()
    peak = (partial_sums.abs_().amax(-1, keepdim=True) / torch.linalg.vector_norm(lines, dim=-1, keepdim=True)).square()
    found = (alike, absorbed, one_sided.where(peak > MIN_RUN, 0), peak.where(peak > MIN_RUN, 0) / 2)
    return _Lines(*(t.nan_to_num(0).movedim(-1, axis) if by_line else t.nan_to_num(0).mean() for t in found))


@functools.lru_cache(maxsize=256)
def _pair_positions(terms: int, pairs: int, device: torch.device) -> torch.Tensor:
    """Return three rows of positions in a line: a sample, the neighbour of each, and any other one for each."""
    generator = np.random.default_rng(terms)
    sample = generator.permutation(terms - 1)[:pairs]
    others = (sample + generator.integers(1, terms, pairs)) % terms
    return torch.as_tensor(np.stack((sample, sample + 1, others)), device=device)


def _of_constant_axes(
    first: torch.Tensor, second: torch.Tensor, summed: Sequence[SummedAxis], norm: torch.Tensor
) -> Dependence:
    first_axes, second_axes = repeating_axes(first), repeating_axes(second)
    if not first_axes and not second_axes:
        return INDEPENDENT
    shared = [axis for axis in summed if axis.first in first_axes or axis.second in second_axes]
    copies = math.prod(axis.terms for axis in shared if axis.first in first_axes and axis.second in second_axes)
    run = math.prod(
        max(1.0, axis.terms * _common_part(first, axis.first) * _common_part(second, axis.second)) for axis in shared
    )
    # Where one operand is constant along a sum, only the total of the other's errors along it reaches the outputs.
    free = min(
        free_values(first, first_axes | {axis.first for axis in shared}),
        free_values(second, second_axes | {axis.second for axis in shared}),
        distinct_outputs(norm),
    )
    return Dependence(copies, run, free_errors=free)


def repeating_axes(operand: torch.Tensor) -> set[int]:
    """The axes along which an operand is constant, or nearly everywhere so. Zeros make no error and do not count."""
    axes, counts = [axis for axis, size in enumerate(operand.shape) if size > 1], []
    for axis in axes:
        lines, step = operand.movedim(axis, 0), -(-operand.shape[axis] // SAMPLED_NEIGHBOURS)
        left, right = lines[:-1:step], lines[1::step]
        both = left.logical_and(right)
        counts.append(both.logical_and(left == right).count_nonzero() > MIN_EQUAL_PART * both.count_nonzero())
    # One transfer from the device for all axes.
    return (
        {axis for axis, repeats in zip(axes, torch.stack(counts).tolist(), strict=True) if repeats} if axes else set()
    )


def free_values(operand: torch.Tensor, constant_axes: set[int]) -> int:
    """The number of values that are left when each constant axis counts as one."""
    return math.prod(size for axis, size in enumerate(operand.shape) if axis not in constant_axes)


def distinct_outputs(norm: torch.Tensor) -> int:
    """Estimate how many outputs differ. Outputs that are copies of one another have equal norms."""
    # Logarithms fit fp32 at any magnitude, and fp32 hides the order in which float64 summed.
    counts = norm[norm > 0].log2().float().unique(return_counts=True)[1]
    return norm.numel() // int(counts.max()) if len(counts) else norm.numel()


def _common_part(operand: torch.Tensor, axis: int) -> float:
    """The part of the mean square that the means along an axis make up: 1 if constant, 1 / length for random signs."""
    wide = operand.double()
    return float((wide.mean(axis).square().mean() / wide.square().mean()).nan_to_num(0))
