"""Hopper's products, on weights packed as records.cuh describes."""

import torch

from gpuconform.device.architectures import Architecture
from gpuconform.device.cuda import blocks_for, multiprocessors_of
from gpuconform.device.launching import tensor_map
from gpuconform.kernels.qgemm.packing import K_TILE, VECTOR_BYTES, Permutation, Tables, fragment_axes
from gpuconform.kernels.qgemm.plans import NARROW_ROWS, NarrowPlan, WgmmaPlan, narrow_plan_for, wgmma_plan_for
from gpuconform.kernels.qgemm.product import Addend, PackedProduct
from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.operators.quantized_gemm.codes import pack_codes, unpack_codes

ROWS = {"record": -1, "tile": 4, "upper": 2, "row": 8}


def _codes(bits: int) -> Permutation:
    columns = {"step": -1, "vector": bits // 2, "instruction": 16 // bits, "register": 2, "quad": 4, "element": 2}
    lanes = ("record", "step", "tile", "vector", "row", "quad")
    return Permutation(ROWS, columns, (*lanes, "instruction", *fragment_axes(bits)))


def _table(group_size: int) -> Permutation:
    return Permutation(
        ROWS, {"step": -1, "group": K_TILE // group_size}, ("record", "step", "group", "tile", "row", "upper")
    )


class Wgmma(PackedProduct):
    """Launches wgmma.cu. Its packed tables are views of one tensor of records."""

    kernel = "wgmma"
    n_tile = 256
    k_multiple = VECTOR_BYTES // 2
    rounds_weights = True

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        if weights.codes.is_cuda:
            # The kernel reads its weights before it waits for earlier kernels, so they must be complete.
            torch.cuda.current_stream(weights.codes.device).synchronize()

    @classmethod
    def why_not_on(cls, architecture: Architecture, dtype: torch.dtype) -> str | None:
        return None if architecture.has_wgmma else "its tensor-core instruction exists on compute capability 9.0 only"

    def pack(self, tables: Tables) -> Tables:
        format_, records = self.layout.format, len(tables.codes) // 64 * (self.layout.padded_k // K_TILE)
        parts = [pack_codes(_codes(format_.bits).apply(tables.codes), format_.bits).view(records, -1)]
        for table in (tables.scales, *([] if tables.zeros is None else [tables.zeros])):
            parts.append(_table(format_.group_size).apply(table).reshape(records, -1).view(torch.uint8))
        codes, scales, *zeros = torch.cat(parts, 1).split([part.shape[1] for part in parts], 1)
        return Tables(codes, scales.view(format_.dtype), zeros[0].view(format_.dtype) if zeros else None)

    def unpack(self) -> Tables:
        packed, format_, k = self.packed, self.layout.format, self.layout.padded_k
        table, groups = _table(format_.group_size), k // format_.group_size
        return Tables(
            _codes(format_.bits).undo(unpack_codes(packed.codes, format_.bits), k),
            table.undo(packed.scales, groups),
            None if packed.zeros is None else table.undo(packed.zeros, groups),
        )

    def on_cuda(self, x: torch.Tensor, bias: Addend, residual: Addend) -> torch.Tensor:
        plan = wgmma_plan_for(len(x), self.layout.n, self.layout.k, multiprocessors_of(x.device))
        return self.launch_wgmma(plan, x, bias, residual)

    def launch_wgmma(self, plan: WgmmaPlan, x: torch.Tensor, bias: Addend, residual: Addend) -> torch.Tensor:
        (m, k), n, tile, format_ = x.shape, self.layout.n, plan.tile, self.layout.format
        y, clusters = x.new_empty(m, n), blocks_for(m, tile.rows) * blocks_for(n, tile.outputs)
        tile.source(format_).launch(
            "wgmma_product",
            clusters * plan.split,
            tile.warpgroups * 128,
            *(tensor_map(x, tile.rows), self.packed.codes, bias, residual, y, m, n, k, plan.split),
            shared_bytes=tile.shared_bytes(format_),
            cluster=plan.split,
            overlap=True,
        )
        return y


class NarrowOrWgmma(Wgmma):
    """Gives few rows to narrow.cu: there wgmma.cu is bound by its instructions and its start, not by memory."""

    def on_cuda(self, x: torch.Tensor, bias: Addend, residual: Addend) -> torch.Tensor:
        if len(x) > NARROW_ROWS:
            return super().on_cuda(x, bias, residual)
        plan = narrow_plan_for(len(x), self.layout.n, self.layout.format, multiprocessors_of(x.device))
        return self.launch_narrow(plan, x, bias, residual)

    def launch_narrow(self, plan: NarrowPlan, x: torch.Tensor, bias: Addend, residual: Addend) -> torch.Tensor:
        (m, k), n = x.shape, self.layout.n
        y = x.new_empty(m, n)
        plan.source(self.layout.format).launch(
            "narrow",
            blocks_for(n, plan.outputs),
            plan.warps * 32,
            *(x, self.packed.codes, bias, residual, y, m, n, k),
            shared_bytes=plan.shared_bytes,
            overlap=True,
        )
        return y
