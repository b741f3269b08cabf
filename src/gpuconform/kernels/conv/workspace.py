"""Keeps an algorithm's workspace under a cap, by convolving piece by piece.

A piece is a box of outputs. No sum is split, so each output is computed and rounded as it would be in the whole.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from gpuconform.kernels.conv.stages import overhead
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

CAP_BYTES = 2**31
"""This is the smallest power of two under which no timed layer is split."""

SAMPLES, FILTERS, ROWS, COLUMNS = AXES = range(4)

Extents = tuple[int, ...]
WorkspaceBytes = Callable[[ConvCase], int]


@dataclass(frozen=True)
class Split:
    """How a case is cut: `extents` is the shape of a piece's output. `workspace_bytes` counts the copies too."""

    extents: Extents
    workspace_bytes: int


@functools.lru_cache(maxsize=1024)
def split(workspace_of: WorkspaceBytes, case: ConvCase, element_bytes: int, copied: bool, cap_bytes: int) -> Split:
    """Finds pieces that fit under the cap. `copied` says that the operands must first be made contiguous."""
    held = functools.partial(_held_bytes, workspace_of, case, element_bytes, copied)
    extents, allowed = case.out_shape, _allowed_extents(case)
    while held(extents) > cap_bytes:
        smaller = {
            axis: _with_extent(extents, axis, choices[choices.index(extents[axis]) + 1])
            for axis, choices in enumerate(allowed)
            if extents[axis] > 1
        }
        if not smaller:
            raise ValueError(
                f"a single output of {case} needs {held(extents):,} bytes of workspace, over the cap of "
                f"{cap_bytes:,}; take an algorithm that needs less, such as direct"
            )
        extents = smaller.get(SAMPLES) or max(
            smaller.values(), key=functools.partial(_saving, workspace_of, case, extents)
        )
    # An axis that was cut early may not have been the one at fault.
    for axis in reversed(AXES):
        grown = (_with_extent(extents, axis, extent) for extent in allowed[axis])
        extents = next(candidate for candidate in grown if held(candidate) <= cap_bytes)
    return Split(extents, held(extents))


def in_pieces(convolve: Callable[[ConvInputs], torch.Tensor], inputs: ConvInputs, extents: Extents) -> torch.Tensor:
    """Convolves each piece and assembles the output, which is channels-last if the first piece's is."""
    case, y = inputs.case, None
    for box in itertools.product(*(_spans(case, axis, extents[axis]) for axis in AXES)):
        piece = convolve(_operands(inputs, box))
        if y is None:
            layout = torch.contiguous_format if piece.is_contiguous() else torch.channels_last
            y = torch.empty(case.out_shape, dtype=piece.dtype, device=piece.device, memory_format=layout)
        overhead(y[box].copy_, piece)
        # Otherwise it would be held beside the next one.
        del piece
    assert y is not None
    return y


def _allowed_extents(case: ConvCase) -> list[list[int]]:
    """Lists the extents that each axis may have, largest first. Powers of two cut through few of a kernel's tiles."""

    def halvings(length: int) -> list[int]:
        return [length, *(1 << power for power in reversed(range((length - 1).bit_length())))]

    per_group = case.out_channels // case.groups
    filters = [groups * per_group for groups in halvings(case.groups)] + halvings(per_group)[1:]
    return [halvings(case.batch), filters, *map(halvings, case.out_size)]


def _with_extent(extents: Extents, axis: int, extent: int) -> Extents:
    return (*extents[:axis], extent, *extents[axis + 1 :])


def _run_length(case: ConvCase, axis: int, extent: int) -> int:
    """Returns the length that pieces are cut from. A piece holds whole groups, or filters of a single group."""
    per_group = case.out_channels // case.groups
    return per_group if axis == FILTERS and extent < per_group else case.out_shape[axis]


def _spans(case: ConvCase, axis: int, extent: int) -> list[slice]:
    run = _run_length(case, axis, extent)
    return [
        slice(first + start, first + min(start + extent, run))
        for first in range(0, case.out_shape[axis], run)
        for start in range(0, run, extent)
    ]


def _piece(case: ConvCase, extents: Extents) -> ConvCase:
    """Returns a piece as a case. Where rows or columns are cut, their padding becomes part of the input."""
    groups = max(1, extents[FILTERS] * case.groups // case.out_channels)
    size, padding = list(case.size), list(case.padding)
    for axis, outputs in enumerate(extents[ROWS:]):
        if outputs < case.out_size[axis]:
            size[axis], padding[axis] = (outputs - 1) * case.stride[axis] + case.window[axis], 0
    counts = replace(case, batch=extents[SAMPLES], in_channels=groups * case.group_channels, groups=groups)
    return replace(counts, out_channels=extents[FILTERS], size=(size[0], size[1]), padding=(padding[0], padding[1]))


def _saving(workspace_of: WorkspaceBytes, case: ConvCase, extents: Extents, cut: Extents) -> float:
    """Returns the bytes that a cut saves, per fraction of outputs cut off. It ignores copies: a first cut adds one."""
    return (workspace_of(_piece(case, extents)) - workspace_of(_piece(case, cut))) / (
        1 - math.prod(cut) / math.prod(extents)
    )


def _held_bytes(
    workspace_of: WorkspaceBytes, case: ConvCase, element_bytes: int, copied: bool, extents: Extents
) -> int:
    """Takes the worst piece: the last along an axis may be smaller, and so get a plan that needs more."""
    lengths = ({extent, _run_length(case, axis, extent) % extent or extent} for axis, extent in enumerate(extents))
    pieces = [_piece(case, shape) for shape in itertools.product(*lengths)]
    return max(workspace_of(piece) + element_bytes * _copied_elements(case, piece, copied) for piece in pieces)


def _copied_elements(case: ConvCase, piece: ConvCase, copied: bool) -> int:
    x = math.prod(piece.x_shape) if copied or piece.out_size != case.out_size or piece.groups < case.groups else 0
    weights = math.prod(piece.weight_shape) + piece.out_channels * piece.bias if copied else 0
    return x + weights + (math.prod(piece.out_shape) if piece.out_shape != case.out_shape else 0)


def _operands(inputs: ConvInputs, box: tuple[slice, ...]) -> ConvInputs:
    case, filters = inputs.case, box[FILTERS]
    piece = _piece(case, tuple(span.stop - span.start for span in box))
    first = filters.start * case.groups // case.out_channels * case.group_channels
    x = inputs.x[box[SAMPLES], first : first + piece.in_channels]
    if piece.out_size != case.out_size:
        corner = [box[ROWS + a].start * case.stride[a] - case.padding[a] + piece.padding[a] for a in (0, 1)]
        x = overhead(_window, x, corner, piece)
    bias = None if inputs.bias is None else inputs.bias[filters]
    return inputs._replace(x=x, weight=inputs.weight[filters], bias=bias, padding=piece.padding, groups=piece.groups)


def _window(x: torch.Tensor, corner: list[int], piece: ConvCase) -> torch.Tensor:
    """Returns the piece's input, with zeros where it lies outside x."""
    inside = window = x.new_zeros(piece.x_shape)
    for axis, start in enumerate(corner, ROWS):
        first, last = max(start, 0), min(start + window.shape[axis], x.shape[axis])
        if last <= first:
            return window
        x, inside = x.narrow(axis, first, last - first), inside.narrow(axis, first - start, last - first)
    inside.copy_(x)
    return window
