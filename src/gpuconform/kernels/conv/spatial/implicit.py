"""Implicit GEMM in fp16 and bf16: im2col whose columns never exist in memory. The output is channels-last.

implicit.cu takes any case from sm_80 on. On Hopper, strips.cu takes the common ones.
"""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.cuda import Source, architecture_on, blocks_for, multiprocessors_of, read_source
from gpuconform.kernels.conv.spatial import strips
from gpuconform.kernels.conv.spatial.vectors import ELEMENT_BYTES, in_vectors, padded_channels
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs
from gpuconform.operators.conv2d.reference import convolve

STEP = 64

BYTES_A_CLOCK, COPY_CLOCKS, START_CLOCKS = 48, 900, 4000
"""For ranking tiles: what L2 gives a multiprocessor, the latency of a copy, and a block's start and end."""

MOSTLY_ZEROS = range(9, 25)
"""With these channels, strips.cu would multiply mostly zeros."""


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

    def clocks(self, case: ConvCase, multiprocessors: int) -> float:
        steps = blocks_for(padded_channels(case) * math.prod(case.filter_size), STEP)
        blocks = blocks_for(self.blocks(case), multiprocessors)
        under_way = (self.stages - 1 - self.running) * min(blocks, self.resident)
        step = max(self.filters * self.pixels / 32, self.step_bytes / BYTES_A_CLOCK, COPY_CLOCKS / under_way)
        return blocks * steps * step + blocks_for(blocks, self.resident) * START_CLOCKS

    def source(self, dtype: torch.dtype) -> Source:
        shape = {"TEAMS": self.filters // 64, "PIXELS": self.pixels, "STAGES": self.stages, "RUNNING": self.running}
        room = {"SHARED_BYTES": self.shared_bytes, "BLOCKS": self.resident}
        kind = {"BF16": dtype == torch.bfloat16, "WARPGROUPS": self.warpgroups, "CACHED": self.cached}
        path = Path(__file__).with_suffix(".cu")
        return read_source(path, "sm_90a" if self.warpgroups else None, **shape, **room, **kind)

    def launch(
        self, case: ConvCase, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor
    ) -> None:
        launch = functools.partial(self.source(x.dtype).launch, shared_bytes=self.shared_bytes)
        launch("implicit_gemm", self.blocks(case), 2 * self.filters, x, weight, bias, y, case.as_struct())


Plan = Tile | strips.Strips

HOPPER_TILES = (
    Tile(128, 192, stages=5, resident=1),
    Tile(128, 96, stages=4, resident=2),
    Tile(128, 48, stages=8, resident=1),
    Tile(64, 192, stages=3, resident=2, cached=True),
    Tile(64, 96, stages=2, resident=4, cached=True),
    Tile(64, 32, stages=8, resident=2, cached=True),
)
PORTABLE_TILES = (Tile(128, 96, 3, 1, warpgroups=False), Tile(64, 32, 4, 2, warpgroups=False))


def plans(case: ConvCase) -> list[Plan]:
    """For the current GPU, the likely fastest first."""
    return list(_ranked(case, *_about(torch.device("cuda"))))


def workspace_bytes(case: ConvCase) -> int:
    """Dense channels-last operands whose channels fill whole vectors need none of it."""
    rows = case.batch * math.prod(case.size) * case.groups + case.out_channels * math.prod(case.filter_size)
    return (rows * padded_channels(case) + case.out_channels) * ELEMENT_BYTES


def on_cuda(inputs: ConvInputs, plan: Plan | None = None) -> torch.Tensor:
    case, bias = inputs.case, inputs.bias
    plan = plan or _ranked(case, *_about(inputs.x.device))[0]
    x, weight = in_vectors(case, inputs.x), in_vectors(case, inputs.weight)
    bias = bias if bias is None or bias.is_contiguous() else overhead(bias.contiguous)
    y = x.new_empty(case.batch, *case.out_size, case.out_channels)
    convolution(plan.launch, case, x, weight, bias, y)
    return y.permute(0, 3, 1, 2)


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    """One product for each tap, added up in fp32."""

    def multiply() -> torch.Tensor:
        sums = inputs.add_bias(convolve(inputs.case, inputs.x.float(), inputs.weight.float()))
        return sums.to(inputs.x.dtype, memory_format=torch.channels_last)

    return convolution(multiply)


def _about(device: torch.device) -> tuple[bool, int]:
    if not (architecture := architecture_on(device)).has_cp_async:
        raise NotApplicable("the implicit GEMM needs compute capability 8.0")
    return architecture.has_wgmma, multiprocessors_of(device)


@functools.lru_cache(maxsize=1024)
def _ranked(case: ConvCase, hopper: bool, multiprocessors: int) -> tuple[Plan, ...]:
    tiles = sorted(HOPPER_TILES if hopper else PORTABLE_TILES, key=lambda tile: tile.clocks(case, multiprocessors))
    by_strips = strips.plans(case, multiprocessors) if hopper else []
    # Small cases lose only microseconds to that, and they are how the probes reach strips.cu.
    if case.in_channels in MOSTLY_ZEROS and tiles[0].blocks(case) > multiprocessors:
        return *tiles, *by_strips
    return *by_strips, *tiles
