"""How wgmma.cu and narrow.cu divide a product among blocks. The constants are from dev/benchmarks/qgemm_plans.py."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.kernels.qgemm.packing import K_TILE, VECTOR_BYTES, KernelFormat

TARGET = "sm_90a"
MULTIPROCESSOR_BYTES = 228 * 1024
BYTES_BESIDE_STAGES = 2 * 1024
"""Beside its stages, a block's shared memory holds the driver's part, and the barriers with their padding."""

MAX_STAGES, MAX_SPLIT = 12, 8
CLUSTER_OCCUPANCY = 0.82
"""Clusters of three or more blocks fill only this much of a GPU, since each must lie within one GPC."""

TILE_US, SPLIT_US, SPLIT_US_A_ROW = 1.0, 1.5, 0.01
"""The cost model charges these for the ends of each tile, and for adding sums across a cluster."""

RECORD_OUTPUTS, WARPGROUP_OUTPUTS = 16, 64
NARROW_ROWS = 16
MIN_WARPS, MAX_WARPS = 4, 16


def record_bytes(format_: KernelFormat) -> int:
    table_bytes = 2 * K_TILE // format_.group_size * (1 + format_.zero_points)
    return RECORD_OUTPUTS * (K_TILE * format_.bits // 8 + table_bytes)


@dataclass(frozen=True)
class WgmmaTile:
    """The constants of wgmma.cu, and the µs that a step takes with one warpgroup, with two, and so on."""

    rows: int
    step_us: tuple[float, ...]
    fetching_warps: int = 2
    max_split: int = MAX_SPLIT

    @property
    def warpgroups(self) -> int:
        return len(self.step_us)

    def stages(self, format_: KernelFormat) -> int:
        return min(MAX_STAGES, (MULTIPROCESSOR_BYTES - BYTES_BESIDE_STAGES) // self._stage_bytes(format_))

    def shared_bytes(self, format_: KernelFormat) -> int:
        partial_bytes = (self.rows // 8 + self.max_split - 1) * self.warpgroups * 128 * VECTOR_BYTES
        return max(self.stages(format_) * self._stage_bytes(format_), partial_bytes)

    def source(self, format_: KernelFormat) -> Source:
        shape = {"ROWS": self.rows, "WARPGROUPS": self.warpgroups, "FETCHING_WARPS": self.fetching_warps}
        room = {"MAX_SPLIT": self.max_split, "STAGES": self.stages(format_), "SHARED_BYTES": self.shared_bytes(format_)}
        return read_source(Path(__file__).with_name("wgmma.cu"), TARGET, **format_.constants, **shape, **room)

    def _stage_bytes(self, format_: KernelFormat) -> int:
        return self.rows * K_TILE * 2 + 4 * self.warpgroups * record_bytes(format_)


@dataclass(frozen=True)
class WgmmaPlan:
    """A launch of wgmma.cu. It cuts the outputs into `columns` tiles, and `split` blocks divide the K of each."""

    tile: WgmmaTile
    columns: int
    split: int


@dataclass(frozen=True)
class NarrowPlan:
    """The constants of narrow.cu."""

    rows: int
    outputs: int
    warps: int
    resident: int
    depth: int

    @property
    def warp_bytes(self) -> int:
        """Returns a warp's room for activations, and then for sums. TMA's swizzle repeats every KiB."""
        return blocks_for(self.rows * max(self.depth * 2 * K_TILE, 4 * self.outputs + VECTOR_BYTES), 1024) * 1024

    @property
    def shared_bytes(self) -> int:
        return self.warps * (self.warp_bytes + 8 * self.depth)

    def source(self, format_: KernelFormat) -> Source:
        shape = {"ROWS": self.rows, "TILES": self.outputs // RECORD_OUTPUTS, "WARPS": self.warps}
        resources = {"DEPTH": self.depth, "RESIDENT_BLOCKS": self.resident}
        return read_source(Path(__file__).with_name("narrow.cu"), TARGET, **format_.constants, **shape, **resources)


TILES = (
    WgmmaTile(32, (0.31, 0.41, 0.51)),
    WgmmaTile(64, (0.35, 0.47, 0.61)),
    WgmmaTile(128, (0.39, 0.62, 0.88)),
    WgmmaTile(256, (0.64, 1.15), fetching_warps=4, max_split=1),
)


def wgmma_plans(m: int, n: int, k: int, format_: KernelFormat, multiprocessors: int) -> Iterator[WgmmaPlan]:
    """Lists, for each split and each tile worth a try, the plan with the most tiles in the fewest waves of blocks."""
    units, rows = blocks_for(n, WARPGROUP_OUTPUTS), next((tile.rows for tile in TILES if m <= tile.rows), 256)
    for tile in (tile for tile in TILES if min(rows, 128) <= tile.rows <= rows and tile.stages(format_) >= 3):
        batches, fewest = blocks_for(m, tile.rows), blocks_for(units, tile.warpgroups)
        waves = blocks_for(batches * fewest, multiprocessors)
        columns = min(units, waves * multiprocessors // batches)
        # Trading registers takes the whole block.
        if tile.fetching_warps == 2 or columns < units:
            yield WgmmaPlan(tile, columns, 1)
        for split in range(2, min(tile.max_split, blocks_for(k, K_TILE)) + 1):
            clusters = int(multiprocessors * (1 if split == 2 else CLUSTER_OCCUPANCY)) // split
            if clusters >= batches * fewest:
                yield WgmmaPlan(tile, blocks_for(units, blocks_for(units, clusters // batches)), split)


@functools.lru_cache(maxsize=1024)
def wgmma_plan_for(m: int, n: int, k: int, format_: KernelFormat, multiprocessors: int) -> WgmmaPlan:
    """Picks the plan whose first block, which gets the widest tiles, ends first."""

    def time_us(plan: WgmmaPlan) -> float:
        tile, (width, wider) = plan.tile, divmod(blocks_for(n, WARPGROUP_OUTPUTS), plan.columns)
        batches, steps = blocks_for(m, tile.rows), blocks_for(blocks_for(k, K_TILE), plan.split)
        tiles, wide = (blocks_for(batches * columns, multiprocessors) for columns in (plan.columns, wider))
        step_us = (tiles - wide) * tile.step_us[width - 1] + (wide and wide * tile.step_us[width])
        return steps * step_us + tiles * TILE_US + (plan.split > 1) * (SPLIT_US + SPLIT_US_A_ROW * tile.rows)

    return min(wgmma_plans(m, n, k, format_, multiprocessors), key=time_us)


@functools.lru_cache(maxsize=1024)
def narrow_plan_for(m: int, n: int, format_: KernelFormat, multiprocessors: int) -> NarrowPlan:
    """Takes as many warps as let all blocks run at once. Only the leanest format has registers for several tiles.

    The blocks fill the multiprocessors on purpose. With room to spare, those of the next product start earlier, but
    may land two on one multiprocessor, which then takes twice as long.
    """
    rows = 8 if m <= 8 else NARROW_ROWS
    lean = format_.bits == 4 and format_.group_size == K_TILE and 2 * blocks_for(n, 32) > multiprocessors
    # Outputs of a block, and the warps of that kind for which a multiprocessor has registers.
    shapes = [(16, 16)] if not lean else [(32, 24)] if rows == 8 else [(32, 16), (64, 12)]
    for outputs, max_warps in shapes:
        blocks_each = blocks_for(blocks_for(n, outputs), multiprocessors)
        if (warps := min(MAX_WARPS, max_warps // blocks_each)) >= MIN_WARPS:
            break
    else:
        (outputs, max_warps), warps = shapes[0], 8
    return NarrowPlan(rows, outputs, warps, max_warps // warps, depth=2 if rows == 8 else 1)
