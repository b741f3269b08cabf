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
from gpuconform.kernels.conv.spatial.channels_last import ELEMENT_BYTES, padded_channels, to_channels_last
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs
from gpuconform.operators.conv2d.reference import convolve

STEP = 64

BYTES_PER_CLOCK, COPY_CLOCKS, START_CLOCKS = 48, 900, 4000
"""The cost model that ranks tiles: a multiprocessor's L2 bandwidth, a copy's latency, and a block's fixed cost."""

MOSTLY_ZEROS = range(9, 25)
"""With this many input channels, strips.cu would multiply mostly zeros."""


@dataclass(frozen=True)
class TilePlan:
    """A plan of implicit.cu: a block makes `filters` × `pixels` outputs, and `resident` fit on a multiprocessor."""

    filters: int
    pixels: int
    stages: int
    resident: int
    use_wgmma: bool = True
    through_l1: bool = False

    @property
    def products_in_flight(self) -> int:
        """Counts the products that outlast their step. With several blocks, another keeps the tensor cores busy."""
        return int(self.use_wgmma and self.resident == 1)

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
        prefetched = (self.stages - 1 - self.products_in_flight) * min(blocks, self.resident)
        step = max(self.filters * self.pixels / 32, self.step_bytes / BYTES_PER_CLOCK, COPY_CLOCKS / prefetched)
        return blocks * steps * step + blocks_for(blocks, self.resident) * START_CLOCKS

    def source(self, dtype: torch.dtype) -> Source:
        shape = {
            "WARPGROUPS": self.filters // 64,
            "PIXELS": self.pixels,
            "STAGES": self.stages,
            "PRODUCTS_IN_FLIGHT": self.products_in_flight,
        }
        resources = {"SHARED_BYTES": self.shared_bytes, "RESIDENT_BLOCKS": self.resident}
        kind = {"BF16": dtype == torch.bfloat16, "USE_WGMMA": self.use_wgmma, "THROUGH_L1": self.through_l1}
        path = Path(__file__).with_suffix(".cu")
        return read_source(path, "sm_90a" if self.use_wgmma else None, **shape, **resources, **kind)

    def launch(
        self, case: ConvCase, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor
    ) -> None:
        launch = functools.partial(self.source(x.dtype).launch, shared_bytes=self.shared_bytes)
        launch("implicit_gemm", self.blocks(case), 2 * self.filters, x, weight, bias, y, case.as_struct())


ImplicitPlan = TilePlan | strips.StripPlan

HOPPER_TILES = (
    TilePlan(128, 192, stages=5, resident=1),
    TilePlan(128, 96, stages=4, resident=2),
    TilePlan(128, 48, stages=8, resident=1),
    TilePlan(64, 192, stages=3, resident=2, through_l1=True),
    TilePlan(64, 96, stages=2, resident=4, through_l1=True),
    TilePlan(64, 32, stages=8, resident=2, through_l1=True),
)
PORTABLE_TILES = (TilePlan(128, 96, 3, 1, use_wgmma=False), TilePlan(64, 32, 4, 2, use_wgmma=False))


def plans(case: ConvCase) -> list[ImplicitPlan]:
    """Lists the plans for the current GPU, the likely fastest first."""
    return list(_ranked(case, *_wgmma_and_multiprocessors(torch.device("cuda"))))


def workspace_bytes(case: ConvCase) -> int:
    """Allows for copies of all operands. Dense channels-last ones whose channels fill whole vectors need none."""
    rows = case.batch * math.prod(case.size) * case.groups + case.out_channels * math.prod(case.filter_size)
    return (rows * padded_channels(case) + case.out_channels) * ELEMENT_BYTES


def on_cuda(inputs: ConvInputs, plan: ImplicitPlan | None = None) -> torch.Tensor:
    case, bias = inputs.case, inputs.bias
    plan = plan or _ranked(case, *_wgmma_and_multiprocessors(inputs.x.device))[0]
    x, weight = to_channels_last(case, inputs.x), to_channels_last(case, inputs.weight)
    bias = bias if bias is None or bias.is_contiguous() else overhead(bias.contiguous)
    y = x.new_empty(case.batch, *case.out_size, case.out_channels)
    convolution(plan.launch, case, x, weight, bias, y)
    return y.permute(0, 3, 1, 2)


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    """Makes one product for each tap, and adds them up in fp32."""

    def multiply() -> torch.Tensor:
        sums = inputs.add_bias(convolve(inputs.case, inputs.x.float(), inputs.weight.float()))
        return sums.to(inputs.x.dtype, memory_format=torch.channels_last)

    return convolution(multiply)


def _wgmma_and_multiprocessors(device: torch.device) -> tuple[bool, int]:
    if not (architecture := architecture_on(device)).has_cp_async:
        raise NotApplicable("the implicit GEMM needs compute capability 8.0")
    return architecture.has_wgmma, multiprocessors_of(device)


@functools.lru_cache(maxsize=1024)
def _ranked(case: ConvCase, hopper: bool, multiprocessors: int) -> tuple[ImplicitPlan, ...]:
    tiles = sorted(HOPPER_TILES if hopper else PORTABLE_TILES, key=lambda tile: tile.clocks(case, multiprocessors))
    by_strips = strips.plans(case, multiprocessors) if hopper else []
    # Small cases stay with strips.cu: they lose only microseconds, and they are how the probes reach it.
    if case.in_channels in MOSTLY_ZEROS and tiles[0].blocks(case) > multiprocessors:
        return *tiles, *by_strips
    return *by_strips, *tiles
