"""The tensor-core GEMM: weights packed as the fragments that gemm.cu describes."""

import numpy as np
import torch

from gpuconform.outcomes import NotApplicable
from gpuconform.qgemm.case import Weights
from gpuconform.qgemm.packing import K_TILE, Tables, pack_nibbles, unpack_nibbles
from gpuconform.qgemm.product import Block, PackedProduct

# A weight's row splits into (tile, upper eight, row), and its column into
# (step, vector, pair, quad, instruction, register, element). In memory they nest as below.
LOGICAL = ("tile", "upper", "row", "step", "vector", "pair", "quad", "instruction", "register", "element")
PACKED = ("tile", "step", "vector", "row", "quad", "pair", "instruction", "element", "register", "upper")
TO_PACKED = [LOGICAL.index(axis) for axis in PACKED]


def block(batch: int, tiles: int, warps: int, resident: int) -> Block:
    return Block(batch * 8, tiles * 16, warps, (("BATCH", batch), ("TILES", tiles), ("BLOCKS", resident)))


UP_TO_8_ROWS = block(batch=1, tiles=1, warps=8, resident=4)
UP_TO_16_ROWS = block(batch=2, tiles=2, warps=8, resident=2)
MANY_ROWS = block(batch=4, tiles=4, warps=4, resident=2)


class Gemm(PackedProduct):
    kernel = "gemm"
    blocks = (UP_TO_8_ROWS, UP_TO_16_ROWS, MANY_ROWS)

    def __init__(self, weights: Weights) -> None:
        if weights.codes.is_cuda and torch.cuda.get_device_capability(weights.codes.device) < (8, 0):
            raise NotApplicable("gemm: its tensor-core instruction needs compute capability 8.0")
        super().__init__(weights)

    def pack(self, tables: Tables) -> Tables:
        codes = pack_nibbles(tables.codes.view(self._logical_shape(len(tables.codes))).permute(TO_PACKED))
        return Tables(codes, _pair_rows(tables.scales), None if tables.zeros is None else _pair_rows(tables.zeros))

    def unpack(self) -> Tables:
        packed, n = self.packed, len(self.packed.scales) * 16
        shape = self._logical_shape(n)
        codes = unpack_nibbles(packed.codes).view([shape[axis] for axis in TO_PACKED])
        return Tables(
            codes.permute(np.argsort(TO_PACKED).tolist()).reshape(n, -1),
            _unpair_rows(packed.scales),
            None if packed.zeros is None else _unpair_rows(packed.zeros),
        )

    def block_for(self, m: int) -> Block:
        return next((block for block in self.blocks if m <= block.rows), MANY_ROWS)

    def _logical_shape(self, n: int) -> tuple[int, ...]:
        return (n // 16, 2, 8, self.layout.padded_k // K_TILE, 2, 2, 4, 2, 2, 2)


def _pair_rows(table: torch.Tensor) -> torch.Tensor:
    """[n, groups] to [n / 16, groups, 8, 2], with rows r and r + 8 side by side."""
    return torch.unflatten(table, 0, (-1, 2, 8)).permute(0, 3, 2, 1).contiguous()


def _unpair_rows(table: torch.Tensor) -> torch.Tensor:
    return table.permute(0, 3, 2, 1).flatten(0, 2)
