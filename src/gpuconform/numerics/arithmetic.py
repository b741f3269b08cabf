"""What a subject declares about its arithmetic. An operator's error bounds follow from this."""

from dataclasses import dataclass
from typing import Literal, get_args

Operands = Literal["exact", "unrounded", "tf32", "3xtf32"]
Bias = Literal["in-sum", "after-rounding"]
Activations = Literal["unquantized", "int8", "fp8"]
Precision = Literal["fp32", "16-bit"]

MAX_WINOGRAD_TILE = 12
MIN_ACCUMULATOR_BITS = 11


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
class Accumulator:
    """Tensor cores that truncate the terms of a sum to its leading `bits`, as those for fp8 on Ada and Hopper do to 14.

    With `terms`, the sum is moved to fp32 after every so many.
    """

    bits: int
    terms: int | None = None

    def __post_init__(self) -> None:
        if self.bits not in range(MIN_ACCUMULATOR_BITS, 25) or not (
            self.terms is None or self.terms in range(1, 2**31)
        ):
            raise ValueError(f"{self}: give {MIN_ACCUMULATOR_BITS} to 24 bits, and a positive number of terms or None")


@dataclass(frozen=True)
class Arithmetic:
    """How a subject computes. Where a library picks the algorithm, declare the loosest that it may pick.

    operands: "exact", though a dequantized weight may be rounded once to the activations' dtype;
        "unrounded", which forbids that too; "tf32"; or "3xtf32", fp32 made of three TF32 products.
    sums: "fp32" or better, in any order, on a GPU with truncating tensor cores for 16-bit and TF32
        operands; "16-bit" partial sums; or a short `Accumulator` for matrix products.
    transform: None, a `Winograd` or `Fft`, or a tuple of those that a library chooses among.
    repeats_bitwise: whether equal inputs give equal bits.
    bias: added "in-sum", so that the output is rounded once; or "after-rounding", by a second kernel.
    activations: "unquantized"; or "int8" or "fp8" (e4m3), if the first factor of each matrix product is quantized
        with a scale for each row, or for a part of one.
    scores: "fp32"; or "16-bit", if attention rounds its scores to the operands' dtype.
    intermediates: "fp32"; or "16-bit", if any step of a formula may round to the operands' dtype.
    """

    operands: Operands = "exact"
    sums: Precision | Accumulator = "fp32"
    transform: Transform | tuple[Transform, ...] | None = None
    repeats_bitwise: bool = True
    bias: Bias = "in-sum"
    activations: Activations = "unquantized"
    scores: Precision = "fp32"
    intermediates: Precision = "fp32"

    def __post_init__(self) -> None:
        named = {"operands": Operands, "bias": Bias, "activations": Activations}
        for field, choices in (named | dict.fromkeys(("sums", "scores", "intermediates"), Precision)).items():
            if getattr(self, field) not in get_args(choices) and not (field == "sums" and self.accumulator):
                raise ValueError(f"Arithmetic({field}={getattr(self, field)!r}): choose from {get_args(choices)}")
        if not all(isinstance(transform, Transform) for transform in self.transforms):
            raise ValueError(f"Arithmetic(transform={self.transform!r}): give Winograd(tile), Fft(), a tuple or None")

    @property
    def accumulator(self) -> Accumulator | None:
        return self.sums if isinstance(self.sums, Accumulator) else None

    @property
    def transforms(self) -> tuple[Transform, ...]:
        if self.transform is None:
            return ()
        return self.transform if isinstance(self.transform, tuple) else (self.transform,)
