"""The float64 answer, with the magnitudes that its bounds are made from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.numerics.dependence import INDEPENDENT, Dependence

Index = tuple[int, ...]

MIN_RUNS, MAX_RUNS = 4, 64
"""A spread is first taken over few noisy runs. They are doubled for as long as a check fails."""


@dataclass(frozen=True)
class ConvGeometry:
    """What the bounds of Winograd and FFT need to know about a convolution.

    `peak_norm(reach)` is the norm of each output's products if every input it reads were as large as
    the largest within `reach` pixels of its window, or within the image for None.
    """

    channels: int
    filter_size: tuple[int, int]
    dense: bool
    pixels: int
    peak_norm: Callable[[int | None], torch.Tensor]


@dataclass(frozen=True)
class Spread:
    """The summed squared deviations of each output over some noisy runs, and how many deviations vary freely."""

    squares: torch.Tensor
    free_errors: int


@dataclass(frozen=True)
class Reference:
    """One output in float64, and what its error budget is made from.

    An output that is a plain sum has `terms` terms and perhaps a `bias`, and `norm` is the root of the sum of their
    squares. Any other has no terms, and either a `spread` or no error at all.
    """

    value: torch.Tensor
    norm: torch.Tensor
    terms: int
    axes: tuple[str, ...] = ()
    dtype: torch.dtype | None = None
    """The dtype that the subject must return, if that is not the subject's own."""
    independent: int | None = None
    """The number of values in the smallest rounded factor. Their errors cannot vary more freely than that."""
    bias: torch.Tensor | None = None
    factor_dtype: torch.dtype | None = None
    """The dtype in which the terms' two factors are stored, if the terms are products."""
    factor_error: float = 0.0
    """The relative error of a product whose factor the formula has rounded, as it does a dequantized weight."""
    error_norm: torch.Tensor | None = None
    """The norm with each subnormal factor raised to the normal range, where there are any."""
    row_peak_norm: tuple[torch.Tensor, torch.Tensor] | None = None
    """For a matrix product: the largest magnitude in each row of the first factor, and the second's column norms."""
    prevailing_sign: torch.Tensor | float = 0.0
    """The fraction of the products by which one sign prevails. Only the budget of a short accumulator needs it."""
    dependence: Dependence = INDEPENDENT
    geometry: ConvGeometry | None = None
    spread: Callable[[Arithmetic, bool, bool, int], Spread] | None = None
    """Gives the spread for an arithmetic, for a GPU or not, with `main_errors_only` or not, over some noisy runs."""
    runs: int = MIN_RUNS
    main_errors_only: bool = False
    """Whether the runs leave out errors that seldom matter. The spread is then smaller, and far quicker to find."""
    has_jumps: bool = False
    """Whether a rounding error can move an output by far more than its own size, as it can a quantized value."""
    may_be_infinite: bool = False
    """Whether infinities and NaN in `value` are answers that the subject must give too. If not, they are an error."""
    for_gpu: bool = False
    """Whether this reference on the host is for a subject on a GPU."""
    audit: Callable[[Sequence[int]], None] | None = None
    """For a reference from the device under test: recomputes the outputs at some flat positions on the CPU."""

    @property
    def unbiased(self) -> torch.Tensor:
        return self.value if self.bias is None else self.value - self.bias

    @property
    def on_gpu(self) -> bool:
        return self.for_gpu or self.value.is_cuda

    def spread_for(self, arithmetic: Arithmetic) -> Spread:
        assert self.spread
        return self.spread(arithmetic, self.on_gpu, self.main_errors_only, self.runs)


class WrongReference(AssertionError):
    """A reference or budget is wrong or not finite, so nothing can be held against it. The subject is not at fault."""


class OutOfDomain(WrongReference):
    """The formula has no usable answer for these operands."""


def largest_magnitude(values: torch.Tensor) -> float:
    """Return NaN if any value is NaN, and 0 if there is none."""
    return float(torch.stack(values.aminmax()).abs().max()) if values.numel() else 0.0


def require_finite(values: torch.Tensor, name: str) -> float:
    """Raise WrongReference unless there are values and all are finite. Return the largest magnitude."""
    if not values.numel():
        raise WrongReference(f"the {name} is empty, so there is nothing to judge")
    if not math.isfinite(largest := largest_magnitude(values)):
        bad = ~values.isfinite()
        raise WrongReference(
            f"the {name}, computed on {values.device}, is not finite in {int(bad.sum()):,} of {bad.numel():,} places, "
            f"first at {bad.nonzero()[0].tolist()}, so the subject cannot be judged"
        )
    return largest
