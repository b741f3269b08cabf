"""Convolution as a matrix product: each output pixel's window is copied into a column."""

import math
from pathlib import Path

import torch

from gpuconform.device.cuda import THREADS_PER_BLOCK, Source, blocks_for, read_source
from gpuconform.kernels.conv import product
from gpuconform.kernels.conv.product import Product, ProductPlan, pitch_of
from gpuconform.kernels.conv.spatial.filters_last import filters_last
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs
from gpuconform.operators.conv2d.reference import taps

CHANNELS, ROWS = 2, 3
"""A thread copies a window's pixels in this many channels and rows."""


def source() -> Source:
    return read_source(Path(__file__).with_suffix(".cu"), CHANNELS=CHANNELS, ROWS=ROWS)


def plans(case: ConvCase) -> list[ProductPlan]:
    """Lists the plans with the picked one first."""
    return list(product.plans(_product(case)))


def workspace_bytes(case: ConvCase, plan: ProductPlan | None = None) -> int:
    shape, plan = _product(case), plan or plans(case)[0]
    floats = math.prod(shape.a_shape) + math.prod(shape.b_shape) + plan.partial_floats(plan.work(shape))
    return floats * torch.float32.itemsize


def on_cuda(inputs: ConvInputs, plan: ProductPlan | None = None) -> torch.Tensor:
    case = inputs.case
    shape, x = _product(case), inputs.x
    filters, columns = filters_last(case, inputs.weight, shape.a_shape), x.new_empty(shape.b_shape)
    pieces = blocks_for(case.in_channels, CHANNELS) * blocks_for(case.filter_size[0], ROWS)
    blocks = blocks_for(pieces * shape.b_shape[2], THREADS_PER_BLOCK)
    arguments = x, columns, case.as_struct(), pitch_of(shape.columns)
    overhead(source().launch, "im2col", blocks, THREADS_PER_BLOCK, *arguments, overlap=True)
    y = x.new_empty(case.out_shape)
    (plan or plans(case)[0]).multiply(shape, filters, columns, inputs.bias, y)
    return y


def on_cpu(inputs: ConvInputs) -> torch.Tensor:
    case = inputs.case
    columns = overhead(lambda: torch.stack([view for _, _, view in taps(case, inputs.x)], dim=3))
    filters = inputs.weight.view(case.groups, -1, case.terms)
    y = convolution(torch.matmul, filters, columns.view(case.batch, case.groups, case.terms, -1)).view(case.out_shape)
    return overhead(inputs.add_bias, y) if case.bias else y


def _product(case: ConvCase) -> Product:
    return Product(case.groups, case.out_channels // case.groups, case.terms, case.batch, math.prod(case.out_size))
