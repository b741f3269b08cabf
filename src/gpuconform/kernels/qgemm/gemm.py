"""The portable tensor-core GEMM: weights packed as the fragments that gemm.cu describes."""

import torch

from gpuconform.device.architectures import Architecture
from gpuconform.kernels.qgemm.packing import Permutation, Tables, fragment_axes
from gpuconform.kernels.qgemm.product import BlockConfig, PortableProduct
from gpuconform.operators.quantized_gemm.codes import pack_codes, unpack_codes

ROWS = {"tile": -1, "upper": 2, "row": 8}
TABLE = Permutation(ROWS, {"group": -1}, ("tile", "group", "row", "upper"))


def block(batch: int, tiles: int, warps: int, resident: int) -> BlockConfig:
    return BlockConfig(
        batch * 8, tiles * 16, warps, (("BATCH", batch), ("TILES", tiles), ("RESIDENT_BLOCKS", resident))
    )


BLOCKS = {
    4: (block(1, tiles=1, warps=8, resident=4), block(2, 2, 8, 2), block(4, 4, 4, 2)),
    8: (block(1, tiles=1, warps=8, resident=2), block(2, 1, 8, 2), block(4, 2, 4, 2)),
}
"""Each width of codes has a block for up to 8, up to 16 and more rows. Wider codes leave room for fewer tiles."""


def _codes(bits: int) -> Permutation:
    columns = {"step": -1, "vector": bits // 2, "pair": 8 // bits, "quad": 4, "instruction": 2}
    lanes = ("tile", "step", "vector", "row", "quad")
    return Permutation(
        ROWS, columns | {"register": 2, "element": 2}, (*lanes, "pair", "instruction", *fragment_axes(bits))
    )


class Gemm(PortableProduct):
    kernel = "gemm"

    @classmethod
    def why_not_on(cls, architecture: Architecture, dtype: torch.dtype) -> str | None:
        return None if architecture.has_mma_k16 else "its tensor-core instruction needs compute capability 8.0"

    def pack(self, tables: Tables) -> Tables:
        bits, zeros = self.layout.format.bits, tables.zeros
        return Tables(
            pack_codes(_codes(bits).apply(tables.codes), bits),
            TABLE.apply(tables.scales).contiguous(),
            None if zeros is None else TABLE.apply(zeros).contiguous(),
        )

    def unpack(self) -> Tables:
        packed, bits, groups = self.packed, self.layout.format.bits, self.packed.scales.shape[1]
        return Tables(
            _codes(bits).undo(unpack_codes(packed.codes, bits), self.layout.padded_k),
            TABLE.undo(packed.scales, groups),
            None if packed.zeros is None else TABLE.undo(packed.zeros, groups),
        )

    @classmethod
    def block_for(cls, m: int, bits: int) -> BlockConfig:
        return next((block for block in BLOCKS[bits] if m <= block.rows), BLOCKS[bits][-1])
