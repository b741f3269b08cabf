"""The implicit GEMM's form for Hopper's copy engine: which cases strips.cu takes, and how it cuts them."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from gpuconform.conv.case import ConvCase
from gpuconform.conv.vectors import ELEMENT_BYTES, VECTOR
from gpuconform.device import launching
from gpuconform.device.cuda import Source, blocks_for, by_value, multiprocessors_of, read_source

TEAM, WIDE = 64, launching.SWIZZLED
REACH = 8
"""How far along a strip a filter's last tap may lie."""

FARTHEST_CORNER, WIDEST, MOST_TILES = 127, 2**15, 2**30
"""The limits of a map's frame, of the kernel's division by a row's length, and of its 32-bit coordinates."""

SHARED_BYTES, KEPT_BYTES, MOST_STAGES = 228 * 1024, 2048, 6
"""A multiprocessor's shared memory, and what of it the driver and the barriers take for each block."""

BYTES_A_CLOCK, END_CLOCKS_A_PLACE = 59, 10
"""For ranking: what the copy engine delivers, and the end of a tile."""

SHAPES = ((128, 200, 1, False), (64, 200, 2, False), (64, 112, 1, True), (64, 56, 1, True))
NARROW_SHAPES = ((64, 200, 2, True), (64, 56, 4, True))
"""Filters, places, resident blocks, and whether a step is a whole row of taps. Narrow is for one vector of channels."""


@dataclass(frozen=True)
class Strips:
    """A step is `taps` taps of `channels` channels. `resident` blocks fit on a multiprocessor."""

    filters: int
    places: int
    weight_stages: int
    strip_stages: int
    resident: int = 1
    taps: int = 1
    channels: int = WIDE

    @property
    def shared_bytes(self) -> int:
        rows = self.weight_stages * self.taps * self.filters + self.strip_stages * (self.places + REACH)
        zeros = VECTOR * (max(self.places, TEAM) if self.channels == VECTOR else 1)
        return (rows * self.channels + self.filters * self.places + zeros) * ELEMENT_BYTES

    def pixels(self, case: ConvCase) -> int:
        """The most that fit into the places with their gaps, wherever in a row the first one is."""
        width, gap = case.out_size[1], _gap(case)
        rows, rest = divmod(self.places - 1, width + gap)
        return 1 + rows * width + max(rest - gap, 0)

    def blocks(self, case: ConvCase) -> int:
        """If each took one tile."""
        pixel_tiles = blocks_for(case.batch * math.prod(case.out_size), self.pixels(case))
        return blocks_for(case.out_channels, self.filters) * pixel_tiles

    def clocks(self, case: ConvCase, multiprocessors: int) -> float:
        rounds = blocks_for(self.blocks(case), multiprocessors * self.resident)
        taps = blocks_for(case.in_channels, self.channels) * math.prod(case.filter_size)
        rows = self.filters + (self.places + REACH) / case.filter_size[1]
        tap = max(self.filters * self.places / 2048, rows * ELEMENT_BYTES / BYTES_A_CLOCK) * self.channels
        return rounds * (self.resident * taps * tap + self.places * END_CLOCKS_A_PLACE)

    def source(self, dtype: torch.dtype) -> Source:
        shape = {"TEAMS": self.filters // TEAM, "PLACES": self.places, "TAPS": self.taps, "CHANNELS": self.channels}
        stages = {"WEIGHT_STAGES": self.weight_stages, "STRIP_STAGES": self.strip_stages, "REACH": REACH}
        room = {"SHARED_BYTES": self.shared_bytes, "BLOCKS": self.resident}
        kind = {"BF16": dtype == torch.bfloat16, "WARPGROUPS": True}
        return read_source(Path(__file__).with_suffix(".cu"), "sm_90a", **shape, **stages, **room, **kind)

    def launch(
        self, case: ConvCase, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor
    ) -> None:
        (above, left), gap, pixels, tiles = case.padding, _gap(case), self.pixels(case), self.blocks(case)
        rows, places = case.out_size[0], case.out_size[1] + gap
        frame = (-above, -left), (rows - above - case.size[0], places - left - case.size[1])
        x_map = launching.pixel_map(x, self.places + REACH, self.channels, *frame)
        weight_map = launching.tensor_map(weight.flatten(1, 2), self.filters, self.channels)
        # Rows that are not whole vectors can have no map, and the kernel then uses none.
        y_map = x_map if case.out_channels % VECTOR else launching.tensor_map(y.flatten(0, 2), pixels)
        cut = [pixels, gap, blocks_for(case.out_channels, self.filters), tiles, blocks_for(2**31, places)]
        self.source(x.dtype).launch(
            "strip_gemm",
            min(tiles, self.resident * multiprocessors_of(x.device)),
            2 * self.filters + 64,
            *(x_map, weight_map, bias, y, y_map, case.as_struct(), by_value(np.array(cut, np.uint32))),
            shared_bytes=self.shared_bytes,
            overlap=True,
        )


def plans(case: ConvCase, multiprocessors: int) -> list[Strips]:
    """The likely fastest first. None, if the kernel does not take the case."""
    if (
        (case.groups, case.stride) != (1, (1, 1))
        or case.window[1] - 1 > REACH
        or max(case.window[0], *case.padding) > FARTHEST_CORNER
        or case.size[1] > WIDEST
        or case.batch * math.prod(case.out_size) * blocks_for(case.out_channels, TEAM) > MOST_TILES
    ):
        return []
    channels, shapes = (VECTOR, NARROW_SHAPES) if case.in_channels <= VECTOR else (WIDE, SHAPES)
    fitted = (_deepest(*shape, case.filter_size[1], channels) for shape in shapes)
    return sorted(fitted, key=lambda plan: plan.clocks(case, multiprocessors))


def _deepest(filters: int, places: int, resident: int, whole_row: bool, filter_width: int, channels: int) -> Strips:
    taps, weights_a_strip = (filter_width, 1) if whole_row else (1, 2)
    depths = range(MOST_STAGES, 1, -1)
    candidates = (Strips(filters, places, n * weights_a_strip, n, resident, taps, channels) for n in depths)
    return next(plan for plan in candidates if plan.shared_bytes + KEPT_BYTES <= SHARED_BYTES // resident)


def _gap(case: ConvCase) -> int:
    """The places between one row's outputs and the next's."""
    return max(case.size[1] + case.padding[1] - case.out_size[1], 0)
