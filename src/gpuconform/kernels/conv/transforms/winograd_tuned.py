"""Winograd's minimal filtering for any tile and filter. F(4×4, 3×3) makes 36 multiplications in place of 144."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.kernels.conv.transforms.tiling import Tiling
from gpuconform.numerics.arithmetic import Arithmetic, Winograd
from gpuconform.numerics.winograd import matrices
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

THREADS = 128
FUSED_FILTERS = 64
FUSED_REGISTERS = 108
"""For the transformed channels of one tile: the three of an image, at 6 × 6."""

TALL = 56
"""From dev/benchmarks/conv_plans.py: from this height cuBLAS is faster with transposed filters."""


@dataclass(frozen=True)
class Products:
    """Products by cuBLAS, over a multiple of `alignment` tiles. If `transposed`, filters run fastest in `u`."""

    alignment: int = 8
    transposed: bool = False

    def pitch(self, tiling: Tiling) -> int:
        return blocks_for(tiling.count, self.alignment) * self.alignment


@dataclass(frozen=True)
class Fused:
    """One kernel and no workspace. A block makes `filters` filters."""

    filters: int = 16


Plan = Products | Fused


@dataclass(frozen=True)
class TunedWinograd:
    """F(tile × tile, r × r) for each r of `taps`. The tile is 2 or 4 and r odd, so that a tile's rows are vectors."""

    tile: int
    taps: tuple[int, ...]

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(transform=Winograd(self.tile, self.taps[0] if len(self.taps) == 1 else None))

    def sources(self) -> list[Source]:
        return [_source(self.tile, taps) for taps in self.taps]

    def why_not(self, case: ConvCase) -> str | None:
        if case.filter_size not in [(taps, taps) for taps in self.taps]:
            wanted = " or ".join(f"{taps}×{taps}" for taps in self.taps)
            return "Winograd needs a {} filter, not {}×{}".format(wanted, *case.filter_size)
        if case.stride != (1, 1) or case.dilation != (1, 1):
            return "Winograd shares products between neighbouring outputs, so it needs stride and dilation 1"
        return None

    def plans(self, case: ConvCase) -> list[Plan]:
        """The picked one first."""
        if case.group_channels <= _fused_channels(self.tile, case.filter_size[0]):
            return [Fused(), Fused(8), Fused(32), Fused(FUSED_FILTERS), Products()]
        tall = case.out_size[0] >= TALL
        return [Products(alignment, transposed) for transposed in (tall, not tall) for alignment in (8, 32, 64)]

    def workspace_bytes(self, case: ConvCase) -> int:
        plan, tiling = self.plans(case)[0], self._tiling(case)
        if isinstance(plan, Fused):
            return 0
        per_point = case.out_channels * case.group_channels + (case.in_channels + case.out_channels) * plan.pitch(
            tiling
        )
        return 4 * tiling.size[0] ** 2 * per_point

    def on_cuda(self, inputs: ConvInputs, plan: Plan | None = None) -> torch.Tensor:
        case = inputs.case
        plan, tiling = plan or self.plans(case)[0], self._tiling(case)
        launch, shapes = _source(self.tile, case.filter_size[0]).launch, (case.as_struct(), tiling.as_struct())
        x, weight, bias, y = inputs.x, inputs.weight, inputs.bias, inputs.x.new_empty(case.out_shape)
        if isinstance(plan, Fused):
            filter_blocks = case.groups * blocks_for(case.out_channels // case.groups, plan.filters)
            blocks = blocks_for(tiling.count, THREADS) * filter_blocks
            convolution(launch, "fused", blocks, THREADS, x, weight, bias, y, *shapes, plan.filters)
            return y

        # With groups, the transposed filters of the products would not lie at one stride.
        points, pitch, transposed = tiling.size[0] ** 2, plan.pitch(tiling), plan.transposed and case.groups == 1
        u = x.new_empty(points, case.out_channels, case.group_channels)
        v = x.new_empty(points, case.in_channels, pitch)
        blocks = blocks_for(u[0].numel(), THREADS) + blocks_for(v[0].numel(), THREADS)
        overhead(launch, "transform_operands", blocks, THREADS, x, weight, u, v, *shapes, pitch, int(transposed))
        m = _multiply(case, u.view(points, case.group_channels, -1).mT if transposed else u, v)
        overhead(launch, "transform_products", blocks_for(m[0].numel(), THREADS), THREADS, m, bias, y, *shapes, pitch)
        return y

    def on_cpu(self, inputs: ConvInputs) -> torch.Tensor:
        case, tiling = inputs.case, self._tiling(inputs.case)
        output, filter_, input_ = (torch.from_numpy(m).float() for m in matrices(self.tile, case.filter_size[0]))
        u = overhead(lambda: _transform(filter_, inputs.weight.permute(2, 3, 0, 1)).contiguous())
        v = overhead(lambda: _transform(input_, tiling.cut(inputs.x).permute(2, 3, 1, 0)).contiguous())
        m = _multiply(case, u.flatten(0, 1), v.flatten(0, 1)).unflatten(0, tiling.size)
        return overhead(lambda: inputs.add_bias(tiling.join(_transform(output, m).permute(3, 2, 0, 1))))

    def _tiling(self, case: ConvCase) -> Tiling:
        side = self.tile + case.filter_size[0] - 1
        return Tiling(case, (side, side))


WINOGRAD2, WINOGRAD4 = TunedWinograd(2, (3,)), TunedWinograd(4, (3, 5))


def _fused_channels(tile: int, taps: int) -> int:
    return FUSED_REGISTERS // (tile + taps - 1) ** 2


@functools.cache
def _source(tile: int, taps: int) -> Source:
    sizes = {"TILE": tile, "TAPS": taps, "THREADS": THREADS}
    fused = {"FUSED_FILTERS": FUSED_FILTERS, "FUSED_CHANNELS": _fused_channels(tile, taps)}
    source = read_source(Path(__file__).with_suffix(".cu"), None, **sizes, **fused)
    tables = ""
    for name, matrix in zip(("OUTPUT", "FILTER", "INPUT"), matrices(tile, taps), strict=True):
        entries = ", ".join(f"{float(entry)!r}f" for entry in matrix.flat)
        tables += f"__device__ constexpr float {name}[{len(matrix)}][{len(matrix.T)}] = {{{entries}}};\n"
    return replace(source, text=tables + source.text)


def _transform(matrix: torch.Tensor, tiles: torch.Tensor) -> torch.Tensor:
    """matrix · tile · matrixᵀ, for tiles that span the first two axes."""
    return torch.einsum("bj,aj...->ab...", matrix, torch.einsum("ai,ij...->aj...", matrix, tiles))


def _multiply(case: ConvCase, u: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    products = len(u) * case.groups
    m = convolution(torch.bmm, u.view(products, -1, case.group_channels), v.view(products, case.group_channels, -1))
    return m.view(len(u), case.out_channels, -1)
