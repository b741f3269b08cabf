"""The fp32 matrix product of im2col and of the tuned Winograd. product.cu gives the layouts."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from gpuconform.device.cuda import Source, blocks_for, by_value, read_source
from gpuconform.kernels.conv.stream_k import SplittingPlan, Work

VECTOR, CHUNK, STAGES = 4, 8, 4

USUAL_MULTIPROCESSORS, MIN_SAVING_CLOCKS = 132, 3000
"""Plans are ranked for an H100, so that the workspace is the same on any GPU. The first of PLANS stays first unless
another saves this much, so that small cases need only one kernel compiled."""


def pitch_of(extent: int) -> int:
    return blocks_for(extent, VECTOR) * VECTOR


class Product(NamedTuple):
    """`pairs` products of [rows, depth] by [depth, samples × columns]."""

    pairs: int
    rows: int
    depth: int
    samples: int
    columns: int

    @property
    def a_shape(self) -> tuple[int, ...]:
        return self.pairs, self.depth, pitch_of(self.rows)

    @property
    def b_shape(self) -> tuple[int, ...]:
        return self.pairs, self.depth, self.samples * pitch_of(self.columns)


@dataclass(frozen=True)
class ProductPlan(SplittingPlan):
    """A thread keeps `rows` × `columns` sums, and a block has `row_threads` × `column_threads` threads.

    An FMA takes `slowness` times as long as with 8 × 8 sums, since fewer sums need more reads for each.
    """

    rows: int
    columns: int
    row_threads: int
    column_threads: int
    slowness: float = 1

    @property
    def threads(self) -> int:
        return self.row_threads * self.column_threads

    @property
    def tile(self) -> tuple[int, int]:
        return self.rows * self.row_threads, self.columns * self.column_threads

    @property
    def tile_sums(self) -> int:
        return self.threads * self.rows * self.columns

    @property
    def shared_bytes(self) -> int:
        return STAGES * CHUNK * sum(self.tile) * torch.float32.itemsize

    def source(self) -> Source:
        own = {"ROWS": self.rows, "COLUMNS": self.columns}
        block = {"ROW_THREADS": self.row_threads, "COLUMN_THREADS": self.column_threads, "RESIDENT": self.resident}
        memory = {"CHUNK": CHUNK, "STAGES": STAGES, "SHARED_BYTES": self.shared_bytes}
        return read_source(Path(__file__).with_suffix(".cu"), None, **own, **block, **memory)

    def work(self, product: Product) -> Work:
        down, across = blocks_for(product.rows, self.tile[0]), blocks_for(product.b_shape[2], self.tile[1])
        return Work(product.pairs * down * across, blocks_for(product.depth, CHUNK), CHUNK)

    def multiply(
        self, product: Product, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, c: torch.Tensor
    ) -> None:
        pairs, rows, depth, samples, columns = product
        extents = by_value(
            np.array([pairs, depth, rows, pitch_of(rows), samples, columns, pitch_of(columns)], np.uint32)
        )
        arguments = a, b, bias, c, extents
        self.launch(
            self.source(), "multiply", self.work(product), c, *arguments, shared=self.shared_bytes, parts=self.rows
        )


PLANS = (
    ProductPlan(8, 8, 8, 8, resident=8),
    ProductPlan(8, 14, 16, 4, resident=4),
    ProductPlan(8, 4, 16, 4, resident=8, slowness=1.2),
)
"""The second fits the 392 tiles of eight 28 × 28 images, and the third the 16 of one 14 × 14."""


@functools.lru_cache(maxsize=1024)
def plans(product: Product) -> tuple[ProductPlan, ...]:
    """Lists the plans, the likely fastest first."""

    def clocks(plan: ProductPlan) -> float:
        work = plan.work(product)
        alone = plan.clocks(work, plan.schedule(work, USUAL_MULTIPROCESSORS), USUAL_MULTIPROCESSORS)
        return plan.slowness * alone + MIN_SAVING_CLOCKS * (plan != PLANS[0])

    return tuple(variant for plan in sorted(PLANS, key=clocks) for variant in plan.variants())
