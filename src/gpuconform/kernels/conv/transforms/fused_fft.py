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
"""The keys are the tiles' sides. Under a 3×3 filter, 9 and 16 yield 7 and 14 outputs, which divide most layers."""

MAX_TAPS = 25
"""A phase has at most this many taps along an axis, or the largest tile would keep under 1/16 of its outputs."""

FREE_PHASES, FREE_TERMS = 4, 512
"""Phases lengthen the sums of products, whose error bound counts only channels and butterflies. That bound has room
for this many phases, and for this many terms beyond them."""

FLOPS_PER_BYTE = 17
"""This is an H100's rate of fp32 matrix products over its memory bandwidth."""

PRODUCT_ALIGNMENT = (32, 8, 32)
"""The cost model assumes that cuBLAS pads a product's filters, channels and tiles to multiples of these."""


@dataclass(frozen=True)
class FftPlan:
    """The side of the tiles. With None the case goes to fft.py: its filter is too large, or has too many phases."""

    side: int | None


def plans(case: ConvCase) -> list[FftPlan]:
    """Lists the plans with the picked one first."""
    taps = max(taps_per_phase(case, axis) for axis in (0, 1))
    phases = phases_of(case, 0) * phases_of(case, 1)
    if taps > MAX_TAPS or case.group_channels * (phases - FREE_PHASES) > FREE_TERMS:
        return [FftPlan(None)]
    sides = sorted((side for side in PLANES_PER_BLOCK if side >= taps), key=lambda s: _cost_bytes(Polyphase(case, s)))
    if taps <= 3:
        # The largest tile saves little overlap here, and its kernels keep fewer warps busy on shorter runs of memory.
        sides.sort(key=lambda side: side == max(PLANES_PER_BLOCK))
    return [FftPlan(side) for side in sides]


def sources() -> list[Source]:
    return [_source(side) for side in PLANES_PER_BLOCK]


def workspace_bytes(case: ConvCase, plan: FftPlan | None = None) -> int:
    side = (plan or plans(case)[0]).side
    return fft.workspace_bytes(case) if side is None else _spectra_bytes(Polyphase(case, side))


def on_cuda(inputs: ConvInputs, plan: FftPlan | None = None) -> torch.Tensor:
    case = inputs.case
    if (side := (plan or plans(case)[0]).side) is None:
        return fft.on_cuda(inputs)
    tiling = Polyphase(case, side)
    filters, channels, tiles = _product_shape(tiling)
    count = _frequencies(side) * case.groups
    spectra = inputs.x.new_empty(count, channels, tiles, dtype=torch.complex64)
    filter_spectra = inputs.x.new_empty(count, filters, channels, dtype=torch.complex64)
    planes = case.groups * channels * tiles, case.groups * filters * channels
    _launch("transform_operands", tiling, (inputs.x, inputs.weight, spectra, filter_spectra), *planes)
    products = convolution(torch.bmm, filter_spectra, spectra)
    y = inputs.x.new_empty(case.out_shape)
    _launch("transform_products", tiling, (products, inputs.bias, y), case.out_channels * tiles)
    return y


def on_cpu(inputs: ConvInputs, plan: FftPlan | None = None) -> torch.Tensor:
    case = inputs.case
    if (side := (plan or plans(case)[0]).side) is None:
        return fft.on_cpu(inputs)
    tiling = Polyphase(case, side)
    filters, channels, tiles = _product_shape(tiling)

    def transform(planes: torch.Tensor, *matrix: int) -> torch.Tensor:
        spectra: torch.Tensor = torch.fft.rfft2(planes, s=(side, side))
        return spectra.permute(2, 3, 0, 1).contiguous().view(-1, *matrix)

    spectra = overhead(lambda: transform(tiling.cut(inputs.x), channels, tiles))
    filter_spectra = overhead(lambda: transform(tiling.split(inputs.weight), filters, channels).conj_physical_())
    products = (
        convolution(torch.bmm, filter_spectra, spectra).view(side, -1, case.out_channels, tiles).permute(2, 3, 0, 1)
    )
    return overhead(lambda: inputs.add_bias(tiling.join(torch.fft.irfft2(products, s=(side, side)))))


def _source(side: int) -> Source:
    return read_source(Path(__file__).with_suffix(".cu"), SIDE=side, PLANES=PLANES_PER_BLOCK[side])


def _launch(kernel: str, tiling: Polyphase, tensors: tuple[torch.Tensor | None, ...], *planes: int) -> None:
    per_block = PLANES_PER_BLOCK[tiling.side]
    blocks, threads = sum(blocks_for(count, per_block) for count in planes), (tiling.side // 2 + 1) * per_block
    shapes = tiling.case.as_struct(), *(axis.as_struct() for axis in tiling.axes)
    overhead(_source(tiling.side).launch, kernel, blocks, threads, *tensors, *planes, *shapes)


def _frequencies(side: int) -> int:
    """Counts the frequencies kept: one of each conjugate pair, and the one or four that are their own conjugates."""
    return (side * side + (1 if side % 2 else 4)) // 2


def _product_shape(tiling: Polyphase) -> tuple[int, int, int]:
    """Returns the filters, channels and tiles of the product for one frequency and group."""
    case = tiling.case
    return case.out_channels // case.groups, case.group_channels * tiling.phases, tiling.tiles


def _spectra_bytes(tiling: Polyphase) -> int:
    filters, channels, tiles = _product_shape(tiling)
    per_product = filters * channels + channels * tiles + filters * tiles
    return torch.complex64.itemsize * _frequencies(tiling.side) * tiling.case.groups * per_product


def _cost_bytes(tiling: Polyphase) -> int:
    """The transforms move each spectrum once. The products move it again, or are bound by their arithmetic."""
    flops = 8 * _frequencies(tiling.side) * tiling.case.groups
    for extent, alignment in zip(_product_shape(tiling), PRODUCT_ALIGNMENT, strict=True):
        flops *= blocks_for(extent, alignment) * alignment
    return _spectra_bytes(tiling) + max(_spectra_bytes(tiling), flops // FLOPS_PER_BYTE)
