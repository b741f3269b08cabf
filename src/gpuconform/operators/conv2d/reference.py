"""The formula of a convolution, and its reference."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional

from gpuconform.numerics.audit import TermsOf, audited, require_intact
from gpuconform.numerics.bounds import error_scale
from gpuconform.numerics.draws import HOST
from gpuconform.numerics.formula.products import Convolution
from gpuconform.numerics.reference import ConvGeometry, Index, Reference
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs
from gpuconform.operators.definition import OUTPUT, UPSTREAM, Operands, formula_references

AXES = {
    OUTPUT: ("sample", "filter", "row", "column"),
    "dx": ("sample", "channel", "row", "column"),
    "dweight": ("filter", "channel", "row", "column"),
    "dbias": ("filter",),
}


def solved_on(device: torch.device, inputs: ConvInputs) -> tuple[ConvInputs, Reference]:
    """Put the host's operands on a device, and compute their reference there under the host's audit."""
    placed = inputs.to(device)
    answer = reference(placed, host_terms(inputs))
    require_intact(placed.tensors, inputs.tensors)
    return placed, answer


def reference(inputs: ConvInputs, terms_of: TermsOf | None = None) -> Reference:
    """Compute it where the operands are. It is audited if that is a GPU, or if the host's terms are given."""
    answer = references(inputs.case, inputs.named)[OUTPUT]
    return audited(answer, terms_of or host_terms(inputs)) if terms_of or inputs.x.is_cuda else answer


def references(case: ConvCase, operands: Operands) -> dict[str, Reference]:
    """The formula is `conv2d` itself. This adds what the bounds of Winograd and FFT need to know."""

    def formula(named: Operands) -> torch.Tensor:
        options = case.stride, case.padding, case.dilation, case.groups
        return functional.conv2d(named["x"], named["weight"], named.get("bias"), *options)

    @functools.cache
    def squares(name: str) -> torch.Tensor:
        return error_scale(operands[name].double()).square_()

    def by_group(tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return torch.unflatten(tensor, axis, (case.groups, -1))

    def output_peak(reach: int | None) -> torch.Tensor:
        energy = by_group(squares("weight").sum((2, 3)), 0) @ by_group(squares("x").flatten(-2), 1)
        return _largest_nearby(case, energy.view(case.batch, case.out_channels, *case.size), reach).sqrt()

    def x_peak(reach: int | None) -> torch.Tensor:
        energies = by_group(squares(UPSTREAM).amax((2, 3)), 1), by_group(squares("weight").sum((2, 3)), 0)
        return torch.einsum("ngk,gkc->ngc", *energies).flatten(1).sqrt()[..., None, None]

    def weight_peak(reach: int | None) -> torch.Tensor:
        energies = by_group(squares(UPSTREAM).sum((2, 3)), 1), by_group(squares("x").amax((2, 3)), 1)
        return torch.einsum("ngk,ngc->gkc", *energies).flatten(0, 1).sqrt()[..., None, None]

    found = formula_references(formula, operands, ("x", "weight", "bias"))
    dense = case.stride == case.dilation == (1, 1)
    pixels = math.prod(side + 2 * padding for side, padding in zip(case.size, case.padding, strict=True))
    for name, channels, peak_norm in (
        (OUTPUT, case.group_channels, output_peak),
        ("dx", case.out_channels // case.groups, x_peak),
        ("dweight", case.batch * math.prod(case.out_size), weight_peak),
    ):
        if name in found:
            geometry = ConvGeometry(channels, case.filter_size, dense, pixels, functools.cache(peak_norm))
            found[name] = replace(found[name], geometry=geometry)
    return {name: replace(one, axes=AXES[name]) for name, one in found.items()}


def taps(case: ConvCase, x: torch.Tensor) -> Iterator[tuple[int, int, torch.Tensor]]:
    """For each filter position, the view [batch, groups, group channels, rows, columns] of x that it meets."""
    return ((row, column, window) for (row, column), window in _convolution(case).windows(zero_padded(case, x)))


def zero_padded(case: ConvCase, x: torch.Tensor, extra: int = 0) -> torch.Tensor:
    return _convolution(case).padded(x, extra)


def host_terms(inputs: ConvInputs) -> TermsOf:
    """The products and the bias of any one output, by plain indexing on the CPU."""
    return functools.partial(_terms, inputs.to(HOST))


def _terms(inputs: ConvInputs, index: Index) -> tuple[npt.NDArray[np.float64], float]:
    case, (sample, filter_, *position) = inputs.case, index
    first = filter_ // (case.out_channels // case.groups) * case.group_channels
    pixels, inside = [slice(first, first + case.group_channels)], [slice(None)]
    for axis, step in enumerate(case.dilation):
        start = position[axis] * case.stride[axis] - case.padding[axis]
        read = [tap for tap in range(case.filter_size[axis]) if 0 <= start + step * tap < case.size[axis]]
        pixels.append(slice(start + step * read[0], start + step * read[-1] + 1, step) if read else slice(0))
        inside.append(slice(read[0], read[-1] + 1) if read else slice(0))
    products = inputs.x[sample][*pixels].double() * inputs.weight[filter_][*inside].double()
    return products.numpy(), 0.0 if inputs.bias is None else float(inputs.bias[filter_])


def convolve(case: ConvCase, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return _convolution(case).forward(x, weight)


def _convolution(case: ConvCase) -> Convolution:
    return Convolution(case.x_shape, case.weight_shape, case.stride, case.padding, case.dilation, case.groups)


def _largest_nearby(case: ConvCase, energy: torch.Tensor, reach: int | None) -> torch.Tensor:
    """Return the largest value within `reach` pixels of each output's window, or within the image for None."""
    if reach is None:
        return energy.amax((2, 3), keepdim=True)
    energy = zero_padded(case, energy, reach)
    for axis in (0, 1):
        energy = energy.unfold(2 + axis, case.window[axis] + 2 * reach, case.stride[axis]).amax(-1)
    return energy
