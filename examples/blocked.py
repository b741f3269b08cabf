"""A convolution with one bug, which docs/kernels/failures.md tracks down."""

import torch

import gpuconform

BLOCK = 8


@gpuconform.conv2d(
    "blocked",
    dtypes=[torch.float32],
    devices=["cpu", "cuda"],
    supports=lambda case: None if case.groups == 1 else "one group only",
)
def blocked(x, weight, bias, stride, padding, dilation, groups):
    """Computes the filters in blocks, as a GPU kernel computes them in tiles."""
    filters, _, *taps = weight.shape
    rows, columns = (
        (x.shape[2 + a] + 2 * padding[a] - dilation[a] * (taps[a] - 1) - 1) // stride[a] + 1 for a in (0, 1)
    )
    windows = torch.nn.functional.unfold(x, taps, dilation, padding, stride)
    y = x.new_zeros(len(x), filters, rows * columns)
    for block in range(filters // BLOCK):
        tile = slice(block * BLOCK, (block + 1) * BLOCK)
        y[:, tile] = weight[tile].flatten(1) @ windows
    return (y if bias is None else y + bias[:, None]).unflatten(2, (rows, columns))
