"""Direct convolution: every output is a running sum of products, with no workspace."""

import math
from pathlib import Path

import torch

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.kernels.conv.stages import convolution
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs
from gpuconform.operators.conv2d.reference import taps

THREADS, PIXELS, FILTERS = 128, 2, 16


def source() -> Source:
    return read_source(Path(__file__).with_suffix(".cu"), THREADS=THREADS, PIXELS=PIXELS, FILTERS=FILTERS)


def workspace_bytes(case: ConvCase) -> int:
    return 0


def on_cuda(inputs: ConvInputs) -> torch.Tensor:
    case = inputs.case
    y = inputs.x.new_empty(case.out_shape)
    pixel_blocks = blocks_for(case.batch * math.prod(case.out_size), THREADS * PIXELS)
    filter_blocks = case.groups * blocks_for(case.out_channels // case.groups, FILTERS)
    arguments = inputs.x, inputs.weight, inputs.bias, y, case.as_struct()
    convolution(source().launch, "direct", pixel_blocks * filter_blocks, THREADS, *arguments)
    return y


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    return convolution(_running_sums, inputs)


def _running_sums(inputs: ConvInputs) -> torch.Tensor:
    case = inputs.case
    filters = inputs.weight.unflatten(0, (case.groups, -1))
    y = inputs.x.new_zeros(case.batch, *filters.shape[:2], math.prod(case.out_size))
    for row, column, view in taps(case, inputs.x):
        for pixels, weights in zip(view.flatten(-2).split(1, 2), filters[..., row, column].split(1, 2), strict=True):
            y.addcmul_(pixels, weights)
    return inputs.add_bias(y.view(case.out_shape))
