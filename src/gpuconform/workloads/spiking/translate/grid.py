"""How a GPU's threads share out a launch, the same for every back end.

| Launch or stage | Threads |
|---|---|
| fused by index | A thread takes one index through all stages. |
| fused in one block | Each thread takes every `threads_of`-th index of a stage, and then all meet. |
| any other | Each stage has `blocks` blocks of its own, from `first_block` on, and in them: |
| no lanes | a thread takes an index; |
| lanes | a block takes an index; |
| only the first indexes | `parts` blocks share an index, and each block takes every `blocks`-th of those parts. |
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpuconform.device.cuda import blocks_for
from gpuconform.workloads.spiking.translate.program import Launch
from gpuconform.workloads.spiking.translate.subset import Order

THREADS = 128
THREADS_OF_ONE_BLOCK = 256


class Share(NamedTuple):
    """`length` is that of the buffer that the stage is over."""

    length: int
    first_block: int
    blocks: int
    parts: int


def threads_of(launch: Launch) -> int:
    return THREADS_OF_ONE_BLOCK if launch.order is Order.ONE_BLOCK else THREADS


def shares_of(launch: Launch, counts: Mapping[str, int], lanes: int, most_blocks: int) -> tuple[int, list[Share]]:
    """The launch's blocks, and each stage's share of them.

    The host cannot know how many the first indexes are, so they get `most_blocks` at most, and `lanes` threads each.
    """
    shares: list[Share] = []
    for task in launch.tasks:
        count, parts = counts[task.over], blocks_for(lanes, THREADS) if task.first else 1
        if launch.order is Order.ONE_BLOCK:
            blocks = 1
        elif task.first:
            blocks = min(count * parts, most_blocks)
        else:
            blocks = count if task.function.takes_lanes else blocks_for(count, THREADS)
        first_block = sum(share.blocks for share in shares) if launch.order is Order.ANY else 0
        shares.append(Share(count, first_block, blocks, parts))
    return shares[-1].first_block + shares[-1].blocks, shares
