"""The rules of torch's CUDA caching allocator, with its default settings."""

import bisect
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu
from gpuconform.workloads.vram.prediction.trace import Allocation, Event, Release

MIB = 2**20
BLOCK_ALIGNMENT_BYTES = 512
MAX_SMALL_BYTES = MIB
SMALL_SEGMENT_BYTES, SHARED_SEGMENT_BYTES = 2 * MIB, 20 * MIB
MIN_OWN_SEGMENT_BYTES = 10 * MIB
PAGE_BYTES = 2 * MIB
SEGMENT_SPACING = 2**50

Placement = Callable[[int], int]
"""Gives a new segment of some size its address. Of two equal free blocks, the one at the lower address is taken."""


def by_address(seen: Iterable[tuple[int, int]] = ()) -> Placement:
    """Places segments at the (address, size) that a run was given, and others ever lower, as the driver tends to."""
    addresses: dict[int, deque[int]] = defaultdict(deque)
    for address, size in seen:
        addresses[size].append(address)
    falling = itertools.count(-SEGMENT_SPACING, -SEGMENT_SPACING)
    return lambda size: addresses[size].popleft() if addresses[size] else next(falling)


def by_age() -> Placement:
    """Prefers the older segment wherever it lies, as torch does from 2.13 on."""
    rising = itertools.count(0, SEGMENT_SPACING)
    return lambda _: next(rising)


def placement_for(gpu: TargetGpu | None) -> Placement:
    return by_age() if gpu and gpu.torch_version >= (2, 13) else by_address()


_Pool = tuple[bool, int]
"""Blocks are pooled by whether they are small, and by their stream."""


@dataclass(eq=False, slots=True)
class _Block:
    pool: _Pool
    address: int
    size: int
    free: bool = False
    before: "_Block | None" = None
    after: "_Block | None" = None

    def __lt__(self, other: "_Block") -> bool:
        """Two blocks tie only if a run's addresses are replayed, and the driver gave one of them twice."""
        return id(self) < id(other)

    @property
    def entry(self) -> "_Entry":
        return self.size, self.address, self


_Entry = tuple[int, int, _Block]
"""A pool's free blocks are sorted by size and address. Tuples compare several times faster than the blocks would."""


class CachingAllocator:
    """Past `limit_bytes` it gives back its idle segments, as torch does, and then raises MemoryError."""

    def __init__(self, limit_bytes: int | None = None, placement: Placement | None = None) -> None:
        self.requested_bytes = self.reserved_bytes = 0
        self._limit_bytes = limit_bytes
        self._free: dict[_Pool, list[_Entry]] = defaultdict(list)
        self._held: dict[Allocation, _Block] = {}
        self._placement = placement or by_address()

    def apply(self, event: Event) -> None:
        """Allocates or releases as the event says. The end of a phase changes nothing."""
        if isinstance(event, Allocation):
            self.allocate(event)
        elif isinstance(event, Release):
            self.release(event.allocation)

    def allocate(self, allocation: Allocation) -> None:
        size = _round_up(allocation.size_bytes, BLOCK_ALIGNMENT_BYTES)
        small = size <= MAX_SMALL_BYTES
        pool = self._free[small, allocation.stream]
        best = bisect.bisect_left(pool, (size,))
        block = pool.pop(best)[2] if best < len(pool) else self._new_segment(size, small, allocation.stream)
        if (spare := block.size - size) > (0 if small else MAX_SMALL_BYTES):
            rest = _Block(block.pool, block.address + size, spare, True, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            bisect.insort(pool, rest.entry)
        block.free, self._held[allocation] = False, block
        self.requested_bytes += allocation.size_bytes

    def release(self, allocation: Allocation) -> None:
        block = self._held.pop(allocation)
        pool = self._free[block.pool]
        if (before := block.before) and before.free:
            del pool[bisect.bisect_left(pool, before.entry)]
            block.address, block.size, block.before = before.address, before.size + block.size, before.before
        if (after := block.after) and after.free:
            del pool[bisect.bisect_left(pool, after.entry)]
            block.size, block.after = block.size + after.size, after.after
        if block.before:
            block.before.after = block
        if block.after:
            block.after.before = block
        block.free = True
        bisect.insort(pool, block.entry)
        self.requested_bytes -= allocation.size_bytes

    def empty_cache(self) -> None:
        for pool in self._free.values():
            self.reserved_bytes -= sum(size for size, _, block in pool if not (block.before or block.after))
            pool[:] = [block.entry for _, _, block in pool if block.before or block.after]

    def _new_segment(self, size: int, small: bool, stream: int) -> _Block:
        if small:
            size = SMALL_SEGMENT_BYTES
        else:
            size = SHARED_SEGMENT_BYTES if size < MIN_OWN_SEGMENT_BYTES else _round_up(size, PAGE_BYTES)
        if self._limit_bytes is not None and self.reserved_bytes + size > self._limit_bytes:
            self.empty_cache()
            if self.reserved_bytes + size > self._limit_bytes:
                raise MemoryError
        self.reserved_bytes += size
        return _Block((small, stream), self._placement(size), size)


def reserved_by_phase(events: Iterable[Event], placement: Placement) -> dict[str, int]:
    allocator, reserved = CachingAllocator(placement=placement), {}
    for event in events:
        allocator.apply(event)
        if isinstance(event, str):
            reserved[event] = allocator.reserved_bytes
    return reserved


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
