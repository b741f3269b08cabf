"""Winograd's F(4×4, 3×3) and F(4×4, 5×5). The first makes 36 multiplications in place of 144."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.kernels.conv import product
from gpuconform.kernels.conv.product import Product, ProductPlan, pitch_of
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.kernels.conv.transforms import winograd
from gpuconform.numerics.winograd import matrices
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

TILE, TAPS = 4, (3, 5)
THREADS = 128
SECTOR = 8
"""The tiles are padded to a multiple of this, so that each row of them starts a sector of the cache."""

FUSED_FILTERS = 64
FUSED_REGISTERS = 108
"""A thread holds one tile's transformed channels in this many registers: enough for an RGB image's, at 6 × 6."""


@dataclass(frozen=True)
class FusedPlan:
    """One kernel does everything, with no workspace. A block makes `filters` filters."""

    filters: int = 16


WinogradPlan = ProductPlan | FusedPlan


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
    fused = [FusedPlan(), FusedPlan(8), FusedPlan(32), FusedPlan(FUSED_FILTERS)]
    return [
        *(fused if case.group_channels <= _fused_channels(case.filter_size[0]) else []),
        *product.plans(_product(case)),
    ]


def workspace_bytes(case: ConvCase) -> int:
    plan, shape = plans(case)[0], _product(case)
    if isinstance(plan, FusedPlan):
        return 0
    floats = math.prod(shape.a_shape) + math.prod(shape.b_shape) + shape.pairs * shape.rows * shape.columns
    return (floats + plan.partial_floats(plan.work(shape))) * torch.float32.itemsize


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

    shape = _product(case)
    pitch, filter_pitch = shape.columns, pitch_of(shape.rows)
    u, v, m = x.new_empty(shape.a_shape), x.new_empty(shape.b_shape), x.new_empty(shape.pairs, shape.rows, pitch)
    blocks = sum(blocks_for(case.in_channels * across, THREADS) for across in (filter_pitch, pitch))
    overhead(launch, "transform_operands", blocks, THREADS, x, weight, u, v, *shapes, pitch, filter_pitch, overlap=True)
    plan.multiply(shape, u, v, None, m)
    blocks = blocks_for(case.out_channels * pitch, THREADS)
    overhead(launch, "transform_products", blocks, THREADS, m, bias, y, *shapes, pitch, overlap=True)
    return y


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    return winograd.on_cpu(inputs, TILE)


def _product(case: ConvCase) -> Product:
    tiling = winograd.tiling_for(case, TILE)
    pairs, filters = math.prod(tiling.size) * case.groups, case.out_channels // case.groups
    return Product(pairs, filters, case.group_channels, 1, blocks_for(tiling.count, SECTOR) * SECTOR)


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
