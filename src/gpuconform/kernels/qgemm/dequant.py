"""Dequantize, then cuBLAS: the obvious way, which writes and reads again four times the bytes of int4 weights."""

from pathlib import Path

import torch

from gpuconform.device.cuda import Source, read_source
from gpuconform.device.precision import fp32_sums
from gpuconform.kernels.qgemm.gemv import RowByRow
from gpuconform.kernels.qgemm.packing import KernelFormat
from gpuconform.kernels.qgemm.product import Addend, add_and_round

COLUMNS_PER_THREAD = 8


class Dequant(RowByRow):
    kernel = "dequant"
    n_tile = 1
    rounds_weights = True

    @staticmethod
    def source(format_: KernelFormat) -> Source:
        return read_source(Path(__file__).with_name("dequant.cu"), None, **format_.constants)

    def dense(self) -> torch.Tensor:
        packed = self.packed
        dense = packed.scales.new_empty(self.layout.n, self.layout.padded_k)
        vectors = dense.numel() // COLUMNS_PER_THREAD
        source = self.source(self.layout.format)
        source.launch_each(self.kernel, vectors, packed.codes, packed.scales, packed.zeros, dense, vectors)
        return dense

    def on_cuda(self, x: torch.Tensor, bias: Addend, residual: Addend) -> torch.Tensor:
        with fp32_sums():
            if bias is None and residual is None:
                return x @ self.dense().T
            return add_and_round(torch.mm(x, self.dense().T, out_dtype=torch.float32), bias, residual, x.dtype)
