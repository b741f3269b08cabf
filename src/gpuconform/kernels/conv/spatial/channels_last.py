"""Copies an operand for the implicit GEMM: channels-last, with each group's channels padded to 16-byte vectors."""

import functools
import math
from pathlib import Path

import numpy as np
import torch

from gpuconform.device.cuda import THREADS_PER_BLOCK, Source, blocks_for, by_value, read_source
from gpuconform.kernels.conv.stages import overhead
from gpuconform.operators.conv2d.case import ConvCase

VECTOR, ELEMENT_BYTES = 8, 2


def source() -> Source:
    return read_source(Path(__file__).with_suffix(".cu"))


def padded_channels(case: ConvCase) -> int:
    return blocks_for(case.group_channels, VECTOR) * VECTOR


def to_channels_last(case: ConvCase, operand: torch.Tensor) -> torch.Tensor:
    """Returns x or the weight as [count, height, width, padded channels], with no copy if it is laid out so."""
    channels, padded, last = case.group_channels, padded_channels(case), operand.permute(0, 2, 3, 1)
    if channels == padded and last.is_contiguous() and last.data_ptr() % (VECTOR * ELEMENT_BYTES) == 0:
        return last
    count, height, width, groups = *last.shape[:3], last.shape[3] // channels
    vectors = last.new_empty(count, height, width, groups * padded)
    described = by_value(np.array([count, groups, channels, height, width, *operand.stride()], np.int64))
    blocks, per_sector = blocks_for(vectors.numel() // VECTOR, THREADS_PER_BLOCK), math.gcd(padded // VECTOR, 2)
    launch = functools.partial(source().launch, overlap=True)
    overhead(launch, "into_vectors", blocks, THREADS_PER_BLOCK, operand, vectors, described, per_sector)
    return vectors
