"""Draws operands that are hard to round correctly, as bit patterns on the host."""

import zlib

import numpy as np

from gpuconform.workloads.hardware.formats import Bits, FloatFormat

Shape = int | tuple[int, ...]


def generator(seed: int, label: str) -> np.random.Generator:
    """Returns a stream that depends on the seed and on a label, and on nothing that ran before."""
    return np.random.default_rng([seed, zlib.crc32(label.encode())])


def random_bits(random: np.random.Generator, width: int, shape: Shape) -> Bits:
    return random.integers(0, 1 << width, shape, dtype=np.uint64).view(np.int64)


def in_binades(random: np.random.Generator, format_: FloatFormat, shape: Shape, low: int, high: int) -> Bits:
    """Draws numbers of either sign with exponents from `low` to `high`. An exponent of -bias makes a subnormal."""
    field = random.integers(low, high, shape, endpoint=True) + format_.bias
    magnitudes = field << format_.fraction_bits | random_bits(random, format_.fraction_bits, shape)
    return format_.signed(magnitudes, random_bits(random, 1, shape))


def specials(format_: FloatFormat) -> Bits:
    """Returns, in both signs, zero, the ends of the subnormal and normal ranges, numbers near 1, infinity and NaNs."""
    unit = 1 << format_.fraction_bits
    one = format_.bias * unit
    small = [0, 1, 3, unit - 1, unit, one - unit, one - 1, one, one + 1, one + unit]
    magnitudes = np.array([*small, format_.infinity - 1, format_.infinity, format_.infinity + 1, format_.magnitude])
    return format_.signed(np.tile(magnitudes, 2), np.repeat([0, 1], len(magnitudes)))


def with_low_bits_cleared(random: np.random.Generator, bits: Bits, max_bits: int) -> Bits:
    """Clears up to `max_bits` low bits, which makes ties, and then moves half of the patterns to a neighbour."""
    cleared = random.integers(0, max_bits, bits.shape, endpoint=True)
    steps: Bits = random.choice([-1, 0, 0, 1], bits.shape)
    return (bits >> cleared << cleared) + steps


def hard_operands(random: np.random.Generator, format_: FloatFormat, count: int) -> Bits:
    """Draws tiny, huge, medium and arbitrary numbers in random order, with short significands."""
    # Sums of medium numbers overlap by any number of bits, and fp32 ones pass the ends of int32.
    reach = min(format_.width, format_.bias)
    ranges = [(-format_.bias, 1 - format_.bias), (format_.bias - 1, format_.bias), (-2, 2), (-reach, reach)]
    kinds = [in_binades(random, format_, count, *ends) for ends in ranges] + [random_bits(random, format_.width, count)]
    bits = np.choose(random.integers(0, len(kinds), count), kinds)
    return format_.signed(
        with_low_bits_cleared(random, bits, format_.fraction_bits) & format_.magnitude, random_bits(random, 1, count)
    )


def perturbed(random: np.random.Generator, format_: FloatFormat, bits: Bits) -> Bits:
    """Moves each number by up to two units in the last place, and keeps its sign."""
    size = np.clip(bits & format_.magnitude, 2, format_.infinity - 2) + random.integers(
        -2, 2, bits.shape, endpoint=True
    )
    return format_.signed(size, format_.split(bits)[0])
