"""The implicit GEMM's form for Hopper's copy engine: which cases strips.cu takes, and how it cuts them."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from gpuconform.device import launching
from gpuconform.device.architectures import architecture_named
from gpuconform.device.cuda import Source, blocks_for, by_value, multiprocessors_of, read_source
from gpuconform.kernels.conv.spatial.vectors import ELEMENT_BYTES, VECTOR
from gpuconform.operators.conv2d.case import ConvCase

FILTERS, THREADS, WIDE = 64, 160, launching.SWIZZLED_COLUMNS
PLACES = (200, 144, 112, 56)
"""With these, VGG's and AlexNet's layers nearly fill whole waves of 132 multiprocessors."""

REACH = 8
"""How far along a strip a filter's last tap may lie."""

FARTHEST_CORNER, WIDEST, MAX_TILES = 127, 2**15, 2**30
"""The limits of a map's frame, of the kernel's division by a row's length, and of its 32-bit coordinates."""

MAX_SHARED_BYTES, MAX_STAGES, BARRIER_BYTES = architecture_named("sm_90").block_shared_bytes, 6, 8

BYTES_A_CLOCK, PRODUCTS_A_CLOCK, END_CLOCKS = 64, 2048, 1000
"""For ranking: what a multiprocessor fetches and multiplies, and the end of a tile."""


@dataclass(frozen=True)
class Strips:
    """A step is `channels` channels of a filter row of `taps` taps. `resident` blocks fit on a multiprocessor."""

    places: int
    taps: int
    stages: int
    channels: int = WIDE
    resident: int = 1

    @property
    def step_bytes(self) -> int:
        return (self.taps * FILTERS + self.places + REACH) * self.channels * ELEMENT_BYTES

    @property
    def shared_bytes(self) -> int:
        outputs, zeros = FILTERS * self.places, VECTOR * (self.places if self.channels == VECTOR else 1)
        return self.stages * (self.step_bytes + 2 * BARRIER_BYTES) + (outputs + zeros) * ELEMENT_BYTES

    def pixels(self, case: ConvCase) -> int:
        """The most that fit into the places with their gaps, wherever in a row the first one is."""
        width, gap = case.out_size[1], _gap(case)
        rows, rest = divmod(self.places - 1, width + gap)
        return 1 + rows * width + max(rest - gap, 0)

    def tiles(self, case: ConvCase) -> int:
        pixel_tiles = blocks_for(case.batch * math.prod(case.out_size), self.pixels(case))
        return blocks_for(case.out_channels, FILTERS) * pixel_tiles

    def steps(self, case: ConvCase) -> int:
        return blocks_for(case.in_channels, self.channels) * case.filter_size[0]

    def clocks(self, case: ConvCase, multiprocessors: int) -> float:
        products = FILTERS * self.places * self.taps * self.channels
        step = max(products / PRODUCTS_A_CLOCK, self.step_bytes / BYTES_A_CLOCK)
        return blocks_for(self.tiles(case), multiprocessors) * (self.steps(case) * step + END_CLOCKS)

    def source(self, dtype: torch.dtype) -> Source:
        shape = {"PLACES": self.places, "TAPS": self.taps, "CHANNELS": self.channels, "REACH": REACH}
        room = {"STAGES": self.stages, "SHARED_BYTES": self.shared_bytes, "BLOCKS": self.resident}
        kind = {"BF16": dtype == torch.bfloat16, "WARPGROUPS": True}
        return read_source(Path(__file__).with_suffix(".cu"), "sm_90a", **shape, **room, **kind)

    def launch(
        self, case: ConvCase, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor
    ) -> None:
        (above, left), gap, pixels, tiles = case.padding, _gap(case), self.pixels(case), self.tiles(case)
        rows, places = case.out_size[0], case.out_size[1] + gap
        frame = (-above, -left), (rows - above - case.size[0], places - left - case.size[1])
        x_map = launching.im2col_map(x, self.places + REACH, self.channels, *frame)
        weight_map = launching.tensor_map(weight.flatten(1, 2), FILTERS, self.channels)
        # Rows that are not whole vectors can have no map, and the kernel then uses none.
        y_map = x_map if case.out_channels % VECTOR else launching.tensor_map(y.flatten(0, 2), pixels)
        cut = pixels, gap, blocks_for(case.out_channels, FILTERS), tiles, self.steps(case), blocks_for(2**31, places)
        self.source(x.dtype).launch(
            "strip_gemm",
            min(tiles, self.resident * multiprocessors_of(x.device)),
            THREADS,
            *(x_map, weight_map, bias, y, y_map, case.as_struct(), by_value(np.array(cut, np.uint32))),
            shared_bytes=self.shared_bytes,
            overlap=True,
        )


def plans(case: ConvCase, multiprocessors: int) -> list[Strips]:
    """The likely fastest first. There are none if the kernel does not take the case."""
    if (
        (case.groups, case.stride) != (1, (1, 1))
        or case.window[1] - 1 > REACH
        or max(case.window[0], *case.padding) > FARTHEST_CORNER
        or case.size[1] > WIDEST
        or case.batch * math.prod(case.out_size) * blocks_for(case.out_channels, FILTERS) > MAX_TILES
    ):
        return []
    rows, taps = case.filter_size
    if case.in_channels <= VECTOR:
        # Such short rows are slow to fetch. With a stage for each filter row, the weights are fetched once.
        return [Strips(max(PLACES), taps, min(max(rows, 2), MAX_STAGES), VECTOR, resident=2)]
    return sorted((_deepest(places, taps) for places in PLACES), key=lambda plan: plan.clocks(case, multiprocessors))


def _deepest(places: int, taps: int) -> Strips:
    candidates = (Strips(places, taps, stages) for stages in range(MAX_STAGES, 1, -1))
    return next(plan for plan in candidates if plan.shared_bytes <= MAX_SHARED_BYTES)


def _gap(case: ConvCase) -> int:
    """The places between one row's outputs and the next's."""
    return max(case.size[1] + case.padding[1] - case.out_size[1], 0)
