"""Direct convolution tiled in shared memory and registers. A case that it does not take goes to direct.py."""

import math
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpuconform.device.cuda import Source, architecture_on, blocks_for, by_value, multiprocessors_of, read_source
from gpuconform.kernels.conv.spatial import direct
from gpuconform.kernels.conv.stages import convolution
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

COLUMNS = 7
"""A lane makes this many columns of outputs. It divides the width of every VGG layer, and nearly those of AlexNet."""

LANES, WARPS, CHUNK = 32, 4, 4
MAX_WIDTH = 2**28
"""The kernel takes narrower images only, since offsets within a patch have 32 bits."""

MIN_HEIGHT_FOR_TWO_ROWS, FEW_CHUNKS = 28, 1500
"""Two rows a lane are faster from this height on, and one resident block is faster below this many chunks in all.
dev/benchmarks/conv_plans.py measures both."""

MAX_MULTIPROCESSORS = 160
"""The schedule uses no more multiprocessors than this, so that the workspace has a bound that holds on any GPU."""


@dataclass(frozen=True)
class Schedule:
    """The `Schedule` of direct_tiled.cu: `split_blocks` blocks divide the chunks of `split_tiles` tiles among them."""

    whole_tiles: int
    split_tiles: int
    split_blocks: int
    chunks: int


@dataclass(frozen=True)
class TiledPlan:
    """A block makes `filters` filters and a lane `rows` rows. A wave is `resident` blocks on each multiprocessor.

    The tiles of the last wave are split among blocks if that takes at least `min_saving` chunks off the busiest
    multiprocessor, since their sums then travel through memory and need a second launch.
    """

    filters: int
    rows: int
    resident: int = 2
    min_saving: float = 2

    @property
    def tile_sums(self) -> int:
        return self.filters * LANES * self.rows * COLUMNS

    def shared_bytes(self, taps: int) -> int:
        patch_words = blocks_for((self.rows + taps - 1) * (COLUMNS + taps - 1), 4) | 1
        return 2 * CHUNK * (16 * LANES * patch_words + 4 * self.filters * taps**2)

    def source(self, taps: int) -> Source:
        sizes = {"TAPS": taps, "FILTERS": self.filters, "ROWS": self.rows, "COLUMNS": COLUMNS, "CHUNK": CHUNK}
        return read_source(Path(__file__).with_suffix(".cu"), None, SHARED_BYTES=self.shared_bytes(taps), **sizes)

    def tiles(self, case: ConvCase) -> int:
        patches = case.batch * blocks_for(case.out_size[0], self.rows) * blocks_for(case.out_size[1], COLUMNS)
        return blocks_for(patches, LANES) * case.groups * blocks_for(case.out_channels // case.groups, self.filters)

    def schedule(self, case: ConvCase, multiprocessors: int) -> Schedule:
        tiles, chunks = self.tiles(case), blocks_for(case.group_channels, CHUNK)
        wave = self.resident * multiprocessors
        rest = tiles % wave
        split_blocks = min(wave, rest * chunks)
        busiest = blocks_for(split_blocks, multiprocessors) * blocks_for(rest * chunks, wave)
        if blocks_for(rest, multiprocessors) * chunks - busiest < self.min_saving:
            return Schedule(tiles, 0, 0, chunks)
        return Schedule(tiles - rest, rest, split_blocks, chunks)


PLANS = {3: (TiledPlan(64, 1), TiledPlan(32, 2)), 5: (TiledPlan(32, 1), TiledPlan(32, 2))}
"""The plans for each filter size. 64 filters of 5 × 5 would need more shared memory than some GPUs give a block."""


def picked_plan(case: ConvCase) -> TiledPlan:
    one_row, two_rows = PLANS[case.filter_size[0]]
    plan = two_rows if case.filter_size[0] == 3 and case.out_size[0] >= MIN_HEIGHT_FOR_TWO_ROWS else one_row
    return replace(plan, resident=1) if plan.tiles(case) * blocks_for(case.group_channels, CHUNK) < FEW_CHUNKS else plan


def plans(case: ConvCase) -> list[TiledPlan]:
    """Lists the plans with the picked one first. A case that goes to direct.py has none."""
    if not _is_tiled(case):
        return []
    changes: list[dict[str, Any]] = [{}, {"min_saving": 0}, {"min_saving": math.inf}, {"resident": 1}]
    others = (replace(tile, **change) for tile in PLANS[case.filter_size[0]] for change in changes)
    return list(dict.fromkeys([picked_plan(case), *others]))


def sources() -> list[Source]:
    return [*(tile.source(3) for tile in PLANS[3]), PLANS[5][0].source(5)]


def workspace_bytes(case: ConvCase) -> int:
    """Returns an upper bound: one slot of partial sums for each block of a wave, and one for each split tile."""
    if not _is_tiled(case):
        return 0
    plan, chunks = picked_plan(case), blocks_for(case.group_channels, CHUNK)
    if plan.resident * chunks <= plan.min_saving:
        return 0
    wave = plan.resident * MAX_MULTIPROCESSORS
    return 4 * plan.tile_sums * (min(wave, plan.tiles(case) * chunks) + min(wave, plan.tiles(case)))


def on_cuda(inputs: ConvInputs, plan: TiledPlan | None = None) -> torch.Tensor:
    case = inputs.case
    if not _is_tiled(case):
        return direct.on_cuda(inputs)
    plan, taps, threads = plan or picked_plan(case), case.filter_size[0], WARPS * LANES
    # The patches of a 5 × 5 filter do not fit in Turing's shared memory.
    if plan.shared_bytes(taps) > architecture_on(inputs.x.device).block_shared_bytes:
        return direct.on_cuda(inputs)
    schedule = plan.schedule(case, min(multiprocessors_of(inputs.x.device), MAX_MULTIPROCESSORS))
    launch, shapes = plan.source(taps).launch, (case.as_struct(), by_value(np.array(astuple(schedule), np.int64)))
    y = inputs.x.new_empty(case.out_shape)
    partial = (
        inputs.x.new_empty(schedule.split_blocks + schedule.split_tiles - 1, plan.tile_sums)
        if schedule.split_blocks
        else None
    )
    blocks, tensors = schedule.whole_tiles + schedule.split_blocks, (inputs.x, inputs.weight, inputs.bias, y, partial)
    convolution(launch, "direct_tiled", blocks, threads, *tensors, *shapes, shared_bytes=plan.shared_bytes(taps))
    if schedule.split_blocks:
        blocks = schedule.split_tiles * plan.filters // WARPS
        convolution(launch, "add_shares", blocks, threads, partial, inputs.bias, y, *shapes)
    return y


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    return direct.on_cpu(inputs)


def _is_tiled(case: ConvCase) -> bool:
    height, width = case.filter_size
    return height == width and height in PLANS and case.stride == case.dilation == (1, 1) and case.size[1] < MAX_WIDTH
