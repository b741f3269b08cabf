"""The buffers as threads see them: what was there before the launch, under what each has itself stored.

Many launches are evaluated at once, so a buffer is those of all their starting states end to end, and a cell is an
index into that.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuconform.workloads.spiking.engines import Buffer, State
from gpuconform.workloads.spiking.intervals.ranges import Column, Range, UnjudgeableError

CELL_BITS = 32


class Place(NamedTuple):
    buffer: str
    field: str | None

    def __str__(self) -> str:
        return f"{self.buffer}.{self.field}" if self.field else self.buffer


class Writes(NamedTuple):
    thread: Column
    cell: Column
    low: Column
    high: Column

    def at(self, at: Column) -> "Writes":
        return Writes(*(column[at] for column in self))


def joined(parts: Sequence[Writes]) -> Writes:
    return Writes(*map(np.concatenate, zip(*parts, strict=True)))


def paired(thread: Column, cell: Column) -> Column:
    return thread << CELL_BITS | cell


class Stack:
    """Several states of one network."""

    def __init__(self, states: Sequence[State]) -> None:
        self.states = states
        self._joined: State = {}

    def count(self, buffer: str) -> int:
        return len(self.states[0][buffer])

    def __getitem__(self, place: Place) -> Buffer:
        if place.buffer not in self._joined:
            words = np.concatenate([state[place.buffer].view(np.int32) for state in self.states])
            self._joined[place.buffer] = words.view(self.states[0][place.buffer].dtype)
        return self._joined[place.buffer][place.field] if place.field else self._joined[place.buffer]


class Memory:
    """`launch` says for each thread which of the stack's states it starts from."""

    def __init__(self, before: Stack, launch: Column) -> None:
        self._before, self._launch = before, launch
        self.stores: dict[Place, Writes] = {}
        self.atomics: dict[tuple[Place, str], list[Writes]] = defaultdict(list)
        self.appended: dict[tuple[Place, Place], list[Writes]] = defaultdict(list)

    def cells(self, buffer: str, threads: Column, index: Column) -> Column:
        count = self._before.count(buffer)
        if np.any((index < 0) | (index >= count)):
            raise UnjudgeableError(f"an index of {buffer} is outside its {count:,} elements")
        return self._launch[threads] * count + index

    def load(self, place: Place, threads: Column, cells: Column) -> Range:
        values = self._before[place][cells]
        low = high = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
        if place in self.stores:
            stores, (found, at) = self.stores[place], self._find(place, threads, cells)
            low, high = np.where(found, stores.low[at], low), np.where(found, stores.high[at], high)
        return Range(low, high)

    def store(self, place: Place, threads: Column, cells: Column, value: Range) -> None:
        writes = Writes(*np.broadcast_arrays(threads, cells, *value))
        writes = joined([writes, self.stores[place]] if place in self.stores else [writes])
        self.stores[place] = writes.at(np.unique(paired(writes.thread, writes.cell), return_index=True)[1])

    def narrow(self, place: Place, threads: Column, cells: Column, limits: Range) -> None:
        """Hold what these threads stored there, if anything, to what a comparison has found."""
        if place in self.stores:
            stores, (found, at) = self.stores[place], self._find(place, threads, cells)
            stores.low[at[found]] = np.maximum(stores.low[at], limits.low)[found]
            stores.high[at[found]] = np.minimum(stores.high[at], limits.high)[found]

    def _find(self, place: Place, threads: Column, cells: Column) -> tuple[Column, Column]:
        stored, wanted = paired(*self.stores[place][:2]), paired(threads, cells)
        at = np.minimum(np.searchsorted(stored, wanted), len(stored) - 1)
        return stored[at] == wanted, at
