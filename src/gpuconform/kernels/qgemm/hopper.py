"""Hopper's products, on weights packed as records.cuh describes."""

import numpy as np
import torch
from torch.nn import functional

from gpuconform.device import launching
from gpuconform.device.architectures import Architecture
from gpuconform.device.cuda import blocks_for, by_value, multiprocessors_of
from gpuconform.kernels.qgemm.packing import K_TILE, VECTOR_BYTES, Permutation, Tables, fragment_axes
from gpuconform.kernels.qgemm.plans import (
    NARROW_ROWS,
    RECORD_OUTPUTS,
    WARPGROUP_OUTPUTS,
    NarrowPlan,
    WgmmaPlan,
    narrow_plan_for,
    record_bytes,
    wgmma_plan_for,
)
from gpuconform.kernels.qgemm.product import Addend, PackedProduct
from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.operators.quantized_gemm.codes import pack_codes, unpack_codes

ROWS = {"tile": -1, "row": 8, "upper": 2}


def _codes(bits: int) -> Permutation:
    columns = {"step": -1, "vector": bits // 2, "instruction": 16 // bits, "register": 2, "quad": 4, "element": 2}
    lanes = ("step", "tile", "vector", "row", "quad")
    return Permutation(ROWS, columns, (*lanes, "instruction", *fragment_axes(bits)))


def _table(group_size: int) -> Permutation:
    return Permutation(ROWS, {"step": -1, "group": K_TILE // group_size}, ("step", "tile", "group", "row", "upper"))


class Wgmma(PackedProduct):
    """Launches wgmma.cu. Its packed tables are views of one tensor of records."""

    kernel = "wgmma"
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
        format_, records = self.layout.format, len(tables.codes) // RECORD_OUTPUTS * (self.layout.padded_k // K_TILE)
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
        plan = self.plan_for(len(x), multiprocessors_of(x.device))
        return self.launch(plan, x, bias, residual)

    def plan_for(self, m: int, multiprocessors: int) -> WgmmaPlan | NarrowPlan:
        return wgmma_plan_for(m, self.layout.n, self.layout.k, self.layout.format, multiprocessors)

    def launch(self, plan: WgmmaPlan | NarrowPlan, x: torch.Tensor, bias: Addend, residual: Addend) -> torch.Tensor:
        """The kernels take outputs in pairs, so an odd N costs a copy of them, and of the addends."""
        (m, k), n, format_ = x.shape, self.layout.n, self.layout.format
        y, addends = x.new_empty(m, n + n % 2), [_in_pairs(bias), _in_pairs(residual)]
        step_bytes = blocks_for(n, self.n_tile) * self.n_tile // RECORD_OUTPUTS * record_bytes(format_)
        operands = self.packed.codes, *addends, y, m, y.shape[1] // 2, k, step_bytes
        if isinstance(plan, NarrowPlan):
            plan.source(format_).launch(
                *("narrow", blocks_for(n, plan.outputs), plan.warps * 32),
                *(launching.tensor_map(x, m), *operands, plan.warp_bytes),
                shared_bytes=plan.shared_bytes,
                overlap=True,
            )
        else:
            tile, (width, wider) = plan.tile, divmod(blocks_for(n, WARPGROUP_OUTPUTS), plan.columns)
            batches, warps = blocks_for(m, tile.rows), 4 * (width + bool(wider)) + tile.fetching_warps
            tiling = by_value(np.array([batches, plan.columns, width, wider, plan.split], np.uint32))
            tiles = batches * plan.columns
            blocks = tiles * plan.split if plan.split > 1 else min(tiles, multiprocessors_of(x.device))
            tile.source(format_).launch(
                *("wgmma_product", blocks, warps * 32),
                *(launching.tensor_map(x, tile.rows), *operands, tiling),
                shared_bytes=tile.shared_bytes(format_),
                cluster=plan.split,
                overlap=True,
            )
        return y[:, :n].contiguous() if n % 2 else y


class NarrowOrWgmma(Wgmma):
    """Gives few rows to narrow.cu: there wgmma.cu is bound by its instructions and its start, not by memory."""

    def plan_for(self, m: int, multiprocessors: int) -> WgmmaPlan | NarrowPlan:
        if m > NARROW_ROWS:
            return super().plan_for(m, multiprocessors)
        return narrow_plan_for(m, self.layout.n, self.layout.format, multiprocessors)


def _in_pairs(addend: Addend) -> Addend:
    """Pads and aligns a dense addend to whole words. Most need neither."""
    if addend is None or not (addend.shape[-1] % 2 or addend.data_ptr() % 4):
        return addend
    return functional.pad(addend, (0, 1)) if addend.shape[-1] % 2 else addend.clone()
