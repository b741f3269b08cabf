"""The data of an exchange: 32-bit words that follow from their sender and position, so every answer is exact."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuconform.workloads.collectives.cases import Operation
from gpuconform.workloads.collectives.node import Pair

MODULUS = 2**32
SENDER_STEP = 0x3C6EF35F
"""The words of successive senders differ by this. It is odd, so no two senders have the same word at a position."""

UNWRITTEN = 0x5AFE0BAD
"""An output holds this before the exchange."""

LOWEST = -(2**31)


def signed(number: int) -> int:
    return (number - LOWEST) % MODULUS + LOWEST


@dataclass(frozen=True)
class Exchange:
    """One operation on about `words` words, made `calls` times in a row. No two exchanges have the same `salt`.

    A copy goes between the ranks of `pair`. With a `soloist`, a reduction takes the maximum in place of the sum, and
    only that rank's words can win it, even if one bit of another's flips.
    """

    operation: Operation
    ranks: int
    words: int
    salt: int = 0
    pair: Pair | None = None
    calls: int = 1
    soloist: int | None = None

    @property
    def lengths(self) -> tuple[int, int]:
        return self.operation.lengths(self.words, self.ranks)

    def sent(self, sender: int, positions: Tensor) -> Tensor:
        """Return the sender's input at these positions."""
        words = self._scrambled(positions) + signed((sender + 1) * SENDER_STEP)
        if self.soloist is None:
            return words
        return words & (2**31 - 1) | 2**30 if sender == self.soloist else torch.full_like(words, LOWEST)

    def origins(self, receiver: int, indexes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sender of each word of the receiver's output, and its position in the input. A sum has all."""
        part = self.lengths[1] if self.operation is Operation.REDUCE_SCATTER else self.lengths[1] // self.ranks
        match self.operation:
            case Operation.ALL_GATHER:
                return indexes // part, indexes % part
            case Operation.ALL_TO_ALL:
                return indexes // part, receiver * part + indexes % part
            case Operation.REDUCE_SCATTER:
                return torch.zeros_like(indexes), receiver * part + indexes
        return torch.full_like(indexes, self.pair[0] if self.pair else 0), indexes

    def expected(self, receiver: int, indexes: Tensor) -> Tensor:
        """Return the receiver's output at these indexes. Sums wrap, so they are exact in any order."""
        senders, positions = self.origins(receiver, indexes)
        if self.soloist is not None:
            return self.sent(self.soloist, positions)
        if not self.operation.sums:
            return self._scrambled(positions) + (senders + 1) * SENDER_STEP
        total = self._scrambled(positions) * self.ranks + signed(sum(range(self.ranks + 1)) * SENDER_STEP)
        # An all-reduce works in place, so each further call adds up the ranks' equal totals.
        return total * signed(self.ranks ** (self.calls - 1)) if self.operation is Operation.ALL_REDUCE else total

    def _scrambled(self, positions: Tensor) -> Tensor:
        """Map positions one to one onto words in which every bit varies."""
        words = (positions + signed(self.salt * 0x9E3779B1)) * 0x2C1B3C6D
        return (words ^ (words >> 15 & 0x1FFFF)) * 0x297A2D39
