"""Transposes the weights for the tiled fp32 kernels, which read neighbouring filters as vectors."""

from pathlib import Path

import torch

from gpuconform.device.cuda import Source, blocks_for, read_source
from gpuconform.kernels.conv.stages import overhead
from gpuconform.operators.conv2d.case import ConvCase

SIDE, THREADS = 32, 128


def source() -> Source:
    return read_source(Path(__file__).with_suffix(".cu"), SIDE=SIDE, THREADS=THREADS)


def filters_last(case: ConvCase, weight: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Returns the weights in `shape`, which is [blocks of filters, terms, filters of a block], padded with zeros."""
    (blocks, terms, width), transposed = shape, weight.new_empty(shape)
    squares = blocks * blocks_for(terms, SIDE) * blocks_for(width, SIDE)
    extents = case.out_channels // case.groups, case.terms, terms, width
    overhead(source().launch, "filters_last", squares, THREADS, weight, transposed, *extents, overlap=True)
    return transposed
