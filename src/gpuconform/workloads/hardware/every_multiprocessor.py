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
TALLY = np.dtype([(name, np.uint32) for name in ("sm", "right", "wrong", "first_index", "first_bits")])
# A multiprocessor holds at most 2,048 threads, so a launch has enough blocks to fill them all.
BLOCKS_PER_MULTIPROCESSOR = 2048 // THREADS_PER_BLOCK
MAX_LAUNCHES = 8
MAX_EXAMPLES = 5
MAX_NAMED = 8


def check_every_multiprocessor(
    check: str,
    source: Source,
    kernel: str,
    arguments: tuple[Argument, ...],
    expected: Bits,
    repeats_per_block: int,
    describe: Callable[[int], str],
    device: torch.device,
) -> Finding:
    """Launch a kernel that takes tallies, `expected` and `arguments` until every multiprocessor has run it.

    `describe` gives the operands behind an index of `expected`. Nothing can ask for a certain multiprocessor, and
    a block that waited for the others could hang, so the only remedy for a missed one is another launch.
    """
    multiprocessors = multiprocessors_of(device)
    blocks = multiprocessors * BLOCKS_PER_MULTIPROCESSOR
    on_device = upload(expected, np.uint32, device)
    seen: set[int] = set()
    for _ in range(MAX_LAUNCHES):
        buffer = torch.zeros(blocks * THREADS_PER_BLOCK * TALLY.itemsize, dtype=torch.uint8, device=device)
        source.launch(kernel, blocks, THREADS_PER_BLOCK, buffer, on_device, *arguments)
        tallies = download(buffer, TALLY)
        if tallies["wrong"].any():
            return Finding(check, failure=_explain(tallies, expected.ravel(), describe))
        finding = equal_count(check, int(tallies["right"].sum()), blocks * repeats_per_block * expected.size, "results")
        # Their numbers can have gaps, so multiprocessors are counted.
        seen.update(tallies["sm"][::THREADS_PER_BLOCK].tolist())
        if finding.failure or len(seen) >= multiprocessors:
            return finding
    raise Inconclusive(
        f"only {len(seen)} of {multiprocessors} multiprocessors ran a block in {MAX_LAUNCHES} launches; "
        "run again with the whole GPU free and no MPS limit"
    )


def _explain(tallies: NDArray[Any], expected: Bits, describe: Callable[[int], str]) -> str:
    failed = tallies[tallies["wrong"] > 0]
    sms, wrong = np.unique(failed["sm"]), int(failed["wrong"].sum())
    named = ", ".join(map(str, sms[:MAX_NAMED])) + (", ..." if len(sms) > MAX_NAMED else "")
    lines = [
        f"{wrong:,} of {wrong + int(tallies['right'].sum()):,} results are wrong, "
        f"on {len(sms)} of {len(np.unique(tallies['sm']))} multiprocessors ({named})"
    ]
    for tally in failed[np.unique(failed["first_index"], return_index=True)[1][:MAX_EXAMPLES]]:
        index = int(tally["first_index"])
        lines.append(
            f"multiprocessor {tally['sm']}, index {index}: "
            f"expected {expected[index]:08x}, got {tally['first_bits']:08x}; {describe(index)}"
        )
    return "\n".join(lines)
