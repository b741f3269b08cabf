"""How wgmma.cu and narrow.cu divide a product among blocks. The constants are from dev/benchmarks/qgemm_plans.py."""

import functools
from dataclasses import dataclass
from pathlib import Path

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.kernels.qgemm.packing import K_TILE, Format

TARGET = "sm_90a"
MULTIPROCESSOR_BYTES = 228 * 1024
BYTES_BESIDE_STAGES = 2 * 1024
"""Of each block: what the driver keeps, and the barriers with the padding after them."""

MAX_STAGES, MAX_SPLIT = 16, 8
CLUSTERS_FILL = 0.82
"""A cluster lies within one group of multiprocessors, so those of three or more blocks leave gaps."""

START_US, MEETING_US = 3.0, 1.5
"""Of a block, and of each of its teams if it has to meet other blocks."""

NARROW_ROWS = 16
MIN_WARPS, MAX_WARPS = 4, 16


@dataclass(frozen=True)
class Tile:
    """The constants of wgmma.cu. The stages take as much shared memory as lets `resident` blocks fit."""

    rows: int
    teams: int
    chunk: int
    resident: int

    @property
    def outputs(self) -> int:
        return 64 * self.teams

    def stages(self, format_: Format) -> int:
        room = MULTIPROCESSOR_BYTES // self.resident - BYTES_BESIDE_STAGES
        return max(2, min(MAX_STAGES, room // self._stage_bytes(format_)))

    def shared_bytes(self, format_: Format) -> int:
        return max(self.stages(format_) * self._stage_bytes(format_), self.rows * (self.outputs + 4) * 4)

    def source(self, format_: Format) -> Source:
        shape = {"ROWS": self.rows, "TEAMS": self.teams, "CHUNK": self.chunk}
        room = {"STAGES": self.stages(format_), "SHARED_BYTES": self.shared_bytes(format_), "BLOCKS": self.resident}
        return read_source(Path(__file__).with_name("wgmma.cu"), TARGET, **format_.constants, **shape, **room)

    def _stage_bytes(self, format_: Format) -> int:
        table_bytes = 2 * K_TILE // format_.group_size * (1 + format_.zero_points)
        return self.rows * K_TILE * 2 + self.outputs * (K_TILE * format_.bits // 8 + table_bytes)


@dataclass(frozen=True)
class Plan:
    """`split` blocks share the K of each tile."""

    tile: Tile
    split: int


@dataclass(frozen=True)
class Strip:
    """The constants of narrow.cu."""

    rows: int
    outputs: int
    warps: int
    resident: int

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.rows * (K_TILE * 2 + 16)

    def source(self, format_: Format) -> Source:
        shape = {"BATCH": self.rows // 8, "TILES": self.outputs // 16, "WARPS": self.warps}
        room = {"SHARED_BYTES": self.shared_bytes, "BLOCKS": self.resident}
        return read_source(Path(__file__).with_name("narrow.cu"), None, **format_.constants, **shape, **room)


TILES = {Tile(32, 2, 4, 3): 0.9, Tile(64, 1, 4, 3): 0.85, Tile(128, 2, 4, 1): 0.79, Tile(128, 4, 2, 1): 1.33}
"""With the µs of one step on a full multiprocessor."""


@functools.lru_cache(maxsize=1024)
def plan_for(m: int, n: int, k: int, multiprocessors: int) -> Plan:
    """Of the least tiles that hold the rows, and each split, the one whose waves of blocks end first."""
    rows, steps = min((tile.rows for tile in TILES if m <= tile.rows), default=128), blocks_for(k, K_TILE)

    def time_us(plan: Plan) -> float:
        tile, split = plan.tile, plan.split
        blocks = blocks_for(m, rows) * blocks_for(n, tile.outputs) * split
        at_once = max(split, int(multiprocessors * tile.resident * (1 if split <= 2 else CLUSTERS_FILL)))
        block_us = blocks_for(steps, split) * TILES[tile] + START_US + MEETING_US * tile.teams * (split > 1)
        return blocks_for(blocks, at_once) * block_us

    splits = range(1, min(MAX_SPLIT, steps) + 1)
    return min((Plan(tile, split) for tile in TILES if tile.rows == rows for split in splits), key=time_us)


@functools.lru_cache(maxsize=1024)
def strip_for(m: int, n: int, format_: Format, multiprocessors: int) -> Strip:
    """As many warps as let all blocks run at once. Only the leanest format leaves registers for several tiles."""
    rows = 8 if m <= 8 else NARROW_ROWS
    lean = format_.bits == 4 and format_.group_size == K_TILE and 2 * blocks_for(n, 32) > multiprocessors
    # Outputs of a block, and the warps of that kind for which a multiprocessor has registers.
    kinds = [(16, 16)] if not lean else [(32, 24)] if rows == 8 else [(32, 16), (64, 12)]
    for outputs, room in kinds:
        blocks_each = blocks_for(blocks_for(n, outputs), multiprocessors)
        if (warps := min(MAX_WARPS, room // blocks_each)) >= MIN_WARPS:
            return Strip(rows, outputs, warps, room // warps)
    outputs, room = kinds[0]
    return Strip(rows, outputs, 8, room // 8)
