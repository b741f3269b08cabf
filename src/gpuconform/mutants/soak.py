"""Flips one bit in the course of a soak. It counts as caught only if the soak reports that very bit."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from gpuconform.device.discovery import Device
from gpuconform.mutants.mutant import Kind, Mutant
from gpuconform.workloads.soak.log import CheckResult, Log
from gpuconform.workloads.soak.memory import PatternMemory
from gpuconform.workloads.soak.products import Products

BIT = 5
FLIPPING_CALL = 4
"""The call after which the bit flips. The shortest soak comes that far."""


@contextmanager
def flipping(owner: type, method: str, word_of: Callable[[Any], torch.Tensor], device: Device) -> Iterator[list[int]]:
    """Flips a bit of `word_of` after one call of the method. Yields a list that then gets the word's address."""
    original, take, calls = getattr(owner, method), Log.take, itertools.count(1)
    flipped: list[int] = []

    def faulty(self: Any, *arguments: Any) -> None:
        original(self, *arguments)
        if next(calls) == FLIPPING_CALL:
            flipped.append(word_of(self).bitwise_xor_(1 << BIT).data_ptr())

    def located(log: Log, total: int) -> CheckResult:
        outcome = take(log, total)
        if any([one.address] != flipped or one.expected ^ one.got != 1 << BIT for one in outcome.mismatches):
            raise RuntimeError(f"bit {BIT} was flipped at {flipped}, but the soak found {outcome.mismatches}")
        return outcome

    with patch.object(owner, method, faulty), patch.object(Log, "take", located):
        yield flipped


def in_memory(memory: PatternMemory) -> torch.Tensor:
    return memory.chunks[-1][-3]


def in_an_output(products: Products) -> torch.Tensor:
    return products.y.view(torch.int32)[-2, 129]


FLIPS: dict[str, Callable[[Device], AbstractContextManager[list[int]]]] = {
    "bit-flipped-in-memory": functools.partial(flipping, PatternMemory, "write", in_memory),
    "bit-flipped-in-an-output": functools.partial(flipping, Products, "multiply", in_an_output),
}

MUTANTS = [
    mutant
    for name, applied in FLIPS.items()
    for mutant in (
        Mutant("soak", name, Kind.CORRUPTION, applied, "cpu", options=("--soak=1s",)),
        Mutant("soak", f"{name}-on-the-gpu", Kind.CORRUPTION, applied, "cuda", alone=True, options=("--soak=60s",)),
    )
]
