"""Schedules a tiled fp32 kernel, whose last wave may be split among blocks as stream_k.cuh describes."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from gpuconform.device.cuda import Argument, Source, blocks_for, by_value, multiprocessors_of
from gpuconform.kernels.conv.stages import convolution

MAX_MULTIPROCESSORS = 160
"""A schedule uses no more multiprocessors than this, so that the workspace has a bound that holds on any GPU."""

SCHEDULER_THREADS = 128
LONE_WARP = 1.2
"""A warp that has a scheduler to itself takes this many times the clocks that its FMAs need."""

SPLIT_CLOCKS, SHARE_CLOCKS, SUMS_PER_CLOCK = 6000, 200, 500
"""Splitting costs a second launch, a wait for each share of a tile, and the partial sums' way through the cache.
The figures are fitted to an H200, and dev/benchmarks/conv_plans.py shows how well they choose."""


class Schedule(NamedTuple):
    """The `Schedule` of stream_k.cuh: `split_blocks` blocks divide the chunks of `split_tiles` tiles among them."""

    whole_tiles: int
    split_tiles: int
    split_blocks: int
    chunks: int


class Work(NamedTuple):
    """The tiles of a call, the chunks of each, and the products that a chunk adds to each sum."""

    tiles: int
    chunks: int
    chunk_terms: int


@dataclass(frozen=True, kw_only=True)
class SplittingPlan(ABC):
    """A wave is `resident` blocks on each multiprocessor.

    The last wave's tiles are split among `sharers` blocks on each, or with None among as many as seems fastest.
    `for_turing` compiles the kernel as for sm_75, which has neither asynchronous copies nor dependent launch.
    """

    resident: int
    sharers: int | None = None
    for_turing: bool = False

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def tile_sums(self) -> int: ...

    def schedule(self, work: Work, multiprocessors: int) -> Schedule:
        return _fastest_schedule(self, work, min(multiprocessors, MAX_MULTIPROCESSORS))

    def clocks(self, work: Work, schedule: Schedule, multiprocessors: int) -> float:
        """Estimates the time of the busiest multiprocessor."""

        def of(blocks: int, chunks: int) -> float:
            waves, last = divmod(blocks_for(blocks, multiprocessors), self.resident)
            full, rest = (blocks_for(count * self.threads, SCHEDULER_THREADS) for count in (self.resident, last))
            warps = waves * full + (LONE_WARP if rest == 1 else rest)
            return warps * chunks * work.chunk_terms * self.tile_sums / self.threads

        whole, split, blocks, chunks = schedule
        if not blocks:
            return of(whole, chunks)
        adding = SPLIT_CLOCKS + SHARE_CLOCKS * blocks / split + (split + blocks) * self.tile_sums / SUMS_PER_CLOCK
        return of(whole, chunks) + of(blocks, blocks_for(split * chunks, blocks)) + adding

    def variants(self) -> list[Self]:
        """Lists this plan, and the same with no, half and all of a wave's blocks sharing."""
        return [self, *(replace(self, sharers=sharers) for sharers in (0, self.resident // 2, self.resident))]

    def partial_floats(self, work: Work) -> int:
        """Allows a slot of partial sums for each block of a wave and for each split tile, if a split can pay."""
        wave = self.resident * MAX_MULTIPROCESSORS
        crowded = Schedule(min(work.tiles, self.resident), 0, 0, work.chunks)
        if self.sharers is None and self.clocks(work, crowded, 1) <= SPLIT_CLOCKS:
            return 0
        return self.tile_sums * (min(wave, work.tiles * work.chunks) + min(wave, work.tiles))

    def launch(
        self, source: Source, kernel: str, work: Work, y: torch.Tensor, *arguments: Argument, shared: int, parts: int
    ) -> None:
        """Runs `kernel`, and then `add_shares` on the same arguments, with `parts` blocks for each split tile."""
        multiprocessors = multiprocessors_of(y.device)
        schedule, partial = self.schedule(work, multiprocessors), y.new_empty(self.partial_floats(work))
        launch = (_for_turing(source) if self.for_turing else source).launch
        arguments = *arguments, partial, by_value(np.array(schedule, np.int32))
        blocks = schedule.whole_tiles + schedule.split_blocks
        # Blocks that start early go wherever there is room first, so less than a wave would be spread unevenly.
        early = not self.for_turing and blocks >= self.resident * multiprocessors
        convolution(launch, kernel, blocks, self.threads, *arguments, shared_bytes=shared, overlap=early)
        if schedule.split_blocks:
            blocks = schedule.split_tiles * parts
            convolution(launch, "add_shares", blocks, self.threads, *arguments, overlap=not self.for_turing)


@functools.lru_cache(maxsize=1024)
def _fastest_schedule(plan: SplittingPlan, work: Work, multiprocessors: int) -> Schedule:
    def shared_by(sharers: int) -> Schedule:
        rest = work.tiles % (plan.resident * multiprocessors) if sharers else 0
        return Schedule(work.tiles - rest, rest, min(sharers * multiprocessors, rest * work.chunks), work.chunks)

    choices = range(plan.resident + 1) if plan.sharers is None else [plan.sharers]
    return min(map(shared_by, choices), key=lambda schedule: plan.clocks(work, schedule, multiprocessors))


@functools.cache
def _for_turing(source: Source) -> Source:
    return replace(source, text=f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ 750\n{source.text}")
