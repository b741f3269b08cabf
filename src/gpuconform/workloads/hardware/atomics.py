"""Checks integer atomics under contention. They may happen in any order, and everything else about them is exact."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpuconform.core.finding import Finding
from gpuconform.device.cuda import THREADS_PER_BLOCK
from gpuconform.workloads.hardware.bit_patterns import generator
from gpuconform.workloads.hardware.sources import CELLS, ROUNDS, atomics_source
from gpuconform.workloads.hardware.transfer import download, upload

Words = NDArray[Any]

# In the order of enum Update in atomics.cu.
FUNCTIONS: tuple[np.ufunc, ...] = (np.add, np.maximum, np.minimum, np.bitwise_xor, np.bitwise_or)
UPDATES = dict(zip(("add", "max", "min", "xor", "or"), FUNCTIONS, strict=True)) | {"tickets": np.add}


@dataclass(frozen=True)
class AtomicCase:
    memory: str
    width: int
    update: str
    blocks: int

    @property
    def id(self) -> str:
        return f"{self.memory}-uint{self.width}-{self.update}"

    @property
    def shape(self) -> tuple[int, int, int]:
        """Returns the number of groups, of updates to each cell, and of cells."""
        groups = self.blocks if self.memory == "shared" else 1
        return groups, self.blocks // groups * THREADS_PER_BLOCK * ROUNDS // CELLS, CELLS


def loses_no_update(case: AtomicCase, device: torch.device, seed: int) -> list[Finding]:
    start, values = draw_updates(case, generator(seed, case.id))
    word = values.dtype
    cells, fetched = upload(start.repeat(2, axis=1), word, device), upload(np.zeros_like(values), word, device)
    arguments = (cells, upload(values, word, device), fetched, FUNCTIONS.index(UPDATES[case.update]))
    atomics_source().launch(f"{case.memory}_{case.width}", case.blocks, THREADS_PER_BLOCK, *arguments)
    final = download(cells, word).reshape(-1, 2, CELLS)
    return judge(case, start, values, download(fetched, word).reshape(case.shape), final)


def draw_updates(case: AtomicCase, random: np.random.Generator) -> tuple[Words, Words]:
    """Returns the cells' starting words [groups, 1, CELLS] and the updates' values, which keep the cells changing."""
    word = np.dtype(f"uint{case.width}")
    groups, updates, _ = case.shape
    start = np.zeros((groups, 1, CELLS), word)
    values = random.integers(0, 1 << case.width, case.shape, dtype=word)
    match case.update:
        case "tickets":
            # Halfway through, a 32-bit counter wraps and a 64-bit one carries into its high half.
            return start + (2**32 - updates // 2), np.ones_like(values)
        case "max":
            # In random order, only the first few updates would change the cell.
            return start, np.sort(values, axis=1)
        case "min":
            return ~start, ~np.sort(values, axis=1)
        case "or":
            # Each bit is brought by one update alone, or others would cover its loss.
            values = np.zeros_like(values)
            values[:, : case.width] = (1 << np.arange(case.width, dtype=word))[:, None]
            return start, random.permuted(values, axis=1)
    return start, values


def judge(case: AtomicCase, start: Words, values: Words, fetched: Words, final: Words) -> list[Finding]:
    """`final` is [groups, 2, CELLS]: the cells whose updates gave `fetched`, and those whose results were ignored."""
    function = UPDATES[case.update]
    total = function(start, function.reduce(values, axis=1, dtype=values.dtype, keepdims=True))
    findings = [_equal("final words", final, total.repeat(2, axis=1))]
    if case.update == "tickets":
        tickets = start + np.arange(values.shape[1], dtype=values.dtype)[:, None]
        return [*findings, _equal("sorted tickets", np.sort(fetched, axis=1), np.sort(tickets, axis=1))]
    # In any serial order, each word that a cell holds is found by the next update or is still there at the end.
    found = np.concatenate([fetched, final[:, :1]], axis=1)
    left = np.concatenate([start, function(fetched, values)], axis=1)
    return [*findings, _equal("sorted fetched words", np.sort(found, axis=1), np.sort(left, axis=1))]


def _equal(check: str, got: Words, expected: Words) -> Finding:
    wrong = np.argwhere(got != expected)
    if not len(wrong):
        return Finding(check)
    group, row, cell = wrong[0]
    return Finding(
        check,
        failure=f"{len(wrong):,} of {got.size:,} are wrong; the first is number {row} of cell {cell} in group {group}: "
        f"expected {expected[group, row, cell]:#x}, got {got[group, row, cell]:#x}",
    )
