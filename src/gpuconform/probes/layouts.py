"""Memory layouts that hold the same values at other addresses. The bytes between and around them read as NaN."""

from collections.abc import Callable

import torch

POISON = 0xFF
"""A byte that makes a NaN in every floating-point dtype."""

Layout = Callable[[torch.Tensor], torch.Tensor]


def poisoned(count: int, like: torch.Tensor) -> torch.Tensor:
    if like.dtype == torch.bool:
        return torch.ones(count, dtype=torch.bool, device=like.device)
    return torch.full((count * like.element_size(),), POISON, dtype=torch.uint8, device=like.device).view(like.dtype)


def _nested(order: Callable[[list[int]], list[int]]) -> Layout:
    def lay_out(tensor: torch.Tensor) -> torch.Tensor:
        axes = order(list(range(tensor.dim())))
        return tensor.permute(axes).contiguous().permute([axes.index(axis) for axis in range(len(axes))])

    return lay_out


def _spaced(axis: int, step: int = 1, extra: int = 0) -> Layout:
    def lay_out(tensor: torch.Tensor) -> torch.Tensor:
        shape = list(tensor.shape)
        shape[axis] = shape[axis] * step + extra
        buffer = poisoned(torch.Size(shape).numel(), tensor).view(shape).movedim(axis, 0)
        return buffer[: tensor.shape[axis] * step : step].movedim(0, axis).copy_(tensor)

    return lay_out


def _shifted(tensor: torch.Tensor) -> torch.Tensor:
    return poisoned(tensor.numel() + 1, tensor)[1:].view(tensor.shape).copy_(tensor)


def _expanded(axis: int) -> Layout:
    return lambda tensor: tensor.narrow(axis, 0, 1).contiguous().expand(tensor.shape)


# By name: the fewest axes that the layout needs, and the layout. The expanded ones change the values too.
LAYOUTS: dict[str, tuple[int, Layout]] = {
    "transposed": (2, _nested(lambda axes: [*axes[:-2], axes[-1], axes[-2]])),
    "channels-last": (4, _nested(lambda axes: [0, *axes[2:], 1])),
    "with axes 1 and 2 swapped": (4, _nested(lambda axes: [0, 2, 1, *axes[3:]])),
    "with axes 0 and 1 swapped": (3, _nested(lambda axes: [1, 0, *axes[2:]])),
    "sliced by two": (1, _spaced(-1, step=2)),
    "sliced by two along axis 0": (2, _spaced(0, step=2)),
    "cut from rows one longer": (2, _spaced(-1, extra=1)),
    "cut from rows 16 longer": (2, _spaced(-1, extra=16)),
    "cut along axis 1": (3, _spaced(1, extra=3)),
    "one element off alignment": (1, _shifted),
    "expanded along axis 0": (1, _expanded(0)),
    "expanded along axis 1": (2, _expanded(1)),
}
FAMILIES = {
    "transposed": ("transposed",),
    "permuted": ("channels-last", "with axes 1 and 2 swapped", "with axes 0 and 1 swapped"),
    "with gaps": ("sliced by two along axis 0", "cut from rows 16 longer", "cut along axis 1"),
    "unaligned": ("sliced by two", "cut from rows one longer", "one element off alignment"),
    "expanded along axis 0": ("expanded along axis 0",),
    "expanded along axis 1": ("expanded along axis 1",),
}
"""Layouts that kernels tend to treat alike."""


def layouts_of(tensor: torch.Tensor) -> list[str]:
    """A vector of indexes is not expanded, since it would no longer be a valid one."""
    is_index = tensor.dim() == 1 and not tensor.is_floating_point()
    return [name for name, (axes, _) in LAYOUTS.items() if tensor.dim() >= axes and not (is_index and "expand" in name)]


def lay_out(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    return LAYOUTS[layout][1](tensor)
