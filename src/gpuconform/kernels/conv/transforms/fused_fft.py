"""Convolution as a product of spectra, with transforms of our own that cut and join the tiles as they go."""

from dataclasses import dataclass
from pathlib import Path

import torch

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.kernels.conv.transforms import fft
from gpuconform.kernels.conv.transforms.polyphase import Polyphase, phases_of, taps_per_phase
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

PLANES_PER_BLOCK = {6: 32, 9: 32, 16: 32, 32: 8}
"""By a tile's side. Under a 3×3 filter 9 and 16 yield 7 and 14 outputs, which divide the sides of most networks."""

MAX_TAPS = 25
"""Of a phase, along one axis. With more, the largest tile would keep under a sixteenth of its outputs."""

FREE_PHASES, FREE_TERMS = 4, 512
"""Phases lengthen the sums of products, whose bound counts only channels and butterflies. It has room for this many
phases, and so many terms besides."""

FLOPS_PER_BYTE = 17
"""An H100's fp32 matrix products over its memory's bandwidth."""

PRODUCT_GRAIN = (32, 8, 32)
"""The filters, channels and tiles to which the choice of a plan assumes that cuBLAS pads a product."""


@dataclass(frozen=True)
class Plan:
    """Without a side, the case goes to fft.py: its filter is too large, or has too many phases."""

    side: int | None


def plans(case: ConvCase) -> list[Plan]:
    """The one that is picked comes first."""
    taps = max(taps_per_phase(case, axis) for axis in (0, 1))
    phases = phases_of(case, 0) * phases_of(case, 1)
    if taps > MAX_TAPS or case.group_channels * (phases - FREE_PHASES) > FREE_TERMS:
        return [Plan(None)]
    sides = sorted((side for side in PLANES_PER_BLOCK if side >= taps), key=lambda s: _cost_bytes(Polyphase(case, s)))
    if taps <= 3:
        # The largest tile saves little overlap here, and its kernels keep fewer warps busy on shorter runs of memory.
        sides.sort(key=lambda side: side == max(PLANES_PER_BLOCK))
    return [Plan(side) for side in sides]


def sources() -> list[Source]:
    return [_source(side) for side in PLANES_PER_BLOCK]


def workspace_bytes(case: ConvCase, plan: Plan | None = None) -> int:
    side = (plan or plans(case)[0]).side
    return fft.workspace_bytes(case) if side is None else _spectra_bytes(Polyphase(case, side))


def on_cuda(inputs: ConvInputs, plan: Plan | None = None) -> torch.Tensor:
    case = inputs.case
    if (side := (plan or plans(case)[0]).side) is None:
        return fft.on_cuda(inputs)
    tiling = Polyphase(case, side)
    filters, channels, tiles = _product_shape(tiling)
    count = _frequencies(side) * case.groups
    spectra = inputs.x.new_empty(count, channels, tiles, dtype=torch.complex64)
    responses = inputs.x.new_empty(count, filters, channels, dtype=torch.complex64)
    planes = case.groups * channels * tiles, case.groups * filters * channels
    _launch("transform_operands", tiling, (inputs.x, inputs.weight, spectra, responses), *planes)
    products = convolution(torch.bmm, responses, spectra)
    y = inputs.x.new_empty(case.out_shape)
    _launch("transform_products", tiling, (products, inputs.bias, y), case.out_channels * tiles)
    return y


def on_cpu(inputs: ConvInputs, plan: Plan | None = None) -> torch.Tensor:
    case = inputs.case
    if (side := (plan or plans(case)[0]).side) is None:
        return fft.on_cpu(inputs)
    tiling = Polyphase(case, side)
    filters, channels, tiles = _product_shape(tiling)

    def transform(planes: torch.Tensor, *matrix: int) -> torch.Tensor:
        spectra: torch.Tensor = torch.fft.rfft2(planes, s=(side, side))
        return spectra.permute(2, 3, 0, 1).contiguous().view(-1, *matrix)

    spectra = overhead(lambda: transform(tiling.cut(inputs.x), channels, tiles))
    responses = overhead(lambda: transform(tiling.split(inputs.weight), filters, channels).conj_physical_())
    products = convolution(torch.bmm, responses, spectra).view(side, -1, case.out_channels, tiles).permute(2, 3, 0, 1)
    return overhead(lambda: inputs.add_bias(tiling.join(torch.fft.irfft2(products, s=(side, side)))))


def _source(side: int) -> Source:
    return read_source(Path(__file__).with_suffix(".cu"), SIDE=side, PLANES=PLANES_PER_BLOCK[side])


def _launch(kernel: str, tiling: Polyphase, tensors: tuple[torch.Tensor | None, ...], *planes: int) -> None:
    per_block = PLANES_PER_BLOCK[tiling.side]
    blocks, threads = sum(blocks_for(count, per_block) for count in planes), (tiling.side // 2 + 1) * per_block
    shapes = tiling.case.as_struct(), *(axis.as_struct() for axis in tiling.axes)
    overhead(_source(tiling.side).launch, kernel, blocks, threads, *tensors, *planes, *shapes)


def _frequencies(side: int) -> int:
    """One of each mirrored pair, and the one or four that are their own mirror images."""
    return (side * side + (1 if side % 2 else 4)) // 2


def _product_shape(tiling: Polyphase) -> tuple[int, int, int]:
    """The filters, channels and tiles of one frequency and group."""
    case = tiling.case
    return case.out_channels // case.groups, case.group_channels * tiling.phases, tiling.tiles


def _spectra_bytes(tiling: Polyphase) -> int:
    filters, channels, tiles = _product_shape(tiling)
    per_product = filters * channels + channels * tiles + filters * tiles
    return torch.complex64.itemsize * _frequencies(tiling.side) * tiling.case.groups * per_product


def _cost_bytes(tiling: Polyphase) -> int:
    """The transforms move each spectrum once. The products move it again, or are bound by their arithmetic."""
    flops = 8 * _frequencies(tiling.side) * tiling.case.groups
    for extent, grain in zip(_product_shape(tiling), PRODUCT_GRAIN, strict=True):
        flops *= blocks_for(extent, grain) * grain
    return _spectra_bytes(tiling) + max(_spectra_bytes(tiling), flops // FLOPS_PER_BYTE)
