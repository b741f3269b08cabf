"""Convolution as batched filtering of rows through `torch.fft`, the way that signal-processing code does it."""

from typing import Any

import torch

from gpuconform.device.precision import fp32_precision
from gpuconform.operators.conv2d.case import ConvInputs
from gpuconform.operators.conv2d.reference import zero_padded


def filter_rows(*arguments: Any) -> torch.Tensor:
    """Every row is transformed whole, at whatever length it has, in one batch."""
    inputs = ConvInputs(*arguments)
    case = inputs.case
    x = zero_padded(case, inputs.x) if any(case.padding) else inputs.x
    taps = inputs.weight.new_zeros(*case.weight_shape[:3], case.window[1])
    taps[..., :: case.dilation[1]] = inputs.weight
    length = x.shape[-1]
    spectra = torch.fft.rfft(x).unflatten(1, (case.groups, -1))
    responses = torch.fft.rfft(taps, n=length).conj().unflatten(0, (case.groups, -1))
    windows = spectra.unfold(3, case.window[0], case.stride[0])[..., :: case.dilation[0]]
    with fp32_precision("ieee"):
        products = torch.einsum("ngcpfr,gkcrf->ngkpf", windows, responses).flatten(1, 2)
    rows: torch.Tensor = torch.fft.irfft(products, n=length)[..., :: case.stride[1]][..., : case.out_size[1]]
    return inputs.add_bias(rows.contiguous())
