"""The gradients of a convolution in float64. Each is a sum of products too, so the same bounds apply."""

import math
from dataclasses import replace

import torch

from gpuconform.conv.case import ConvInputs
from gpuconform.conv.reference import AXES, convolve
from gpuconform.numerics.reference import Filtering, Reference


def gradient_references(inputs: ConvInputs, upstream: torch.Tensor, forward: Filtering) -> dict[str, Reference]:
    case, x, weight, upstream = inputs.case, inputs.x.double(), inputs.weight.double(), upstream.double()

    def pull_back(*operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves = [operand.clone().requires_grad_() for operand in operands[:2]]
        return torch.autograd.grad(convolve(case, *leaves), leaves, operands[2])

    def by_group(tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return torch.unflatten(tensor, axis, (case.groups, -1))

    def x_peak(reach: int | None) -> torch.Tensor:
        energies = by_group(upstream.square().amax((2, 3)), 1), by_group(weight.square().sum((2, 3)), 0)
        return torch.einsum("ngk,gkc->ngc", *energies).flatten(1).sqrt()[..., None, None]

    def weight_peak(reach: int | None) -> torch.Tensor:
        energies = by_group(upstream.square().sum((2, 3)), 1), by_group(x.square().amax((2, 3)), 1)
        return torch.einsum("ngk,ngc->gkc", *energies).flatten(0, 1).sqrt()[..., None, None]

    dx, dweight = pull_back(x, weight, upstream)
    dx_norm, dweight_norm = (squares.sqrt() for squares in pull_back(x.square(), weight.square(), upstream.square()))
    filters, pixels = case.out_channels // case.groups, case.batch * math.prod(case.out_size)
    references = {
        "x": Reference(
            dx,
            dx_norm,
            filters * math.prod(case.filter_size),
            ("sample", "channel", *AXES[2:]),
            min(weight.numel(), upstream.numel()),
            filtering=replace(forward, channels=filters, peak_norm=x_peak),
        ),
        "weight": Reference(
            dweight,
            dweight_norm,
            pixels,
            ("filter", "channel", *AXES[2:]),
            min(x.numel(), upstream.numel()),
            filtering=replace(forward, channels=pixels, peak_norm=weight_peak),
        ),
    }
    if inputs.bias is not None:
        total, norm = upstream.sum((0, 2, 3)), upstream.square().sum((0, 2, 3)).sqrt()
        references["bias"] = Reference(total, norm, pixels, ("filter",), upstream.numel())
    return references
