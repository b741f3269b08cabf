"""How wgmma.cu and narrow.cu divide a product among blocks. The constants are from dev/benchmarks/qgemm_plans.py."""

import functools
from dataclasses import dataclass
from pathlib import Path

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.kernels.qgemm.packing import K_TILE, KernelFormat

TARGET = "sm_90a"
MULTIPROCESSOR_BYTES = 228 * 1024
BYTES_BESIDE_STAGES = 2 * 1024
"""Beside its stages, a block's shared memory holds the driver's part, and the barriers with their padding."""

MAX_STAGES, MAX_SPLIT = 16, 8
CLUSTER_OCCUPANCY = 0.82
"""Clusters of three or more blocks fill only this much of a GPU, since each must lie within one GPC."""

START_US, REDUCTION_US = 3.0, 1.5
"""The cost model charges these for a block's start, and for each warpgroup's reduction across blocks."""

NARROW_ROWS = 16
MIN_WARPS, MAX_WARPS = 4, 16


@dataclass(frozen=True)
class WgmmaTile:
    """The constants of wgmma.cu. The stages take as much shared memory as lets `resident` blocks fit."""

    rows: int
    warpgroups: int
    chunk: int
    resident: int

    @property
    def outputs(self) -> int:
        return 64 * self.warpgroups

    def stages(self, format_: KernelFormat) -> int:
        available = MULTIPROCESSOR_BYTES // self.resident - BYTES_BESIDE_STAGES
        return max(2, min(MAX_STAGES, available // self._stage_bytes(format_)))

    def shared_bytes(self, format_: KernelFormat) -> int:
        return max(self.stages(format_) * self._stage_bytes(format_), self.rows * (self.outputs + 4) * 4)

    def source(self, format_: KernelFormat) -> Source:
        shape = {"ROWS": self.rows, "WARPGROUPS": self.warpgroups, "CHUNK": self.chunk}
        resources = {
            "STAGES": self.stages(format_),
            "SHARED_BYTES": self.shared_bytes(format_),
            "RESIDENT_BLOCKS": self.resident,
        }
        return read_source(Path(__file__).with_name("wgmma.cu"), TARGET, **format_.constants, **shape, **resources)

    def _stage_bytes(self, format_: KernelFormat) -> int:
        table_bytes = 2 * K_TILE // format_.group_size * (1 + format_.zero_points)
        return self.rows * K_TILE * 2 + self.outputs * (K_TILE * format_.bits // 8 + table_bytes)


@dataclass(frozen=True)
class WgmmaPlan:
    """A launch of wgmma.cu, in which a cluster of `split` blocks divides the K of each tile."""

    tile: WgmmaTile
    split: int


@dataclass(frozen=True)
class NarrowPlan:
    """The constants of narrow.cu."""

    rows: int
    outputs: int
    warps: int
    resident: int

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.rows * (K_TILE * 2 + 16)

    def source(self, format_: KernelFormat) -> Source:
        shape = {"BATCH": self.rows // 8, "TILES": self.outputs // 16, "WARPS": self.warps}
        resources = {"SHARED_BYTES": self.shared_bytes, "RESIDENT_BLOCKS": self.resident}
        return read_source(Path(__file__).with_name("narrow.cu"), None, **format_.constants, **shape, **resources)


TILES = {
    WgmmaTile(32, 2, 4, 3): 0.9,
    WgmmaTile(64, 1, 4, 3): 0.85,
    WgmmaTile(128, 2, 4, 1): 0.79,
    WgmmaTile(128, 4, 2, 1): 1.33,
}
"""Maps each tile to the µs that one of its steps takes on a full multiprocessor."""


@functools.lru_cache(maxsize=1024)
def wgmma_plan_for(m: int, n: int, k: int, multiprocessors: int) -> WgmmaPlan:
    """Picks the tile and the split whose waves of blocks end first, among the shortest tiles that hold the rows."""
    rows, steps = min((tile.rows for tile in TILES if m <= tile.rows), default=128), blocks_for(k, K_TILE)

    def time_us(plan: WgmmaPlan) -> float:
        tile, split = plan.tile, plan.split
        blocks = blocks_for(m, rows) * blocks_for(n, tile.outputs) * split
        at_once = max(split, int(multiprocessors * tile.resident * (1 if split <= 2 else CLUSTER_OCCUPANCY)))
        block_us = blocks_for(steps, split) * TILES[tile] + START_US + REDUCTION_US * tile.warpgroups * (split > 1)
        return blocks_for(blocks, at_once) * block_us

    splits = range(1, min(MAX_SPLIT, steps) + 1)
    return min((WgmmaPlan(tile, split) for tile in TILES if tile.rows == rows for split in splits), key=time_us)


@functools.lru_cache(maxsize=1024)
def narrow_plan_for(m: int, n: int, format_: KernelFormat, multiprocessors: int) -> NarrowPlan:
    """Takes as many warps as let all blocks run at once. Only the leanest format has registers for several tiles."""
    rows = 8 if m <= 8 else NARROW_ROWS
    lean = format_.bits == 4 and format_.group_size == K_TILE and 2 * blocks_for(n, 32) > multiprocessors
    # Outputs of a block, and the warps of that kind for which a multiprocessor has registers.
    shapes = [(16, 16)] if not lean else [(32, 24)] if rows == 8 else [(32, 16), (64, 12)]
    for outputs, max_warps in shapes:
        blocks_each = blocks_for(blocks_for(n, outputs), multiprocessors)
        if (warps := min(MAX_WARPS, max_warps // blocks_each)) >= MIN_WARPS:
            return NarrowPlan(rows, outputs, warps, max_warps // warps)
    outputs, max_warps = shapes[0]
    return NarrowPlan(rows, outputs, 8, max_warps // 8)
