"""Small functions that the equations share. None calls a library, whose last bit would differ between devices."""

from gpuconform.workloads.spiking.translate.subset import float_from_bits


def relax(x: float, toward: float, rate: float) -> float:
    """Move x toward a value by the fraction `rate` of the distance."""
    return x + rate * (toward - x)


def fade(x: float, rate: float) -> float:
    return x - rate * x


def clip(x: float, low: float, high: float) -> float:
    return min(max(x, low), high)


def exp(x: float) -> float:
    """Schraudolph's bit-pattern exponential with a quartic correction: within about 1e-5, for x below 88."""
    if x <= -88.76731:
        return 0
    bits = int(12102203 * x) + 1065353216
    fraction = (bits >> 7) & 65535
    correction = ((3537 * fraction) >> 16) + 13668
    correction = ((correction * fraction) >> 18) + 15817
    correction = ((correction * fraction) >> 14) - 80470
    return float_from_bits(bits + ((correction * fraction) >> 11))


def ghk(u: float) -> float:
    """The Goldman-Hodgkin-Katz driving force on calcium at u millivolts."""
    if -0.1 < u < 0.1:
        return 1 / (0.0756 + 0.5 * u)
    return -u / (1 - exp(0.0756 * u))


def gate_rate(z: float) -> float:
    """Return z / (exp(z) - 1), the form of a Hodgkin-Huxley rate constant."""
    if abs(z) < 1e-4:
        return 1 - 0.5 * z
    return z / (exp(z) - 1)


def contrast(x: float) -> float:
    """The sigmoid from a linear weight in [0, 1] to a factor in [0, 2]."""
    if x <= 0:
        return 0
    if x >= 1:
        return 2
    q = (1 - x) / x
    return 2 * (1 / (1 + q * q * q * q * q * q))
