"""Convolution as a matrix product: each output pixel's window is copied into a column."""

import math
from pathlib import Path

import torch

from gpuconform.device.cuda import Source, read_source
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs
from gpuconform.operators.conv2d.reference import taps


def source() -> Source:
    return read_source(Path(__file__).with_suffix(".cu"))


def workspace_bytes(case: ConvCase) -> int:
    columns = case.batch * case.groups * case.terms * math.prod(case.out_size)
    # No single stride runs over both samples and groups, so torch repeats the filters for each sample.
    filters = case.batch * math.prod(case.weight_shape) if min(case.batch, case.groups) > 1 else 0
    return (columns + filters) * torch.float32.itemsize


def on_cuda(inputs: ConvInputs) -> torch.Tensor:
    case = inputs.case
    columns = inputs.x.new_empty(case.batch, case.in_channels, math.prod(case.filter_size), *case.out_size)
    overhead(source().launch_each, "im2col", columns[:, :, 0].numel(), inputs.x, columns, case.as_struct())
    return _multiply(inputs, columns)


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    return _multiply(inputs, overhead(_unroll, inputs))


def _unroll(inputs: ConvInputs) -> torch.Tensor:
    return torch.stack([view for _, _, view in taps(inputs.case, inputs.x)], dim=3)


def _multiply(inputs: ConvInputs, columns: torch.Tensor) -> torch.Tensor:
    case = inputs.case
    filters = inputs.weight.view(case.groups, -1, case.terms)
    y = convolution(torch.matmul, filters, columns.view(case.batch, case.groups, case.terms, -1)).view(case.out_shape)
    return overhead(inputs.add_bias, y) if case.bias else y
