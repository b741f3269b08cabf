"""The error that a correct kernel may make in each pointwise function.

The figures are the largest errors that the CUDA C++ Programming Guide gives in its tables of mathematical functions.
Where `--use_fast_math` or Triton takes a faster instruction, they are that instruction's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

ULP = 2
"""A unit in the last place is up to two roundoffs."""

EXP_ULPS_PER_UNIT = 1.173
"""`__expf(x)` errs by 2 + 1.173 |x| units, since it rounds x / ln 2 first."""


@dataclass(frozen=True)
class Accuracy:
    """A function errs by `relative` roundoffs of its result, and by `absolute(result, *arguments)` roundoffs of 1."""

    relative: float
    absolute: Callable[..., Tensor | float] | None = None


def _addends(result: Tensor, first: Any, second: Any, *_: Any) -> Tensor:
    """A kernel may regroup a sum or scale its addends first, as in x·s − m·s. Each addend is then rounded once more."""
    addends = (torch.as_tensor(one, dtype=result.dtype, device=result.device) for one in (first, second))
    return torch.hypot(*addends).mul_(result != 0)


def _exp(result: Tensor, x: Tensor) -> Tensor:
    return (x * result).abs_().mul_(ULP * EXP_ULPS_PER_UNIT)


def _sigmoid(result: Tensor, x: Tensor) -> Tensor:
    return _exp(result, x).mul_(1 - result)


def _logarithm(exponent: float) -> Callable[[Tensor, Tensor], Tensor]:
    """Between 0.5 and 2, a fast logarithm has an absolute error of 2^exponent."""
    return lambda result, x: ((x >= 0.5) & (x <= 2)).to(result.dtype).mul_(2 ** (24 + exponent))


def _sine(result: Tensor, x: Tensor) -> Tensor:
    """A fast sine or cosine has an absolute error of 2^−21.19, and rounds its argument to turns first."""
    return x.abs().add_(2 ** (24 - 21.19))


def _power(result: Tensor, base: Any, exponent: Any) -> Tensor | float:
    """A small integer or half-integer power is multiplied out. Any other may be taken as exp2(y log2 x)."""
    if not isinstance(exponent, Tensor) and abs(exponent) <= 4 and 2 * exponent == int(2 * exponent):
        return 0.0
    return _exp(result, result.abs().log_()).add_(result.abs() * abs(exponent) * 2 ** (24 - 22) * math.log(2))


def _erf(result: Tensor, x: Tensor) -> float:
    """torch's vectorized CPU kernel uses Abramowitz and Stegun's 7.1.26, which is off by up to 1.5e-7, in 1 − p·e."""
    return 1.5e-7 * 2**24 + 2 * ULP


ACCURACY: dict[str, Accuracy] = {
    **dict.fromkeys(("add", "sub", "rsub"), Accuracy(1, _addends)),
    "mul": Accuracy(1),
    **dict.fromkeys(("div", "reciprocal", "sqrt", "rsqrt", "exp2", "expm1", "log1p", "tanh"), Accuracy(2 * ULP)),
    **dict.fromkeys(("asin", "acos", "atan", "cosh", "erfinv"), Accuracy(2 * ULP)),
    **dict.fromkeys(("atan2", "sinh", "asinh", "atanh", "hypot"), Accuracy(3 * ULP)),
    **dict.fromkeys(("tan", "acosh", "erfc"), Accuracy(4 * ULP)),
    "exp": Accuracy(2 * ULP, _exp),
    "sigmoid": Accuracy(4 * ULP + 1, _sigmoid),
    "log": Accuracy(3 * ULP, _logarithm(-21.41)),
    "log2": Accuracy(2 * ULP, _logarithm(-22)),
    "log10": Accuracy(3 * ULP, _logarithm(-24)),
    **dict.fromkeys(("sin", "cos"), Accuracy(2 * ULP, _sine)),
    "pow": Accuracy(4 * ULP, _power),
    "erf": Accuracy(2 * ULP, _erf),
    "remainder": Accuracy(1, _addends),
}


def pointwise_error(name: str, result: Tensor, args: tuple[Any, ...]) -> Tensor:
    """Return the largest error of each result in roundoffs."""
    accuracy = ACCURACY[name]
    error = result.abs().mul_(accuracy.relative)
    if accuracy.absolute:
        error.add_(accuracy.absolute(result, *args))
    return error
