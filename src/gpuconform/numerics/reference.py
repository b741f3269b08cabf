"""The float64 answer, with the magnitudes that its bounds are made from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.numerics.dependence import INDEPENDENT, Dependence

Index = tuple[int, ...]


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
class Reference:
    """Outputs that are each a sum of `terms` products and perhaps a bias. All tensors are float64.

    `norm` is the root of the sum of each output's squared products. `independent` is the number of values
    in the smallest operand: errors from rounding operands cannot vary more freely than that. `for_gpu` says
    that a reference on the host is for a subject on a GPU. An output that is no plain sum brings its `own_budget`,
    a function of the arithmetic, the dtype and whether the subject ran on a GPU. `dependence` is for operands that
    repeat. One that the device under test has computed has an `audit`, which recomputes the outputs at some flat
    positions on the CPU and raises WrongReference if they differ.
    """

    value: torch.Tensor
    norm: torch.Tensor
    terms: int
    axes: tuple[str, ...]
    independent: int
    bias: torch.Tensor | None = None
    dequantized: bool = False
    geometry: ConvGeometry | None = None
    for_gpu: bool = False
    own_budget: Callable[[Arithmetic, torch.dtype, bool], torch.Tensor] | None = None
    dependence: Dependence = INDEPENDENT
    audit: Callable[[Sequence[int]], None] | None = None

    @property
    def unbiased(self) -> torch.Tensor:
        return self.value if self.bias is None else self.value - self.bias


class WrongReference(AssertionError):
    """A reference or budget is wrong or not finite, so nothing can be held against it. The subject is not at fault."""


def require_finite(values: torch.Tensor, name: str) -> float:
    """Raise WrongReference unless there are values and all are finite. Return the largest magnitude."""
    if not values.numel():
        raise WrongReference(f"the {name} is empty, so there is nothing to judge")
    if not math.isfinite(largest := float(torch.linalg.vector_norm(values, math.inf))):
        bad = ~values.isfinite()
        raise WrongReference(
            f"the {name}, computed on {values.device}, is not finite in {int(bad.sum()):,} of {bad.numel():,} places, "
            f"first at {bad.nonzero()[0].tolist()}, so the subject cannot be judged"
        )
    return largest
