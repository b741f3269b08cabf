"""Winograd's minimal geometry matrices, and how much they amplify rounding errors."""

import functools
import itertools
from collections.abc import Iterator
from fractions import Fraction
from math import prod

import numpy as np
import numpy.typing as npt

Matrix = npt.NDArray[np.float64]


@functools.cache
def matrices(tile: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    """Aᵀ, G and Bᵀ of F(tile, taps), so that y = Aᵀ (G g ⊙ Bᵀ d), by Toom-Cook on the usual points and infinity."""
    points = list(itertools.islice(_points(), tile + taps - 2))
    output, filter_, input_ = [], [], []
    for point in points:
        others = [other for other in points if other != point]
        weight = prod((point - other for other in others), start=Fraction(1))
        output.append([point**power for power in range(tile)])
        filter_.append([point**power / weight for power in range(taps)])
        input_.append([*_polynomial(others), Fraction(0)])
    output.append([Fraction(power == tile - 1) for power in range(tile)])
    filter_.append([Fraction(power == taps - 1) for power in range(taps)])
    input_.append(_polynomial(points))
    return np.array(output, np.float64).T, np.array(filter_, np.float64), np.array(input_, np.float64)


@functools.cache
def error_gain(tile: int, taps: int, averaged_over: int = 1) -> float:
    """Along one axis, the most that error variance exceeds a direct sum's, in one output or on average in a run."""
    output, filter_, input_ = matrices(tile, taps)
    gains = output**2 @ ((filter_**2).max(axis=1) * (input_**2).sum(axis=1))
    tiles, rest = divmod(averaged_over, tile)
    return float((tiles * gains.sum() + np.sort(gains)[tile - rest :].sum()) / averaged_over)


def _points() -> Iterator[Fraction]:
    """Well-conditioned points. The first twelve give F(9, 5) the error that cuDNN's 13 × 13 tile has."""
    yield from (Fraction(0), Fraction(1), Fraction(-1))
    for point in itertools.chain((Fraction(2), Fraction(1, 4), Fraction(3, 4)), map(Fraction, itertools.count(3, 2))):
        yield from (point, -point, 1 / point, -1 / point)


def _polynomial(roots: list[Fraction]) -> list[Fraction]:
    """The coefficients of the product of (x − root), lowest power first."""
    coefficients = [Fraction(1)]
    for root in roots:
        shifted, scaled = [Fraction(0), *coefficients], [*(root * c for c in coefficients), Fraction(0)]
        coefficients = [a - b for a, b in zip(shifted, scaled, strict=True)]
    return coefficients
