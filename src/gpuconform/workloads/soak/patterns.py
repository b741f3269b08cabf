"""The patterns written over the memory. Each pattern is followed by its inverse, so every bit holds both values."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class PatternKind(IntEnum):
    ADDRESS = 0
    WALKING = 1
    RANDOM = 2


NAMES = {PatternKind.ADDRESS: "own address", PatternKind.WALKING: "walking bit", PatternKind.RANDOM: "random"}
CYCLE = 2 * len(PatternKind)


@dataclass(frozen=True)
class Pattern:
    """The pattern of a soak's pass `number`. From one cycle to the next, the bit walks on and the draws change."""

    number: int
    seed: int

    @property
    def kind(self) -> PatternKind:
        return PatternKind(self.number % CYCLE // 2)

    @property
    def inversion(self) -> int:
        return -(self.number % 2)

    def __str__(self) -> str:
        return NAMES[self.kind] + (", inverted" if self.inversion else "")

    def origin(self, address: int, offset: int) -> int:
        """Returns the key of the word at this address, which lies `offset` bytes into all that is tested."""
        if self.kind is PatternKind.ADDRESS:
            return address
        if self.kind is PatternKind.WALKING:
            return offset + 8 * (self.number // CYCLE)
        return offset + int(np.random.default_rng([self.seed, self.number // CYCLE]).integers(2**62))

    def words(self, origin: int, count: int) -> NDArray[np.int64]:
        """Computes the words as patterns.cu does."""
        keys = np.arange(count, dtype=np.uint64) * np.uint64(8) + np.uint64(origin)
        if self.kind is PatternKind.WALKING:
            keys = np.uint64(1) << (keys >> np.uint64(3) & np.uint64(63))
        if self.kind is PatternKind.RANDOM:
            for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
                keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
        return keys.view(np.int64) ^ self.inversion
