"""Convolution in float64, without cuDNN."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional

from gpuconform.numerics.audit import TermsOf, audited, require_intact
from gpuconform.numerics.bounds import FP32_SMALLEST_NORMAL, error_scale
from gpuconform.numerics.dependence import SummedAxis, dependence_of
from gpuconform.numerics.draws import HOST
from gpuconform.numerics.reference import ConvGeometry, Index, Reference
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

AXES = ("sample", "filter", "row", "column")


def solved_on(device: torch.device, inputs: ConvInputs) -> tuple[ConvInputs, Reference]:
    """Put the host's operands on a device, and compute their reference there under the host's audit."""
    placed = inputs.to(device)
    answer = reference(placed, host_terms(inputs))
    require_intact(placed.tensors, inputs.tensors)
    return placed, answer


def reference(inputs: ConvInputs, terms_of: TermsOf | None = None) -> Reference:
    """Compute it where the operands are. It is audited if that is a GPU, or if the host's terms are given."""
    case, x, weight = inputs.case, inputs.x.double(), inputs.weight.double()
    bias = None if inputs.bias is None else inputs.bias.double()[:, None, None]
    value = convolve(case, x, weight)
    dense = case.stride == case.dilation == (1, 1)
    pixels = math.prod(side + 2 * padding for side, padding in zip(case.size, case.padding, strict=True))
    norm = convolve(case, x.square(), weight.square()).sqrt()
    if subnormal := has_subnormals(inputs.x, inputs.weight):
        x, weight = error_scale(x), error_scale(weight)
    peak_norm = functools.cache(functools.partial(_peak_norm, case, x, weight))
    summed = [SummedAxis(terms, axis, axis) for axis, terms in enumerate(case.weight_shape[1:], 1)]
    answer = Reference(
        value=value if bias is None else value + bias,
        norm=norm,
        terms=case.terms,
        axes=AXES,
        independent=min(x.numel(), weight.numel()),
        bias=bias,
        geometry=ConvGeometry(case.group_channels, case.filter_size, dense, pixels, peak_norm),
        dependence=dependence_of(inputs.x, inputs.weight, summed, norm),
    )
    if terms_of or x.is_cuda:
        answer = audited(answer, terms_of or host_terms(inputs))
    return replace(answer, norm=convolve(case, x.square(), weight.square()).sqrt()) if subnormal else answer


def has_subnormals(*operands: torch.Tensor) -> bool:
    """Whether an operand has a value below the normal range of fp32."""
    return any(bool((operand.abs() < FP32_SMALLEST_NORMAL).logical_and_(operand).any()) for operand in operands)


def taps(case: ConvCase, x: torch.Tensor) -> Iterator[tuple[int, int, torch.Tensor]]:
    """For each filter position, the view [batch, groups, group channels, rows, columns] of x that it meets."""
    padded = zero_padded(case, x).unflatten(1, (case.groups, -1))
    for row, column in itertools.product(*map(range, case.filter_size)):
        shifted = padded[..., row * case.dilation[0] :: case.stride[0], column * case.dilation[1] :: case.stride[1]]
        yield row, column, shifted[..., : case.out_size[0], : case.out_size[1]]


def zero_padded(case: ConvCase, x: torch.Tensor, extra: int = 0) -> torch.Tensor:
    rows, columns = (padding + extra for padding in case.padding)
    return functional.pad(x, (columns, columns, rows, rows))


def host_terms(inputs: ConvInputs) -> TermsOf:
    """The products and the bias of any one output, by plain indexing on the CPU."""
    return functools.partial(_terms, inputs.to(HOST))


def _terms(inputs: ConvInputs, index: Index) -> tuple[npt.NDArray[np.float64], float]:
    case, (sample, filter_, *position) = inputs.case, index
    first = filter_ // (case.out_channels // case.groups) * case.group_channels
    x, weight = inputs.x[sample, first : first + case.group_channels], inputs.weight[filter_]
    for axis in (0, 1):
        read = position[axis] * case.stride[axis] - case.padding[axis]
        read_at = read + case.dilation[axis] * torch.arange(case.filter_size[axis])
        inside = (read_at >= 0) & (read_at < case.size[axis])
        x, weight = x.index_select(axis + 1, read_at[inside]), weight.index_select(axis + 1, inside.nonzero()[:, 0])
    return (x.double() * weight.double()).numpy(), 0.0 if inputs.bias is None else float(inputs.bias[filter_])


def convolve(case: ConvCase, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    filters = weight.unflatten(0, (case.groups, -1))
    y = x.new_zeros(case.batch, *filters.shape[:2], math.prod(case.out_size))
    for row, column, view in taps(case, x):
        y += filters[..., row, column] @ view.flatten(-2)
    return y.view(case.out_shape)


def _peak_norm(case: ConvCase, x: torch.Tensor, weight: torch.Tensor, reach: int | None) -> torch.Tensor:
    filter_energy = weight.square().sum((2, 3)).unflatten(0, (case.groups, -1))
    energy: torch.Tensor = filter_energy @ x.square().flatten(-2).unflatten(1, (case.groups, -1))
    energy = energy.view(case.batch, case.out_channels, *case.size)
    if reach is None:
        return energy.amax((2, 3), keepdim=True).sqrt()
    energy = zero_padded(case, energy, reach)
    for axis in (0, 1):
        energy = energy.unfold(2 + axis, case.window[axis] + 2 * reach, case.stride[axis]).amax(-1)
    return energy.sqrt()
