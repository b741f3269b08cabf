"""The GEMV: weights packed row by row, multiplied without tensor cores."""

from dataclasses import replace

from gpuconform.kernels.qgemm.packing import Tables
from gpuconform.kernels.qgemm.product import BlockConfig, PackedProduct, PortableProduct
from gpuconform.operators.quantized_gemm.codes import pack_codes, unpack_codes


def block(batch: int, rows: int, warps: int, unroll: int) -> BlockConfig:
    return BlockConfig(batch, rows * warps, warps, (("BATCH", batch), ("ROWS", rows), ("UNROLL", unroll)))


ONE_ROW = block(batch=1, rows=2, warps=4, unroll=2)
MANY_ROWS = block(batch=4, rows=4, warps=4, unroll=1)


class RowByRow(PackedProduct):
    """Packs the weights row by row, as gemv.cu describes."""

    def pack(self, tables: Tables) -> Tables:
        return replace(tables, codes=pack_codes(tables.codes, self.layout.format.bits))

    def unpack(self) -> Tables:
        codes = unpack_codes(self.packed.codes, self.layout.format.bits)
        return replace(self.packed, codes=codes.view(-1, self.layout.padded_k))


class Gemv(RowByRow, PortableProduct):
    kernel = "gemv"

    @classmethod
    def block_for(cls, m: int, bits: int) -> BlockConfig:
        return ONE_ROW if m == 1 else MANY_ROWS
