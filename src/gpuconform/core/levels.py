"""How much of the suite runs. Each level contains the one before it."""

from enum import IntEnum


class Level(IntEnum):
    SMOKE = 1
    STANDARD = 2
    DEEP = 3

    def __str__(self) -> str:
        return self.name.lower()
