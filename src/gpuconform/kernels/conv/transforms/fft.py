"""Convolution as a product of spectra, on overlapping tiles whose sides are powers of two."""

from pathlib import Path

import torch

from gpuconform.device.cuda import Source, read_source
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.kernels.conv.transforms.tiling import Tiling
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

MIN_TILE = 8
TILE_PER_OVERLAP = 4
"""A tile's side is at least this multiple of its overlap, so that three quarters of it is kept."""


def source() -> Source:
    return read_source(Path(__file__).with_suffix(".cu"))


def workspace_bytes(case: ConvCase) -> int:
    """Allows one spectrum's worth for cuFFT's work area, whose size cuFFT chooses."""
    tiling = _tiling(case)
    rows, columns = tiling.size
    plane, spectrum = rows * columns * torch.float32.itemsize, rows * (columns // 2 + 1) * torch.complex64.itemsize
    inputs, outputs = tiling.count * case.in_channels, tiling.count * case.out_channels
    filters = case.out_channels * case.group_channels
    # Beside a spectrum are its reordered copy and the work area; beside the products, a copy that cuFFT may overwrite.
    transient = max(2 * max(inputs, filters) * spectrum, outputs * (3 * spectrum + plane))
    return (inputs + filters) * (plane + spectrum) + transient


def on_cuda(inputs: ConvInputs) -> torch.Tensor:
    case = inputs.case
    tiling = _tiling(case)
    shapes = case.as_struct(), tiling.as_struct()
    tiles = inputs.x.new_empty(tiling.count, case.in_channels, *tiling.size)
    filters = inputs.x.new_empty(case.out_channels, case.group_channels, *tiling.size)
    y = inputs.x.new_empty(case.out_shape)
    overhead(source().launch_each, "cut_tiles", tiles.numel(), inputs.x, tiles, *shapes)
    overhead(source().launch_each, "pad_filters", filters.numel(), inputs.weight, filters, *shapes)
    overhead(source().launch_each, "join_tiles", y.numel(), _correlate(tiles, filters), inputs.bias, y, *shapes)
    return y


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    tiling = _tiling(inputs.case)
    correlated = _correlate(overhead(tiling.cut, inputs.x), overhead(_pad_filters, tiling, inputs.weight))
    return overhead(lambda: inputs.add_bias(tiling.join(correlated)))


def _pad_filters(tiling: Tiling, weight: torch.Tensor) -> torch.Tensor:
    case = tiling.case
    filters = weight.new_zeros(case.out_channels, case.group_channels, *tiling.size)
    filters[..., : case.window[0] : case.dilation[0], : case.window[1] : case.dilation[1]] = weight
    return filters


def _tiling(case: ConvCase) -> Tiling:
    rows, columns = (max(MIN_TILE, TILE_PER_OVERLAP * (window - 1)) for window in case.window)
    return Tiling(case, (1 << (rows - 1).bit_length(), 1 << (columns - 1).bit_length()))


def _correlate(tiles: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    """Correlates [tiles, channels, ...] circularly with [filters, group channels, ...], and sums over channels."""
    groups = tiles.shape[1] // filters.shape[1]
    # Frequencies go first, so that each is one dense matrix product.
    spectra = overhead(lambda: torch.fft.rfft2(tiles).unflatten(1, (groups, -1)).permute(3, 4, 1, 0, 2).contiguous())
    filter_spectra = overhead(
        lambda: torch.fft.rfft2(filters).unflatten(0, (groups, -1)).permute(3, 4, 0, 1, 2).contiguous()
    )
    products = overhead(_by_tile, convolution(torch.matmul, spectra, filter_spectra.mH))
    correlated: torch.Tensor = overhead(lambda: torch.fft.irfft2(products, s=tiles.shape[-2:]).contiguous())
    return correlated


def _by_tile(products: torch.Tensor) -> torch.Tensor:
    return products.permute(3, 2, 4, 0, 1).flatten(1, 2).contiguous()
