"""Cuts the padded input into overlapping tiles, for the algorithms that transform it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from gpuconform.device.cuda import by_value
from gpuconform.operators.conv2d.case import ConvCase, Pair


@dataclass(frozen=True)
class Tiling:
    """Each tile of `size` yields `step` outputs of the convolution at stride 1; a larger stride picks among them."""

    case: ConvCase
    size: Pair

    @property
    def step(self) -> Pair:
        rows, columns = (side - window + 1 for side, window in zip(self.size, self.case.window, strict=True))
        return rows, columns

    @property
    def grid(self) -> Pair:
        rows, columns = ((self.case.out_size[a] - 1) * self.case.stride[a] // self.step[a] + 1 for a in (0, 1))
        return rows, columns

    @property
    def count(self) -> int:
        return self.case.batch * self.grid[0] * self.grid[1]

    def as_struct(self) -> np.ndarray[Any, Any]:
        """Returns the `Tiling` of shape.cuh."""
        return by_value(np.array([*self.size, *self.step, *self.grid], np.int32))

    def cut(self, x: torch.Tensor) -> torch.Tensor:
        """Maps [batch, channels, height, width] to [tiles, channels, *size]."""
        (top, left), (rows, columns) = self.case.padding, self.size
        padded = functional.pad(x, (left, left + columns, top, top + rows))
        tiles = padded.unfold(2, rows, self.step[0]).unfold(3, columns, self.step[1])
        return tiles[:, :, : self.grid[0], : self.grid[1]].permute(0, 2, 3, 1, 4, 5).flatten(0, 2)

    def join(self, tiles: torch.Tensor) -> torch.Tensor:
        """Maps [tiles, filters, at least *step] to the output."""
        case = self.case
        valid = torch.unflatten(tiles[..., : self.step[0], : self.step[1]], 0, (case.batch, *self.grid))
        dense = valid.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)
        return dense[..., :: case.stride[0], :: case.stride[1]][
            ..., : case.out_size[0], : case.out_size[1]
        ].contiguous()
