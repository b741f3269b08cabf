"""Direct convolution tiled in shared memory and registers. Other geometries than its own go to the plain kernel."""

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
"""Of one lane's outputs. It divides the width of every VGG layer, and nearly those of AlexNet."""

LANES, WARPS, CHUNK = 32, 4, 4
WIDEST = 2**28
"""Offsets within a patch have 32 bits."""

TALL, FEW_CHUNKS = 28, 1500
"""From dev/benchmarks/conv_plans.py: two rows a lane win from this height, and one block at a time below so much
work."""

MAX_MULTIPROCESSORS = 160
"""More are not counted, so that the workspace has a bound that holds on any GPU."""


@dataclass(frozen=True)
class Work:
    """The `Work` of direct_tiled.cu."""

    whole_tiles: int
    shared_tiles: int
    sharers: int
    chunks: int


@dataclass(frozen=True)
class Plan:
    """A block makes `filters` filters and a lane `rows` rows. A wave is `resident` blocks on each multiprocessor.

    The tiles of the last wave are shared out if that takes at least `least_saving` chunks off the busiest
    multiprocessor, since their sums then travel through memory and need a second launch.
    """

    filters: int
    rows: int
    resident: int = 2
    least_saving: float = 2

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

    def work(self, case: ConvCase, multiprocessors: int) -> Work:
        tiles, chunks = self.tiles(case), blocks_for(case.group_channels, CHUNK)
        wave = self.resident * multiprocessors
        rest = tiles % wave
        sharers = min(wave, rest * chunks)
        busiest = blocks_for(sharers, multiprocessors) * blocks_for(rest * chunks, wave)
        if blocks_for(rest, multiprocessors) * chunks - busiest < self.least_saving:
            return Work(tiles, 0, 0, chunks)
        return Work(tiles - rest, rest, sharers, chunks)


TILES = {3: (Plan(64, 1), Plan(32, 2)), 5: (Plan(32, 1), Plan(32, 2))}
"""By the filter's side. The weights of 64 filters of 5 × 5 need more shared memory than some GPUs give a block."""


def picked_plan(case: ConvCase) -> Plan:
    one_row, two_rows = TILES[case.filter_size[0]]
    plan = two_rows if case.filter_size[0] == 3 and case.out_size[0] >= TALL else one_row
    return replace(plan, resident=1) if plan.tiles(case) * blocks_for(case.group_channels, CHUNK) < FEW_CHUNKS else plan


def plans(case: ConvCase) -> list[Plan]:
    """The picked one first. The plain kernel has none."""
    if not _is_tiled(case):
        return []
    changes: list[dict[str, Any]] = [{}, {"least_saving": 0}, {"least_saving": math.inf}, {"resident": 1}]
    others = (replace(tile, **change) for tile in TILES[case.filter_size[0]] for change in changes)
    return list(dict.fromkeys([picked_plan(case), *others]))


def sources() -> list[Source]:
    return [*(tile.source(3) for tile in TILES[3]), TILES[5][0].source(5)]


def workspace_bytes(case: ConvCase) -> int:
    """An upper bound: there are no more shares than the blocks of a wave and the tiles that they share."""
    if not _is_tiled(case):
        return 0
    plan, chunks = picked_plan(case), blocks_for(case.group_channels, CHUNK)
    if plan.resident * chunks <= plan.least_saving:
        return 0
    wave = plan.resident * MAX_MULTIPROCESSORS
    return 4 * plan.tile_sums * (min(wave, plan.tiles(case) * chunks) + min(wave, plan.tiles(case)))


def on_cuda(inputs: ConvInputs, plan: Plan | None = None) -> torch.Tensor:
    case = inputs.case
    if not _is_tiled(case):
        return direct.on_cuda(inputs)
    plan, taps, threads = plan or picked_plan(case), case.filter_size[0], WARPS * LANES
    # The patches of a 5 × 5 filter do not fit in Turing's shared memory.
    if plan.shared_bytes(taps) > architecture_on(inputs.x.device).block_shared_bytes:
        return direct.on_cuda(inputs)
    work = plan.work(case, min(multiprocessors_of(inputs.x.device), MAX_MULTIPROCESSORS))
    launch, shapes = plan.source(taps).launch, (case.as_struct(), by_value(np.array(astuple(work), np.int64)))
    y = inputs.x.new_empty(case.out_shape)
    partial = inputs.x.new_empty(work.sharers + work.shared_tiles - 1, plan.tile_sums) if work.sharers else None
    blocks, tensors = work.whole_tiles + work.sharers, (inputs.x, inputs.weight, inputs.bias, y, partial)
    convolution(launch, "direct_tiled", blocks, threads, *tensors, *shapes, shared_bytes=plan.shared_bytes(taps))
    if work.sharers:
        blocks = work.shared_tiles * plan.filters // WARPS
        convolution(launch, "add_shares", blocks, threads, partial, inputs.bias, y, *shapes)
    return y


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    return direct.on_cpu(inputs)


def _is_tiled(case: ConvCase) -> bool:
    height, width = case.filter_size
    return height == width and height in TILES and case.stride == case.dilation == (1, 1) and case.size[1] < WIDEST
