"""The operations, their sizes at each level, and their bus bandwidth as nccl-tests defines it."""

from dataclasses import dataclass
from enum import StrEnum

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.workloads.collectives.node import Node

WORD_BYTES = 4
KIB, MIB = 2**10, 2**20
LARGEST_BYTES_ON_GPUS = {Level.SMOKE: 16 * MIB, Level.STANDARD: 256 * MIB, Level.DEEP: 256 * MIB}
LARGEST_BYTES_ON_THE_CPU = {Level.SMOKE: 16 * KIB, Level.STANDARD: 256 * KIB, Level.DEEP: 256 * MIB}
TIMED_BYTES_ON_GPUS, TIMED_BYTES_ON_THE_CPU = 256 * MIB, 256 * KIB
DEEP_SWEEPS_ON_GPUS = 8


class Operation(StrEnum):
    """The copy comes first: if a broken link stalls the ranks, it is the one that can name the pair."""

    COPY = "copy"
    ALL_REDUCE = "all-reduce"
    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_TO_ALL = "all-to-all"

    @property
    def sums(self) -> bool:
        return self in (Operation.ALL_REDUCE, Operation.REDUCE_SCATTER)

    def lengths(self, words: int, ranks: int) -> tuple[int, int]:
        """Return the words of each rank's input and output, of which the larger is about `words`.

        A rank's part is aligned to 16 bytes if `words` is, and otherwise odd.
        """
        if self in (Operation.COPY, Operation.ALL_REDUCE):
            return words, words
        part = words // ranks // 4 * 4 if words % 4 == 0 and words >= 4 * ranks else words // ranks | 1
        return part * (1 if self is Operation.ALL_GATHER else ranks), part * (
            1 if self is Operation.REDUCE_SCATTER else ranks
        )

    def bus_gb_per_s(self, words: int, ranks: int, time_us: float) -> float:
        """Scale the buffer's size over the time to what one rank's link carries, whatever the number of ranks."""
        share = (ranks - 1) / ranks
        factor = {Operation.COPY: 1, Operation.ALL_REDUCE: 2 * share}.get(self, share)
        return factor * max(self.lengths(words, ranks)) * WORD_BYTES / time_us / 1e3


@dataclass(frozen=True)
class Sizes:
    """The sizes, in words, that the ranks of a test exchange."""

    id: str
    words: tuple[int, ...]


def operations(device: Device, level: Level, node: Node) -> list[Operation]:
    """The CPU's smoke level leaves them out unless they are asked for, since its ranks take seconds to start."""
    return list(Operation) if node.gpus or node.asked or level > Level.SMOKE else []


def swept_sizes(device: Device, level: Level, node: Node) -> list[Sizes]:
    """Powers of four from one word on, since NCCL changes its algorithm with the size, and odd sizes for the tails."""
    largest = (LARGEST_BYTES_ON_GPUS if node.gpus else LARGEST_BYTES_ON_THE_CPU)[level] // WORD_BYTES
    powers = [2**exponent for exponent in range(0, largest.bit_length(), 2)]
    words = sorted([*powers, *(3 * power + 7 for power in powers[:-1:2])])
    return [
        Sizes(f"{node.count}ranks", tuple(words) * (DEEP_SWEEPS_ON_GPUS if node.gpus and level is Level.DEEP else 1))
    ]


def compared_sizes(device: Device, level: Level, node: Node) -> list[Sizes]:
    """Comparing pairs needs no baseline, so it starts at the same level as the exact answers."""
    words = (TIMED_BYTES_ON_GPUS if node.gpus else TIMED_BYTES_ON_THE_CPU) // WORD_BYTES
    return [Sizes(f"{node.count}ranks", (words,))] if operations(device, level, node) else []


def timed_sizes(device: Device, level: Level, node: Node) -> list[Sizes]:
    """The id names the GPUs' slots, so that other choices of GPUs and other servers have baselines of their own."""
    slots = f"-{node.slots}" if node.gpus and node.count > 1 else ""
    return [Sizes(one.id + slots, one.words) for one in compared_sizes(device, level, node) if level > Level.SMOKE]
