"""Tiles a strided or dilated convolution so that each tile meets a dense filter at stride 1.

Along one axis, taps that are `phases` apart read pixels that are `pitch` apart, and so do outputs that are `spacing`
apart. So each phase of the taps becomes a channel of its own, and each residue of the outputs gets tiles of its own.
No output is computed only to be dropped by the stride, and no zeros are put between dilated taps.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from gpuconform.device.cuda import blocks_for, by_value
from gpuconform.operators.conv2d.case import ConvCase


@dataclass(frozen=True)
class Axis:
    """The tiling of one axis: each of `spacing` residues has `tiles` tiles, and each tile yields `step` outputs."""

    phases: int
    spacing: int
    pitch: int
    step: int
    tiles: int

    @classmethod
    def of(cls, case: ConvCase, axis: int, side: int) -> Self:
        stride, dilation, outputs = case.stride[axis], case.dilation[axis], case.out_size[axis]
        pitch = math.lcm(stride, dilation)
        spacing, step = min(pitch // stride, outputs), side - taps_per_phase(case, axis) + 1
        # Any pitch that leaves the image at once will do, and this one fits in 32 bits.
        pitch = min(pitch, case.size[axis] + case.padding[axis])
        return cls(phases_of(case, axis), spacing, pitch, step, blocks_for(outputs, spacing * step))

    def as_struct(self) -> np.ndarray[Any, Any]:
        return by_value(np.array([self.phases, self.spacing, self.pitch, self.step, self.tiles], np.int32))


def phases_of(case: ConvCase, axis: int) -> int:
    return min(case.stride[axis] // math.gcd(case.stride[axis], case.dilation[axis]), case.filter_size[axis])


def taps_per_phase(case: ConvCase, axis: int) -> int:
    return blocks_for(case.filter_size[axis], phases_of(case, axis))


class Polyphase:
    """A case's square tiles, numbered by sample, row, residue of the row, column and residue of the column."""

    def __init__(self, case: ConvCase, side: int) -> None:
        self.case, self.side = case, side
        self.axes = Axis.of(case, 0, side), Axis.of(case, 1, side)
        self.phases = math.prod(axis.phases for axis in self.axes)
        self.tiles = case.batch * math.prod(axis.tiles * axis.spacing for axis in self.axes)

    def cut(self, x: torch.Tensor) -> torch.Tensor:
        """Maps the input to [channels × phases, tiles, side, side]."""
        padded = torch.nn.functional.pad(x, (0, 1, 0, 1))
        tiles = padded[:, :, self._pixels(0)][..., self._pixels(1)]
        return tiles.permute(1, 2, 5, 0, 3, 6, 4, 7).reshape(-1, self.tiles, self.side, self.side)

    def split(self, weight: torch.Tensor) -> torch.Tensor:
        """Maps the weight to [filters, group channels × phases, taps per phase, taps per phase]."""
        (down, across), (height, width) = self.axes, self.case.filter_size
        padded = torch.nn.functional.pad(weight, (0, -width % across.phases, 0, -height % down.phases))
        phases = torch.unflatten(torch.unflatten(padded, 3, (-1, across.phases)), 2, (-1, down.phases))
        return phases.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)

    def join(self, tiles: torch.Tensor) -> torch.Tensor:
        """Maps [filters, tiles, side, side] to the output."""
        (down, across), (height, width) = self.axes, self.case.out_size
        grid = self.case.batch, down.tiles, down.spacing, across.tiles, across.spacing
        valid = torch.unflatten(tiles[..., : down.step, : across.step], 1, grid)
        dense = valid.permute(1, 0, 2, 6, 3, 4, 7, 5).flatten(5, 7).flatten(2, 4)
        return dense[..., :height, :width].contiguous()

    def _pixels(self, index: int) -> torch.Tensor:
        """Returns pixel indices [phases, tiles, side]. Any pixel outside the image is the one just past its end."""
        case, axis = self.case, self.axes[index]
        outputs = torch.arange(axis.tiles)[:, None] * axis.step * axis.spacing + torch.arange(axis.spacing)
        starts = torch.arange(axis.phases)[:, None] * case.dilation[index] + outputs.flatten() * case.stride[index]
        pixels = starts[..., None] - case.padding[index] + torch.arange(self.side) * axis.pitch
        return pixels.where((pixels >= 0) & (pixels < case.size[index]), case.size[index])
