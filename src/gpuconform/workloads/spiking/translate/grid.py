"""How a launch is divided among a GPU's threads, alike for CUDA and Vulkan.

| Launch | Division |
|---|---|
| Fused by index | A thread takes one index through all stages. |
| Fused in one block | The block's threads stride over each stage's indexes, with a barrier between stages. |
| Any other | Each stage has `blocks` blocks of its own, from `first_block` on, which divide it as below. |

| Stage | Division |
|---|---|
| Without lanes | A thread takes an index. |
| With lanes | A block takes an index. |
| With a limit | Each index is split into `parts` parts, and the blocks stride over all the parts. |
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpuconform.device.cuda import blocks_for
from gpuconform.workloads.spiking.translate.program import Launch
from gpuconform.workloads.spiking.translate.subset import Order

THREADS = 128
SINGLE_BLOCK_THREADS = 256


class StageGrid(NamedTuple):
    """One stage's blocks within a launch. `length` is that of the buffer that the stage is over."""

    length: int
    first_block: int
    blocks: int
    parts: int


def threads_of(launch: Launch, by_index: int = THREADS) -> int:
    """Return the threads of a block. A backend may choose them for the launches that are fused by index."""
    return {Order.ONE_BLOCK: SINGLE_BLOCK_THREADS, Order.BY_INDEX: by_index, Order.ANY: THREADS}[launch.order]


def grid_of(
    launch: Launch, counts: Mapping[str, int], lanes: int, max_blocks: int, by_index: int = THREADS
) -> tuple[int, list[StageGrid]]:
    """Return the number of blocks of a launch, and each stage's part of them.

    Only the device knows a stage's limit, so such a stage gets up to `max_blocks` blocks, and `lanes` threads an index.
    """
    stages: dict[int, StageGrid] = {}
    # A stage with a limit may have more blocks than a GPU holds at once, so the others start before it.
    for number, task in sorted(enumerate(launch.tasks), key=lambda numbered: numbered[1].limit is not None):
        count, parts = counts[task.over], blocks_for(lanes, THREADS) if task.limit else 1
        if launch.order is Order.ONE_BLOCK:
            blocks = 1
        elif task.limit:
            blocks = min(count * parts, max_blocks)
        else:
            blocks = count if task.function.takes_lanes else blocks_for(count, threads_of(launch, by_index))
        first_block = sum(stage.blocks for stage in stages.values()) if launch.order is Order.ANY else 0
        stages[number] = StageGrid(count, first_block, blocks, parts)
    return first_block + blocks, [stages[number] for number in sorted(stages)]
