"""How wgmma.cu divides a product among blocks."""

import functools
from dataclasses import dataclass
from pathlib import Path

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.qgemm.packing import K_TILE, Format

TARGET = "sm_90a"
MULTIPROCESSOR_BYTES = 228 * 1024
BYTES_BESIDE_STAGES = 2 * 1024
"""Of each block: what the driver keeps, and the barriers with the padding after them."""

MOST_STAGES, MOST_SPLIT = 16, 8


@dataclass(frozen=True)
class Tile:
    """The constants of wgmma.cu. The stages take as much shared memory as lets `resident` blocks fit."""

    rows: int
    teams: int
    tiles: int
    chunk: int
    resident: int

    @property
    def outputs(self) -> int:
        return 64 * self.teams * self.tiles

    def stages(self, format_: Format) -> int:
        room = MULTIPROCESSOR_BYTES // self.resident - BYTES_BESIDE_STAGES
        return max(2, min(MOST_STAGES, room // self._stage_bytes(format_)))

    def shared_bytes(self, format_: Format) -> int:
        return max(self.stages(format_) * self._stage_bytes(format_), self.rows * (self.outputs + 4) * 4)

    def source(self, format_: Format) -> Source:
        shape = {"ROWS": self.rows, "TEAMS": self.teams, "TILES": self.tiles, "CHUNK": self.chunk}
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
    overlap: bool = True


TILES = (Tile(16, 2, 1, 4, 3), Tile(64, 2, 1, 4, 2), Tile(128, 2, 2, 2, 1))


@functools.lru_cache(maxsize=1024)
def plan_for(m: int, n: int, k: int, multiprocessors: int) -> Plan:
    tile = next((tile for tile in TILES if m <= tile.rows), TILES[-1])
    clusters = blocks_for(m, tile.rows) * blocks_for(n, tile.outputs)
    return Plan(tile, max(1, min(MOST_SPLIT, blocks_for(k, K_TILE), tile.resident * multiprocessors // clusters)))
