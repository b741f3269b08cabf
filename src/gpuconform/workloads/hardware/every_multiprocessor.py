"""Runs the same comparisons on every multiprocessor, and says which multiprocessors went wrong."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpuconform.core.finding import Finding, equal_count
from gpuconform.core.outcomes import Inconclusive
from gpuconform.device.cuda import THREADS_PER_BLOCK, Argument, Source, multiprocessors_of
from gpuconform.workloads.hardware.formats import Bits
from gpuconform.workloads.hardware.transfer import download, upload

# This mirrors struct Tally of tally.cuh.
TALLY = np.dtype([(name, np.uint32) for name in ("sm", "right", "wrong", "first_index", "first_bits", "digest")])
# A multiprocessor holds at most 2,048 threads, so a launch has enough blocks to fill them all.
BLOCKS_PER_MULTIPROCESSOR = 2048 // THREADS_PER_BLOCK
MAX_LAUNCHES = 8
MAX_EXAMPLES = 5
MAX_NAMED = 8

Tallies = NDArray[Any]
"""Records of type TALLY, as [blocks, threads]."""


def run_everywhere(
    source: Source, kernel: str, arguments: tuple[Argument, ...], expected: Bits, device: torch.device
) -> Tallies:
    """Launch a kernel that takes tallies, `expected` and `arguments` until every multiprocessor has run it.

    Nothing can ask for a certain multiprocessor, and a block that waited for the others could hang, so the only remedy
    for a missed one is another launch. It stops sooner if blocks differ or do nothing, since that is a failure anyway.
    """
    multiprocessors = multiprocessors_of(device)
    blocks = multiprocessors * BLOCKS_PER_MULTIPROCESSOR
    on_device = upload(expected, np.uint32, device)
    tallies = np.empty((0, THREADS_PER_BLOCK), TALLY)
    for _ in range(MAX_LAUNCHES):
        buffer = torch.zeros(blocks * THREADS_PER_BLOCK * TALLY.itemsize, dtype=torch.uint8, device=device)
        source.launch(kernel, blocks, THREADS_PER_BLOCK, buffer, on_device, *arguments)
        tallies = np.concatenate([tallies, download(buffer, TALLY).reshape(blocks, -1)])
        # Their numbers can have gaps, so multiprocessors are counted.
        seen, digests = len(np.unique(tallies["sm"][:, 0])), tallies["digest"]
        if seen >= multiprocessors or (digests != digests[0]).any() or not _compared(tallies):
            return tallies
    raise Inconclusive(
        f"only {seen} of {multiprocessors} multiprocessors ran a block in {MAX_LAUNCHES} launches; "
        "run again with the whole GPU free and no MPS limit"
    )


def compare_with_host(
    check: str, tallies: Tallies, expected: Bits, repeats_per_block: int, describe: Callable[[int], str]
) -> Finding:
    """Check that every result was as expected. `describe` gives the operands behind an index of `expected`."""
    if not (failed := tallies[tallies["wrong"] > 0]).size:
        return all_were_compared(check, tallies, expected.size * repeats_per_block)
    lines = [f"{int(failed['wrong'].sum()):,} of {_compared(tallies):,} results are wrong, {_on(failed, tallies)}"]
    for tally in failed[np.unique(failed["first_index"], return_index=True)[1][:MAX_EXAMPLES]]:
        index = int(tally["first_index"])
        lines.append(
            f"multiprocessor {tally['sm']}, index {index}: "
            f"expected {expected.flat[index]:08x}, got {tally['first_bits']:08x}; {describe(index)}"
        )
    return Finding(check, failure="\n".join(lines))


def all_were_compared(check: str, tallies: Tallies, results_per_block: int) -> Finding:
    return equal_count(check, _compared(tallies), len(tallies) * results_per_block, "results")


def disagreement(tallies: Tallies) -> str | None:
    """For a kernel whose warps all do the same work, name the multiprocessors where a warp differs from most."""
    warps = tallies.reshape(-1, 32)
    digests = warps["digest"]
    if (digests == digests[0]).all():
        return None
    kinds, counts = np.unique(digests, axis=0, return_counts=True)
    odd = warps[(digests != kinds[counts.argmax()]).any(axis=1)]
    return f"{len(odd):,} of {len(warps):,} warps differ from the others, {_on(odd, tallies)}"


def _compared(tallies: Tallies) -> int:
    return int(tallies["right"].sum() + tallies["wrong"].sum())


def _on(failed: Tallies, tallies: Tallies) -> str:
    sms = np.unique(failed["sm"])
    named = ", ".join(map(str, sms[:MAX_NAMED])) + (", ..." if len(sms) > MAX_NAMED else "")
    return f"on {len(sms)} of {len(np.unique(tallies['sm']))} multiprocessors ({named})"
