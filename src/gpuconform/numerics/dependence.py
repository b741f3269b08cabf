"""Finding the operands on which rounding errors are not independent. See docs/methods/bounds.md.

What adding a product to a partial sum loses depends only on the product and on the sum's exponent, and what rounding
an operand loses only on the operand. Equal numbers therefore make equal errors, which add up in step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

SAMPLED_NEIGHBOURS = 16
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


def dependence_of(
    first: torch.Tensor, second: torch.Tensor, summed: Sequence[SummedAxis], norm: torch.Tensor
) -> Dependence:
    """The dependence in sums of products of two operands, whose outputs have this `norm`."""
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


def most_copies(rows: torch.Tensor) -> torch.Tensor:
    """For each row, how often its most frequent value occurs. Zeros do not count."""
    ordered, position = rows.sort().values, torch.arange(rows.shape[-1], device=rows.device)
    starts = (ordered != ordered.roll(1, -1)) | (ordered == 0)
    return (position - (position * starts).cummax(-1).values).amax(-1).double() + 1


def _common_part(operand: torch.Tensor, axis: int) -> float:
    """The part of the mean square that the means along an axis make up: 1 if constant, 1 / length for random signs."""
    wide = operand.double()
    return float((wide.mean(axis).square().mean() / wide.square().mean()).nan_to_num(0))
