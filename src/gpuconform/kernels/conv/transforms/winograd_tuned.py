"""Winograd's F(4×4, 3×3) and F(4×4, 5×5). The first makes 36 multiplications in place of 144."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.kernels.conv.transforms import winograd
from gpuconform.kernels.conv.transforms.tiling import Tiling
from gpuconform.numerics.winograd import matrices
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

TILE, TAPS = 4, (3, 5)
THREADS = 128
FUSED_FILTERS = 64
FUSED_REGISTERS = 108
"""A thread holds one tile's transformed channels in this many registers: enough for an RGB image's, at 6 × 6."""

MIN_HEIGHT_TO_TRANSPOSE = 56
"""From this height on, cuBLAS is faster with transposed filters. dev/benchmarks/conv_plans.py measures it."""


@dataclass(frozen=True)
class CublasPlan:
    """cuBLAS multiplies, over a multiple of `alignment` tiles. If `transposed`, filters run fastest in `u`."""

    alignment: int = 8
    transposed: bool = False

    def pitch(self, tiling: Tiling) -> int:
        return blocks_for(tiling.count, self.alignment) * self.alignment


@dataclass(frozen=True)
class FusedPlan:
    """One kernel does everything, with no workspace. A block makes `filters` filters."""

    filters: int = 16


WinogradPlan = CublasPlan | FusedPlan


def sources() -> list[Source]:
    return [_source(taps) for taps in TAPS]


def why_not(case: ConvCase) -> str | None:
    if case.filter_size not in [(taps, taps) for taps in TAPS]:
        wanted = " or ".join(f"{taps}×{taps}" for taps in TAPS)
        return "Winograd needs a {} filter, not {}×{}".format(wanted, *case.filter_size)
    if case.stride != (1, 1) or case.dilation != (1, 1):
        return "Winograd shares products between neighbouring outputs, so it needs stride and dilation 1"
    return None


def plans(case: ConvCase) -> list[WinogradPlan]:
    """Lists the plans with the picked one first."""
    if case.group_channels <= _fused_channels(case.filter_size[0]):
        return [FusedPlan(), FusedPlan(8), FusedPlan(32), FusedPlan(FUSED_FILTERS), CublasPlan()]
    tall = case.out_size[0] >= MIN_HEIGHT_TO_TRANSPOSE
    return [CublasPlan(alignment, transposed) for transposed in (tall, not tall) for alignment in (8, 32, 64)]


def workspace_bytes(case: ConvCase) -> int:
    plan, tiling = plans(case)[0], winograd.tiling_for(case, TILE)
    if isinstance(plan, FusedPlan):
        return 0
    tiles = (case.in_channels + case.out_channels) * plan.pitch(tiling)
    per_point = case.out_channels * case.group_channels + tiles
    return 4 * tiling.size[0] ** 2 * per_point


def on_cuda(inputs: ConvInputs, plan: WinogradPlan | None = None) -> torch.Tensor:
    case = inputs.case
    plan, tiling = plan or plans(case)[0], winograd.tiling_for(case, TILE)
    launch, shapes = _source(case.filter_size[0]).launch, (case.as_struct(), tiling.as_struct())
    x, weight, bias, y = inputs.x, inputs.weight, inputs.bias, inputs.x.new_empty(case.out_shape)
    if isinstance(plan, FusedPlan):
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
    m = winograd.multiply(case, u.view(points, case.group_channels, -1).mT if transposed else u, v)
    overhead(launch, "transform_products", blocks_for(m[0].numel(), THREADS), THREADS, m, bias, y, *shapes, pitch)
    return y


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    return winograd.on_cpu(inputs, TILE)


def _fused_channels(taps: int) -> int:
    return FUSED_REGISTERS // (TILE + taps - 1) ** 2


@functools.cache
def _source(taps: int) -> Source:
    sizes = {"TILE": TILE, "TAPS": taps, "THREADS": THREADS}
    fused = {"FUSED_FILTERS": FUSED_FILTERS, "FUSED_CHANNELS": _fused_channels(taps)}
    source = read_source(Path(__file__).with_suffix(".cu"), None, **sizes, **fused)
    tables = ""
    for name, matrix in zip(("OUTPUT", "FILTER", "INPUT"), matrices(TILE, taps), strict=True):
        entries = ", ".join(f"{float(entry)!r}f" for entry in matrix.flat)
        tables += f"__device__ constexpr float {name}[{len(matrix)}][{len(matrix.T)}] = {{{entries}}};\n"
    return replace(source, text=tables + source.text)
