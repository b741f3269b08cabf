"""What a subject declares about its arithmetic. An operator's error bounds follow from this."""

from dataclasses import dataclass
from typing import Literal, get_args

Operands = Literal["exact", "unrounded", "tf32", "3xtf32"]
Sums = Literal["fp32", "16-bit"]
Bias = Literal["in-sum", "after-rounding"]

MAX_WINOGRAD_TILE = 12


@dataclass(frozen=True)
class Winograd:
    """F(tile × tile, r × r). With `filter_size`, it is used only for such filters at stride and dilation 1."""

    tile: int
    filter_size: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tile, int) or not 2 <= self.tile <= MAX_WINOGRAD_TILE:
            raise ValueError(f"Winograd(tile={self.tile!r}): give the outputs along a side, 2 to {MAX_WINOGRAD_TILE}")


@dataclass(frozen=True)
class Fft:
    """Products of spectra, on tiles of any size up to a whole image."""


Transform = Winograd | Fft


@dataclass(frozen=True)
class Arithmetic:
    """How a subject computes. Where a library picks the algorithm, declare the loosest that it may pick.

    operands: "exact", though a dequantized weight may be rounded once to the activations' dtype;
        "unrounded", which forbids that too; "tf32"; or "3xtf32", fp32 made of three TF32 products.
    sums: "fp32" or better, in any order, on a GPU with truncating tensor cores for 16-bit and TF32
        operands; or "16-bit" partial sums.
    transform: None, a `Winograd` or `Fft`, or a tuple of those that a library chooses among.
    repeats_bitwise: whether equal inputs give equal bits.
    bias: added "in-sum", so that the output is rounded once; or "after-rounding", by a second kernel.
    """

    operands: Operands = "exact"
    sums: Sums = "fp32"
    transform: Transform | tuple[Transform, ...] | None = None
    repeats_bitwise: bool = True
    bias: Bias = "in-sum"

    def __post_init__(self) -> None:
        for field, choices in (("operands", Operands), ("sums", Sums), ("bias", Bias)):
            if getattr(self, field) not in get_args(choices):
                raise ValueError(f"Arithmetic({field}={getattr(self, field)!r}): choose from {get_args(choices)}")
        if not all(isinstance(transform, Transform) for transform in self.transforms):
            raise ValueError(f"Arithmetic(transform={self.transform!r}): give Winograd(tile), Fft(), a tuple or None")

    @property
    def transforms(self) -> tuple[Transform, ...]:
        if self.transform is None:
            return ()
        return self.transform if isinstance(self.transform, tuple) else (self.transform,)
