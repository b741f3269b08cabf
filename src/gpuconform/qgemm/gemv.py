"""The GEMV: weights packed row by row, multiplied without tensor cores."""

from dataclasses import replace

from gpuconform.qgemm.packing import Tables, pack_nibbles, unpack_nibbles
from gpuconform.qgemm.product import Block, PackedProduct


def block(batch: int, rows: int, warps: int, unroll: int) -> Block:
    return Block(batch, rows * warps, warps, (("BATCH", batch), ("ROWS", rows), ("UNROLL", unroll)))


ONE_ROW = block(batch=1, rows=2, warps=4, unroll=2)
MANY_ROWS = block(batch=4, rows=4, warps=4, unroll=1)


class Gemv(PackedProduct):
    kernel = "gemv"
    blocks = (ONE_ROW, MANY_ROWS)

    def pack(self, tables: Tables) -> Tables:
        return replace(tables, codes=pack_nibbles(tables.codes))

    def unpack(self) -> Tables:
        return replace(self.packed, codes=unpack_nibbles(self.packed.codes).view(-1, self.layout.padded_k))

    def block_for(self, m: int) -> Block:
        return ONE_ROW if m == 1 else MANY_ROWS
