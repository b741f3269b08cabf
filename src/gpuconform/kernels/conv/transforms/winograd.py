"""Winograd's F(2×2, 3×3): 16 multiplications for four outputs, in place of 36."""

from pathlib import Path

import torch

from gpuconform.device.cuda import Source, read_source
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.kernels.conv.transforms.tiling import Tiling
from gpuconform.numerics.winograd import matrices
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

TILE, TAPS = 2, 3
SIDE = TILE + TAPS - 1


def source() -> Source:
    return read_source(Path(__file__).with_suffix(".cu"))


def why_not(case: ConvCase) -> str | None:
    if case.filter_size != (TAPS, TAPS):
        return "F(2×2, 3×3) needs a 3×3 filter, not {}×{}".format(*case.filter_size)
    if case.stride != (1, 1) or case.dilation != (1, 1):
        return "F(2×2, 3×3) shares products between neighbouring outputs, so it needs stride and dilation 1"
    return None


def workspace_bytes(case: ConvCase) -> int:
    tiles = Tiling(case, (SIDE, SIDE)).count * (case.in_channels + case.out_channels)
    return (tiles + case.out_channels * case.group_channels) * SIDE * SIDE * torch.float32.itemsize


def on_cuda(inputs: ConvInputs) -> torch.Tensor:
    case = inputs.case
    tiling = Tiling(case, (SIDE, SIDE))
    shapes = case.as_struct(), tiling.as_struct()
    u = inputs.x.new_empty(SIDE * SIDE, case.out_channels, case.group_channels)
    v = inputs.x.new_empty(SIDE * SIDE, case.in_channels, tiling.count)
    y = inputs.x.new_empty(case.out_shape)
    overhead(source().launch_each, "transform_filters", u[0].numel(), inputs.weight, u, u[0].numel())
    overhead(source().launch_each, "transform_inputs", v[0].numel(), inputs.x, v, *shapes)
    m = multiply(case, u, v)
    overhead(source().launch_each, "transform_outputs", m[0].numel(), m, inputs.bias, y, *shapes)
    return y


def on_cpu(inputs: ConvInputs, tile: int = TILE) -> torch.Tensor:
    """Computes F(tile × tile, r × r) for the filter's r, and so serves winograd_tuned.py too."""
    case = inputs.case
    tiling = tiling_for(case, tile)
    output, filter_, input_ = (torch.from_numpy(matrix).float() for matrix in matrices(tile, case.filter_size[0]))
    u = overhead(lambda: _transform(filter_, inputs.weight.permute(2, 3, 0, 1)).contiguous())
    v = overhead(lambda: _transform(input_, tiling.cut(inputs.x).permute(2, 3, 1, 0)).contiguous())
    m = multiply(case, u.flatten(0, 1), v.flatten(0, 1)).unflatten(0, tiling.size)
    return overhead(lambda: inputs.add_bias(tiling.join(_transform(output, m).permute(3, 2, 0, 1))))


def tiling_for(case: ConvCase, tile: int) -> Tiling:
    side = tile + case.filter_size[0] - 1
    return Tiling(case, (side, side))


def multiply(case: ConvCase, u: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Multiplies the transformed filters `u` and tiles `v`, with one matrix product for each point and group."""
    products = len(u) * case.groups
    m = convolution(torch.bmm, u.view(products, -1, case.group_channels), v.view(products, case.group_channels, -1))
    return m.view(len(u), case.out_channels, -1)


def _transform(matrix: torch.Tensor, tiles: torch.Tensor) -> torch.Tensor:
    """Returns matrix · tile · matrixᵀ, for tiles that span the first two axes."""
    return torch.einsum("bj,aj...->ab...", matrix, torch.einsum("ai,ij...->aj...", matrix, tiles))
