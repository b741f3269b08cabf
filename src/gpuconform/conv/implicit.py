"""Implicit GEMM in fp16 and bf16: im2col whose columns never exist in memory. The output is channels-last."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from gpuconform.conv.case import ConvCase, ConvInputs
from gpuconform.conv.reference import convolve
from gpuconform.conv.stages import convolution, overhead
from gpuconform.device.cuda import Source, blocks_for, multiprocessors_of, read_source
from gpuconform.outcomes import NotApplicable

VECTOR, STEP, ELEMENT_BYTES = 8, 64, 2
HOPPER = (9, 0)

BYTES_A_CLOCK, COPY_CLOCKS, START_CLOCKS = 48, 900, 4000
"""For ranking tiles: what L2 gives a multiprocessor, the latency of a copy, and a block's start and end."""


@dataclass(frozen=True)
class Tile:
    """A block's share of the output. `resident` blocks fit on a multiprocessor, and `cached` inputs go through L1."""

    filters: int
    pixels: int
    stages: int
    resident: int
    warpgroups: bool = True
    cached: bool = False

    @property
    def running(self) -> int:
        """Products that outlast their step. With several blocks, another one keeps the tensor cores busy."""
        return int(self.warpgroups and self.resident == 1)

    @property
    def step_bytes(self) -> int:
        return (self.filters + self.pixels) * STEP * ELEMENT_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.step_bytes

    def blocks(self, case: ConvCase) -> int:
        filter_blocks = case.groups * blocks_for(case.out_channels // case.groups, self.filters)
        return filter_blocks * blocks_for(case.batch * math.prod(case.out_size), self.pixels)

    def source(self, dtype: torch.dtype) -> Source:
        shape = {"TEAMS": self.filters // 64, "PIXELS": self.pixels, "STAGES": self.stages, "RUNNING": self.running}
        room = {"SHARED_BYTES": self.shared_bytes, "BLOCKS": self.resident}
        kind = {"BF16": dtype == torch.bfloat16, "WARPGROUPS": self.warpgroups, "CACHED": self.cached}
        path = Path(__file__).with_suffix(".cu")
        return read_source(path, "sm_90a" if self.warpgroups else None, **shape, **room, **kind)


# With 48, 96 or 192 pixels, VGG's layers at batch 8 nearly fill whole waves of 132 multiprocessors.
HOPPER_TILES = (
    Tile(128, 192, stages=5, resident=1),
    Tile(128, 96, stages=4, resident=2),
    Tile(128, 48, stages=8, resident=1),
    Tile(64, 192, stages=3, resident=2),
    Tile(64, 96, stages=2, resident=4, cached=True),
    Tile(64, 32, stages=8, resident=2),
)
PORTABLE_TILES = (Tile(128, 96, 3, 1, warpgroups=False), Tile(64, 32, 4, 2, warpgroups=False))


def plans(case: ConvCase) -> list[Tile]:
    """For the current GPU, the likely fastest first."""
    return list(_ranked(case, *_about(torch.device("cuda"))))


def workspace_bytes(case: ConvCase) -> int:
    """Dense channels-last operands whose channels fill whole vectors need none of it."""
    rows = case.batch * math.prod(case.size) * case.groups + case.out_channels * math.prod(case.filter_size)
    return (rows * _padded_channels(case) + case.out_channels) * ELEMENT_BYTES


def on_cuda(inputs: ConvInputs, plan: Tile | None = None) -> torch.Tensor:
    case, bias = inputs.case, inputs.bias
    tile = plan or _ranked(case, *_about(inputs.x.device))[0]
    x, weight = _in_vectors(case, inputs.x), _in_vectors(case, inputs.weight)
    bias = bias if bias is None or bias.is_contiguous() else overhead(bias.contiguous)
    y = x.new_empty(case.batch, *case.out_size, case.out_channels)
    launch = functools.partial(tile.source(x.dtype).launch, shared_bytes=tile.shared_bytes)
    convolution(launch, "implicit_gemm", tile.blocks(case), 2 * tile.filters, x, weight, bias, y, case.as_struct())
    return y.permute(0, 3, 1, 2)


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    """One product for each tap, added up in fp32."""

    def multiply() -> torch.Tensor:
        sums = inputs.add_bias(convolve(inputs.case, inputs.x.float(), inputs.weight.float()))
        return sums.to(inputs.x.dtype, memory_format=torch.channels_last)

    return convolution(multiply)


def _about(device: torch.device) -> tuple[tuple[Tile, ...], int]:
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        raise NotApplicable("the implicit GEMM needs compute capability 8.0")
    return HOPPER_TILES if capability == HOPPER else PORTABLE_TILES, multiprocessors_of(device)


@functools.lru_cache(maxsize=1024)
def _ranked(case: ConvCase, tiles: tuple[Tile, ...], multiprocessors: int) -> tuple[Tile, ...]:
    steps = blocks_for(_padded_channels(case) * math.prod(case.filter_size), STEP)

    def clocks(tile: Tile) -> float:
        blocks = blocks_for(tile.blocks(case), multiprocessors)
        under_way = (tile.stages - 1 - tile.running) * min(blocks, tile.resident)
        step = max(tile.filters * tile.pixels / 32, tile.step_bytes / BYTES_A_CLOCK, COPY_CLOCKS / under_way)
        return blocks * steps * step + blocks_for(blocks, tile.resident) * START_CLOCKS

    return tuple(sorted(tiles, key=clocks))


def _padded_channels(case: ConvCase) -> int:
    return blocks_for(case.group_channels, VECTOR) * VECTOR


def _in_vectors(case: ConvCase, operand: torch.Tensor) -> torch.Tensor:
    """x or the weight as implicit.cu takes it: the operand itself, if it is laid out so."""
    channels, padded = case.group_channels, _padded_channels(case)
    last = torch.unflatten(operand, 1, (-1, channels)).permute(0, 3, 4, 1, 2)
    if channels == padded and last.is_contiguous() and last.data_ptr() % (VECTOR * ELEMENT_BYTES) == 0:
        return last
    vectors = last.new_empty(*last.shape[:-1], padded)
    if channels < padded:
        overhead(vectors.zero_)
    overhead(vectors[..., :channels].copy_, last)
    return vectors
