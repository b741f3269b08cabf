"""The gradients of a convolution in float64. Each is a sum of products too, so the same bounds apply."""

import math
from dataclasses import replace

import torch

from gpuconform.numerics.bounds import error_scale
from gpuconform.numerics.dependence import SummedAxis, dependence_of
from gpuconform.numerics.reference import ConvGeometry, Reference
from gpuconform.operators.conv2d.case import ConvInputs
from gpuconform.operators.conv2d.reference import AXES, convolve


def gradient_references(inputs: ConvInputs, upstream: torch.Tensor, forward: ConvGeometry) -> dict[str, Reference]:
    case, x, weight, upstream = inputs.case, inputs.x.double(), inputs.weight.double(), upstream.double()
    x_squares, weight_squares, upstream_squares = (error_scale(operand).square() for operand in (x, weight, upstream))

    def pull_back(*operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves = [operand.clone().requires_grad_() for operand in operands[:2]]
        return torch.autograd.grad(convolve(case, *leaves), leaves, operands[2])

    def by_group(tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return torch.unflatten(tensor, axis, (case.groups, -1))

    def x_peak(reach: int | None) -> torch.Tensor:
        energies = by_group(upstream_squares.amax((2, 3)), 1), by_group(weight_squares.sum((2, 3)), 0)
        return torch.einsum("ngk,gkc->ngc", *energies).flatten(1).sqrt()[..., None, None]

    def weight_peak(reach: int | None) -> torch.Tensor:
        energies = by_group(upstream_squares.sum((2, 3)), 1), by_group(x_squares.amax((2, 3)), 1)
        return torch.einsum("ngk,ngc->gkc", *energies).flatten(0, 1).sqrt()[..., None, None]

    dx, dweight = pull_back(x, weight, upstream)
    dx_norm, dweight_norm = (squares.sqrt() for squares in pull_back(x_squares, weight_squares, upstream_squares))
    filters, pixels = case.out_channels // case.groups, case.batch * math.prod(case.out_size)
    over_taps = [SummedAxis(filters, 1, 0), *(SummedAxis(n, axis, axis) for axis, n in enumerate(case.filter_size, 2))]
    over_pixels = [SummedAxis(case.out_shape[axis], axis, axis) for axis in (0, 2, 3)]
    references = {
        "x": Reference(
            dx,
            dx_norm,
            filters * math.prod(case.filter_size),
            ("sample", "channel", *AXES[2:]),
            min(weight.numel(), upstream.numel()),
            geometry=replace(forward, channels=filters, peak_norm=x_peak),
            dependence=dependence_of(upstream, weight, over_taps, dx_norm),
        ),
        "weight": Reference(
            dweight,
            dweight_norm,
            pixels,
            ("filter", "channel", *AXES[2:]),
            min(x.numel(), upstream.numel()),
            geometry=replace(forward, channels=pixels, peak_norm=weight_peak),
            dependence=dependence_of(upstream, x, over_pixels, dweight_norm),
        ),
    }
    if inputs.bias is not None:
        total, norm = upstream.sum((0, 2, 3)), upstream.square().sum((0, 2, 3)).sqrt()
        # The other factor is 1. The magnitudes stand in for it: they have one sign, and repeat where the terms do.
        dependence = dependence_of(upstream, upstream.abs(), over_pixels, norm)
        references["bias"] = Reference(total, norm, pixels, ("filter",), upstream.numel(), dependence=dependence)
    return references
