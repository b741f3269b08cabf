"""The part of a packed product that does not depend on the kernel."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.qgemm.case import Weights
from gpuconform.qgemm.packing import Tables, multiply_on_cpu, tiled

N_TILE = 64
"""Weights are padded to this many rows, which every block shape divides."""


@dataclass(frozen=True)
class Block:
    """One specialization of a kernel: the piece of y that a block makes, and the constants that give it."""

    rows: int
    outputs: int
    warps: int
    constants: tuple[tuple[str, int], ...]


class PackedProduct(ABC):
    """Packs weights once; then maps fp16 [M, K] to [M, N], from the packed weights on either kind of device."""

    kernel: ClassVar[str]
    blocks: ClassVar[tuple[Block, ...]]

    def __init__(self, weights: Weights) -> None:
        self.layout, tables = tiled(weights, N_TILE)
        self.packed = self.pack(tables)

    @abstractmethod
    def pack(self, tables: Tables) -> Tables:
        """From one code an element to the kernel's layout."""

    @abstractmethod
    def unpack(self) -> Tables:
        """The inverse of `pack`."""

    @abstractmethod
    def block_for(self, m: int) -> Block:
        """The fastest of `blocks` for this many rows."""

    @classmethod
    def source(cls, block: Block, group_size: int, zero_points: bool) -> Source:
        path = Path(__file__).with_name(f"{cls.kernel}.cu")
        return read_source(path, GROUP=group_size, ZEROS=zero_points, WARPS=block.warps, **dict(block.constants))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = self.layout.arrange(x)
        return self.on_cuda(x) if x.is_cuda else multiply_on_cpu(x, self.layout, self.unpack())

    def on_cuda(self, x: torch.Tensor) -> torch.Tensor:
        (m, k), n, packed = x.shape, self.layout.n, self.packed
        block, y = self.block_for(m), x.new_empty(m, n)
        grid = blocks_for(m, block.rows) * blocks_for(n, block.outputs)
        self.source(block, self.layout.group_size, packed.zeros is not None).launch(
            self.kernel, grid, block.warps * 32, packed.codes, packed.scales, packed.zeros, x, y, m, n, k
        )
        return y
