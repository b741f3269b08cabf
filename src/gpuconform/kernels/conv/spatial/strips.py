"""Plans for strips.cu, the implicit GEMM that Hopper's TMA feeds: which cases it takes, and how it tiles them."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from gpuconform.device import launching
from gpuconform.device.architectures import architecture_named
from gpuconform.device.cuda import Source, blocks_for, by_value, multiprocessors_of, read_source
from gpuconform.kernels.conv.spatial.channels_last import ELEMENT_BYTES, VECTOR
from gpuconform.operators.conv2d.case import ConvCase

FILTERS, THREADS, WIDE_CHANNELS = 64, 160, launching.SWIZZLED_COLUMNS
STRIP_LENGTHS = (200, 144, 112, 56)
"""With these lengths of a strip, VGG's and AlexNet's layers nearly fill whole waves of 132 multiprocessors."""

HALO = 8
"""A filter row's last tap may lie this many positions past its first."""

MAX_CORNER_OFFSET, MAX_WIDTH, MAX_TILES = 127, 2**15, 2**30
"""These limits come from a tensor map's bounding box, the kernel's division by a row's length, and 32-bit indices."""

MAX_SHARED_BYTES, MAX_STAGES, BARRIER_BYTES = architecture_named("sm_90").block_shared_bytes, 6, 8

BYTES_PER_CLOCK, PRODUCTS_PER_CLOCK, END_CLOCKS = 64, 2048, 1000
"""The cost model that ranks plans: what a multiprocessor fetches and multiplies, and the fixed cost of a tile."""


@dataclass(frozen=True)
class StripPlan:
    """A plan of strips.cu: a tile is a strip of `positions`, and `resident` blocks fit on a multiprocessor.

    A step of the pipeline is `channels` channels of one filter row, which has `taps` taps.
    """

    positions: int
    taps: int
    stages: int
    channels: int = WIDE_CHANNELS
    resident: int = 1

    @property
    def step_bytes(self) -> int:
        return (self.taps * FILTERS + self.positions + HALO) * self.channels * ELEMENT_BYTES

    @property
    def shared_bytes(self) -> int:
        outputs, zeros = FILTERS * self.positions, VECTOR * (self.positions if self.channels == VECTOR else 1)
        return self.stages * (self.step_bytes + 2 * BARRIER_BYTES) + (outputs + zeros) * ELEMENT_BYTES

    def pixels(self, case: ConvCase) -> int:
        """Returns the most output pixels that fit into a strip with their gaps, wherever in a row it starts."""
        width, gap = case.out_size[1], _gap(case)
        rows, rest = divmod(self.positions - 1, width + gap)
        return 1 + rows * width + max(rest - gap, 0)

    def tiles(self, case: ConvCase) -> int:
        pixel_tiles = blocks_for(case.batch * math.prod(case.out_size), self.pixels(case))
        return blocks_for(case.out_channels, FILTERS) * pixel_tiles

    def steps(self, case: ConvCase) -> int:
        return blocks_for(case.in_channels, self.channels) * case.filter_size[0]

    def clocks(self, case: ConvCase, multiprocessors: int) -> float:
        products = FILTERS * self.positions * self.taps * self.channels
        step = max(products / PRODUCTS_PER_CLOCK, self.step_bytes / BYTES_PER_CLOCK)
        return blocks_for(self.tiles(case), multiprocessors) * (self.steps(case) * step + END_CLOCKS)

    def source(self, dtype: torch.dtype) -> Source:
        shape = {"POSITIONS": self.positions, "TAPS": self.taps, "CHANNELS": self.channels, "HALO": HALO}
        resources = {"STAGES": self.stages, "SHARED_BYTES": self.shared_bytes, "RESIDENT_BLOCKS": self.resident}
        kind = {"BF16": dtype == torch.bfloat16, "USE_WGMMA": True}
        return read_source(Path(__file__).with_suffix(".cu"), "sm_90a", **shape, **resources, **kind)

    def launch(
        self, case: ConvCase, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor
    ) -> None:
        (above, left), gap, pixels, tiles = case.padding, _gap(case), self.pixels(case), self.tiles(case)
        rows, positions = case.out_size[0], case.out_size[1] + gap
        bounding_box = (-above, -left), (rows - above - case.size[0], positions - left - case.size[1])
        x_map = launching.im2col_map(x, self.positions + HALO, self.channels, *bounding_box)
        weight_map = launching.tensor_map(weight.flatten(1, 2), FILTERS, self.channels)
        # Rows that are not whole vectors can have no tensor map, and the kernel then uses none.
        y_map = x_map if case.out_channels % VECTOR else launching.tensor_map(y.flatten(0, 2), pixels)
        layout = (
            pixels,
            gap,
            blocks_for(case.out_channels, FILTERS),
            tiles,
            self.steps(case),
            blocks_for(2**31, positions),
        )
        self.source(x.dtype).launch(
            "strip_gemm",
            min(tiles, self.resident * multiprocessors_of(x.device)),
            THREADS,
            *(x_map, weight_map, bias, y, y_map, case.as_struct(), by_value(np.array(layout, np.uint32))),
            shared_bytes=self.shared_bytes,
            overlap=True,
        )


def plans(case: ConvCase, multiprocessors: int) -> list[StripPlan]:
    """Lists the plans, the likely fastest first. There are none if the kernel does not take the case."""
    if (
        (case.groups, case.stride) != (1, (1, 1))
        or case.window[1] - 1 > HALO
        or max(case.window[0], *case.padding) > MAX_CORNER_OFFSET
        or case.size[1] > MAX_WIDTH
        or case.batch * math.prod(case.out_size) * blocks_for(case.out_channels, FILTERS) > MAX_TILES
    ):
        return []
    rows, taps = case.filter_size
    if case.in_channels <= VECTOR:
        # Such short rows are slow to fetch. With a stage for each filter row, the weights are fetched once.
        return [StripPlan(max(STRIP_LENGTHS), taps, min(max(rows, 2), MAX_STAGES), VECTOR, resident=2)]
    return sorted(
        (_with_most_stages(positions, taps) for positions in STRIP_LENGTHS),
        key=lambda plan: plan.clocks(case, multiprocessors),
    )


def _with_most_stages(positions: int, taps: int) -> StripPlan:
    candidates = (StripPlan(positions, taps, stages) for stages in range(MAX_STAGES, 1, -1))
    return next(plan for plan in candidates if plan.shared_bytes <= MAX_SHARED_BYTES)


def _gap(case: ConvCase) -> int:
    """Counts the positions between one row's outputs and the next's."""
    return max(case.size[1] + case.padding[1] - case.out_size[1], 0)
