"""Widening a layer's error budget for trained weights. docs/reference/workloads/networks.md derives it."""

import math
from dataclasses import replace

import numpy as np
import torch

from gpuconform.numerics.reference import Reference, WrongReference
from gpuconform.operators.conv2d.case import ConvInputs
from gpuconform.operators.conv2d.reference import host_terms, taps


def for_trained_weights(answer: Reference, inputs: ConvInputs) -> Reference:
    """Make room in the reference for the large partial sums that arise when a filter tap's products share a sign."""
    case = inputs.case
    filters, magnitudes = inputs.weight.double().unflatten(0, (case.groups, -1)), torch.zeros_like(answer.value)
    for row, column, view in taps(case, inputs.x.double()):
        magnitudes += (filters[..., row, column] @ view.flatten(-2)).abs_().view(case.out_shape)
    _audit_largest(magnitudes, inputs)
    max_mean = (magnitudes + answer.unbiased.abs()) / 2
    norm = answer.norm if answer.error_norm is None else answer.error_norm
    variance = norm.square() * max(1, math.prod(case.filter_size) / 4)
    # The budget adds the square of the sum itself.
    variance += (max_mean.square() - answer.unbiased.square()).clamp_min(0)
    return replace(answer, norm=variance.sqrt(), error_norm=None)


def _audit_largest(magnitudes: torch.Tensor, inputs: ConvInputs) -> None:
    """Recompute the largest magnitude on the CPU, since a wrong one would widen the bound. NaN counts as largest."""
    index = tuple(int(i) for i in np.unravel_index(int(magnitudes.argmax()), magnitudes.shape))
    (products, _), found = host_terms(inputs)(index), float(magnitudes[index])
    expected = float(np.abs(products.sum(0)).sum())
    if not abs(found - expected) <= products.size * np.finfo(np.float64).eps * np.abs(products).sum():
        raise WrongReference(f"float64 on {magnitudes.device} gave partial sums of {found!r}, the CPU {expected!r}")
