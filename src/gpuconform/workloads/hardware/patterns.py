"""Bit patterns that are hard to get right, drawn on the host."""

import zlib

import numpy as np

from gpuconform.workloads.hardware.formats import Bits, Format

Shape = int | tuple[int, ...]


def generator(seed: int, label: str) -> np.random.Generator:
    """A stream that depends on the seed and on a label, and on nothing that ran before."""
    return np.random.default_rng([seed, zlib.crc32(label.encode())])


def any_bits(random: np.random.Generator, width: int, shape: Shape) -> Bits:
    return random.integers(0, 1 << width, shape, dtype=np.uint64).view(np.int64)


def in_binades(random: np.random.Generator, form: Format, shape: Shape, low: int, high: int) -> Bits:
    """Numbers of either sign with exponents from `low` to `high`. An exponent of -bias makes a subnormal."""
    field = random.integers(low, high, shape, endpoint=True) + form.bias
    magnitudes = field << form.fraction_bits | any_bits(random, form.fraction_bits, shape)
    return form.signed(magnitudes, any_bits(random, 1, shape))


def specials(form: Format) -> Bits:
    """Both signs of zero, the ends of the subnormal and normal ranges, numbers near 1, infinity and NaNs."""
    unit = 1 << form.fraction_bits
    one = form.bias * unit
    small = [0, 1, 3, unit - 1, unit, one - unit, one - 1, one, one + 1, one + unit]
    magnitudes = np.array([*small, form.infinity - 1, form.infinity, form.infinity + 1, form.magnitude])
    return form.signed(np.tile(magnitudes, 2), np.repeat([0, 1], len(magnitudes)))


def shortened(random: np.random.Generator, bits: Bits, most: int) -> Bits:
    """Up to `most` low bits cleared, which makes ties, and half of the patterns then moved to a neighbour."""
    cleared = random.integers(0, most, bits.shape, endpoint=True)
    steps: Bits = random.choice([-1, 0, 0, 1], bits.shape)
    return (bits >> cleared << cleared) + steps


def awkward(random: np.random.Generator, form: Format, count: int) -> Bits:
    """Tiny, huge, middling and arbitrary numbers in random order, with short significands."""
    # Sums of middling numbers overlap by any number of bits, and fp32 ones pass the ends of int32.
    reach = min(form.width, form.bias)
    ranges = [(-form.bias, 1 - form.bias), (form.bias - 1, form.bias), (-2, 2), (-reach, reach)]
    kinds = [in_binades(random, form, count, *ends) for ends in ranges] + [any_bits(random, form.width, count)]
    bits = np.choose(random.integers(0, len(kinds), count), kinds)
    return form.signed(shortened(random, bits, form.fraction_bits) & form.magnitude, any_bits(random, 1, count))


def nearly(random: np.random.Generator, form: Format, bits: Bits) -> Bits:
    """The same numbers, or ones up to two steps away, with the same signs."""
    size = np.clip(bits & form.magnitude, 2, form.infinity - 2) + random.integers(-2, 2, bits.shape, endpoint=True)
    return form.signed(size, form.split(bits)[0])
