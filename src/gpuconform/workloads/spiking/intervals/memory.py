"""The buffers as a thread sees them: their content before the launch, overlaid with its own stores.

Many launches are evaluated at once, so each buffer is concatenated over their starting states. A cell is an index into
that concatenation.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuconform.workloads.spiking.engines import Buffer, State
from gpuconform.workloads.spiking.intervals.ranges import Column, Range, UnjudgeableError

CELL_BITS = 32


class BufferField(NamedTuple):
    buffer: str
    field: str | None

    def __str__(self) -> str:
        return f"{self.buffer}.{self.field}" if self.field else self.buffer


class Writes(NamedTuple):
    """Parallel arrays that say which thread wrote which range to which cell."""

    thread: Column
    cell: Column
    low: Column
    high: Column

    def at(self, at: Column) -> "Writes":
        return Writes(*(column[at] for column in self))


def concatenated(parts: Sequence[Writes]) -> Writes:
    return Writes(*map(np.concatenate, zip(*parts, strict=True)))


def cell_keys(thread: Column, cell: Column) -> Column:
    """Pack each thread and cell into one sortable integer."""
    return thread << CELL_BITS | cell


class StateBatch:
    """Several states of one network, whose buffers are concatenated on demand."""

    def __init__(self, states: Sequence[State]) -> None:
        self.states = states
        self._concatenated: State = {}

    def count(self, buffer: str) -> int:
        return len(self.states[0][buffer])

    def __getitem__(self, place: BufferField) -> Buffer:
        if place.buffer not in self._concatenated:
            words = np.concatenate([state[place.buffer].view(np.int32) for state in self.states])
            self._concatenated[place.buffer] = words.view(self.states[0][place.buffer].dtype)
        return self._concatenated[place.buffer][place.field] if place.field else self._concatenated[place.buffer]


class ThreadMemory:
    """The loads and stores of many threads. `launch` says which state of the batch each thread starts from."""

    def __init__(self, before: StateBatch, launch: Column) -> None:
        self._before, self._launch = before, launch
        self.stores: dict[BufferField, Writes] = {}
        self.atomics: dict[tuple[BufferField, str], list[Writes]] = defaultdict(list)
        self.appended: dict[tuple[BufferField, BufferField], list[Writes]] = defaultdict(list)

    def cells(self, buffer: str, threads: Column, index: Column) -> Column:
        count = self._before.count(buffer)
        if np.any((index < 0) | (index >= count)):
            raise UnjudgeableError(f"an index of {buffer} is outside its {count:,} elements")
        return self._launch[threads] * count + index

    def load(self, place: BufferField, threads: Column, cells: Column) -> Range:
        values = self._before[place][cells]
        low = high = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
        if place in self.stores:
            stores, (found, at) = self.stores[place], self._find(place, threads, cells)
            low, high = np.where(found, stores.low[at], low), np.where(found, stores.high[at], high)
        return Range(low, high)

    def store(self, place: BufferField, threads: Column, cells: Column, value: Range) -> None:
        writes = Writes(*np.broadcast_arrays(threads, cells, *value))
        writes = concatenated([writes, self.stores[place]] if place in self.stores else [writes])
        self.stores[place] = writes.at(np.unique(cell_keys(writes.thread, writes.cell), return_index=True)[1])

    def narrow(self, place: BufferField, threads: Column, cells: Column, limits: Range) -> None:
        """Narrow what these threads have stored there, if anything, to what a comparison has established."""
        if place in self.stores:
            stores, (found, at) = self.stores[place], self._find(place, threads, cells)
            stores.low[at[found]] = np.maximum(stores.low[at], limits.low)[found]
            stores.high[at[found]] = np.minimum(stores.high[at], limits.high)[found]

    def _find(self, place: BufferField, threads: Column, cells: Column) -> tuple[Column, Column]:
        stored, wanted = cell_keys(*self.stores[place][:2]), cell_keys(threads, cells)
        at = np.minimum(np.searchsorted(stored, wanted), len(stored) - 1)
        return stored[at] == wanted, at
