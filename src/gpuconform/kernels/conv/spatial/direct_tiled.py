"""Direct convolution tiled in shared memory and registers. A case that it does not take goes to direct.py."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.kernels.conv.spatial import direct
from gpuconform.kernels.conv.spatial.filters_last import filters_last
from gpuconform.kernels.conv.stream_k import SplittingPlan, Work
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

COLUMNS = 7
"""A segment has this many outputs. It divides the width of every VGG layer, and nearly those of AlexNet."""

FILTERS, OWN_FILTERS, PAIRS = 64, 8, 8
"""A block makes FILTERS filters at PAIRS pairs of segments, and a thread OWN_FILTERS at one pair."""


@dataclass(frozen=True)
class TiledPlan(SplittingPlan):
    """A block takes `chunk` channels at a time, of filters of `taps` × `taps`."""

    taps: int
    chunk: int

    @property
    def threads(self) -> int:
        return FILTERS // OWN_FILTERS * PAIRS

    @property
    def tile_sums(self) -> int:
        return FILTERS * 2 * PAIRS * COLUMNS

    @property
    def shared_bytes(self) -> int:
        steps, pair_words = self.chunk * self.taps, blocks_for(2 * (COLUMNS + self.taps - 1), 4) | 1
        return 2 * (4 * steps * self.taps * FILTERS + 16 * (steps + 1) * PAIRS * pair_words)

    def source(self) -> Source:
        tile = {"TAPS": self.taps, "FILTERS": FILTERS, "PAIRS": PAIRS, "CHUNK": self.chunk}
        own = {"OWN_FILTERS": OWN_FILTERS, "COLUMNS": COLUMNS}
        resources = {"RESIDENT": self.resident, "SHARED_BYTES": self.shared_bytes}
        return read_source(Path(__file__).with_suffix(".cu"), None, **tile, **own, **resources)

    def weight_shape(self, case: ConvCase) -> tuple[int, int, int]:
        blocks = case.groups * blocks_for(case.out_channels // case.groups, FILTERS)
        return blocks, blocks_for(case.group_channels, self.chunk) * self.chunk * self.taps**2, FILTERS

    def work(self, case: ConvCase) -> Work:
        segments = case.batch * case.out_size[0] * blocks_for(case.out_size[1], COLUMNS)
        tiles = blocks_for(segments, 2 * PAIRS) * self.weight_shape(case)[0]
        return Work(tiles, blocks_for(case.group_channels, self.chunk), self.chunk * self.taps**2)


PLANS = (TiledPlan(3, 4, resident=4), TiledPlan(5, 2, resident=4))


def plan_for(case: ConvCase) -> TiledPlan | None:
    """Returns None for a case that goes to direct.py."""
    dense = case.stride == case.dilation == (1, 1)
    return next((plan for plan in PLANS if dense and case.filter_size == (plan.taps, plan.taps)), None)


def plans(case: ConvCase) -> list[TiledPlan]:
    """Lists the plans with the picked one first."""
    return plan.variants() if (plan := plan_for(case)) else []


def workspace_bytes(case: ConvCase) -> int:
    if not (plan := plan_for(case)):
        return 0
    return (math.prod(plan.weight_shape(case)) + plan.partial_floats(plan.work(case))) * torch.float32.itemsize


def on_cuda(inputs: ConvInputs, plan: TiledPlan | None = None) -> torch.Tensor:
    case, x = inputs.case, inputs.x
    if not (plan := plan or plan_for(case)):
        return direct.on_cuda(inputs)
    weight, y = filters_last(case, inputs.weight, plan.weight_shape(case)), x.new_empty(case.out_shape)
    arguments = x, weight, inputs.bias, y, case.as_struct()
    plan.launch(
        plan.source(), "direct_tiled", plan.work(case), y, *arguments, shared=plan.shared_bytes, parts=2 * OWN_FILTERS
    )
    return y


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    return direct.on_cpu(inputs)
