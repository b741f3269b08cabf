"""Element-wise work on large tensors, in blocks that stay in the CPU's cache."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

BLOCK = 2**16


def blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield matching parts of tensors that broadcast to the first. A small one, or one on a GPU, is a single part."""
    first = tensors[0]
    if first.numel() <= 4 * BLOCK or first.is_cuda:
        yield tensors
        return
    axis = max(range(first.dim()), key=lambda axis: (first.shape[axis] * BLOCK >= first.numel(), -axis))
    step = max(1, BLOCK * first.shape[axis] // first.numel())
    yield from zip(*(tensor.expand(first.shape).split(step, axis) for tensor in tensors), strict=True)


def by_blocks(function: Callable[..., Tensor], *tensors: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Apply an element-wise function whose result has the first tensor's shape."""
    if tensors[0].numel() <= 4 * BLOCK or tensors[0].is_cuda:
        return function(*tensors)
    result = torch.empty(tensors[0].shape, dtype=dtype)
    for part, *parts in blocks(result, *tensors):
        part.copy_(function(*parts))
    return result
