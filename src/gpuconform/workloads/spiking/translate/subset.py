"""All that translatable code may use besides Python's own `float`, `int`, `bool`, `min`, `max`, `abs` and `range`.

In such code `float` is IEEE binary32 and `int` is int32. Every operation rounds, none is fused or
reordered, and a literal or a module's constant is rounded to binary32 before use.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Protocol, TypeVar

T = TypeVar("T")


class Array(Protocol[T]):
    """A flat buffer on the device. An element that is a structure is used in place, never copied."""

    def __getitem__(self, index: int, /) -> T: ...
    def __setitem__(self, index: int, value: T, /) -> None: ...


@dataclass(frozen=True)
class Stage:
    """A function that runs once for each index of the buffer `over`, in no particular order.

    It takes `(buffers, index)`, or `(buffers, index, lane, lanes)` to let a device give each index to
    several threads, which must then share the work out by `lane`. A stage with lanes may have a `limit`, a
    translated function of the buffers, and then runs only for the indexes below its result.
    """

    function: Callable[..., None]
    over: str
    limit: Callable[..., int] | None = None

    @property
    def name(self) -> str:
        return self.function.__name__


class Order(Enum):
    """The reason why several stages give the same result in one launch as one after the other."""

    BY_INDEX = "An index needs only what the earlier stages did at that index. All are over one buffer."
    ONE_BLOCK = "They are so small that one block of threads does all, with a barrier after each."
    ANY = "None touches the aligned 16 bytes of a structure, or the scalar in a buffer, that another one writes to."


@dataclass(frozen=True)
class Fusion:
    """Consecutive stages that a GPU runs in one launch. The CPU runs them one by one, and so checks the claim."""

    name: str
    order: Order
    stages: tuple[Stage, ...]


def stage(over: str, limit: Callable[..., int] | None = None) -> Callable[[Callable[..., None]], Stage]:
    return lambda function: Stage(function, over, limit)


def atomic_add(place: int, value: int) -> int:
    """Add atomically to an int in a buffer. The old value may be assigned to a variable."""
    raise TypeError("atomic_add has a meaning only in translated code")


def atomic_max(place: int, value: int) -> None:
    """Raise an int in a buffer atomically to at least `value`."""
    raise TypeError("atomic_max has a meaning only in translated code")


def float_from_bits(bits: int) -> float:
    """Return the binary32 number with this bit pattern."""
    raise TypeError("float_from_bits has a meaning only in translated code")
