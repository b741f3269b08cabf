"""Binary floating-point formats as bit patterns, so that nothing rests on how the host treats their subnormals."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.int64]
Reals = NDArray[np.float64]


@dataclass(frozen=True)
class FloatFormat:
    """A format like IEEE 754's. Its bits lie at the low end of an int64, and its values are exact in float64."""

    name: str
    exponent_bits: int
    fraction_bits: int
    has_infinity: bool = True
    """e4m3 has none. It uses its last exponent for numbers too, apart from one NaN, and is only ever decoded."""

    @property
    def width(self) -> int:
        return 1 + self.exponent_bits + self.fraction_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def infinity(self) -> int:
        return (2 * self.bias + 1) << self.fraction_bits

    @property
    def magnitude(self) -> int:
        """Returns the mask of all bits but the sign. As a bit pattern it is a NaN, the one that stands for all."""
        return (1 << (self.width - 1)) - 1

    @property
    def largest(self) -> int:
        return (self.infinity if self.has_infinity else self.magnitude) - 1

    def signed(self, magnitudes: Bits, negative: Bits | NDArray[np.bool_]) -> Bits:
        return magnitudes | (negative.astype(np.int64) << (self.width - 1))

    def split(self, bits: Bits) -> tuple[Bits, Bits, Bits]:
        """Returns sign bit, exponent and integer significand. A subnormal has the smallest normal's exponent."""
        field = (bits & self.magnitude) >> self.fraction_bits
        significand = (bits & ((1 << self.fraction_bits) - 1)) | (np.minimum(field, 1) << self.fraction_bits)
        return (bits >> (self.width - 1)) & 1, np.maximum(field, 1) - self.bias, significand

    def decode(self, bits: Bits) -> Reals:
        negative, exponent, significand = self.split(bits)
        size = bits & self.magnitude
        is_finite = size <= self.largest
        finite = np.ldexp(significand.astype(np.float64), exponent * is_finite - self.fraction_bits)
        values = np.where(is_finite, finite, np.where(size == self.infinity, np.inf, np.nan))
        return np.where(negative, -values, values)

    def encode(self, values: Reals) -> Bits:
        """Returns the nearest bit patterns, with ties to even."""
        size = np.where(np.isfinite(values), np.abs(values), 0.0)
        exponent = np.frexp(np.maximum(size, 2.0 ** (1 - self.bias)))[1].astype(np.int64) - 1
        significand = np.rint(np.ldexp(size, self.fraction_bits - exponent)).astype(np.int64)
        # The leading bit adds one to the exponent field, and a significand that rounded up to 2 adds another.
        bits = np.minimum(((exponent + self.bias - 1) << self.fraction_bits) + significand, self.infinity)
        bits = self.signed(np.where(np.isinf(values), self.infinity, bits), np.signbit(values))
        return np.where(np.isnan(values), self.magnitude, bits)


FP16 = FloatFormat("fp16", 5, 10)
BF16 = FloatFormat("bf16", 8, 7)
TF32 = FloatFormat("tf32", 8, 10)
E4M3 = FloatFormat("e4m3", 4, 3, has_infinity=False)
E5M2 = FloatFormat("e5m2", 5, 2)
FP32 = FloatFormat("fp32", 8, 23)
FP64 = FloatFormat("fp64", 11, 52)


def in_hex(bits: Bits, width: int) -> str:
    return " ".join(f"{int(word) % (1 << width):0{width // 4}x}" for word in np.ravel(bits))
