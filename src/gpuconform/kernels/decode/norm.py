"""RMS norm and layer norm, in fp32 with one rounding."""

import numpy as np
import torch
from torch.nn import functional

from gpuconform.device.cuda import blocks_for, by_value
from gpuconform.kernels.decode.parameters import Norm
from gpuconform.kernels.decode.sources import source

MAX_WIDTH = 8192
ELEMENTS_PER_WARP = 256


def normalize(x: torch.Tensor, norm: Norm, epsilon: float) -> torch.Tensor:
    return (on_cuda if x.is_cuda else on_cpu)(x.contiguous(), norm, epsilon)


def on_cuda(x: torch.Tensor, norm: Norm, epsilon: float) -> torch.Tensor:
    (rows, width), y = x.shape, torch.empty_like(x)
    arguments = (x, norm.gain, norm.shift, y, width, by_value(np.array([epsilon], np.float32)))
    source("norm").launch("normalize", rows, 32 * blocks_for(width, ELEMENTS_PER_WARP), *arguments, overlap=True)
    return y


def on_cpu(x: torch.Tensor, norm: Norm, epsilon: float) -> torch.Tensor:
    if norm.shift is None:
        return functional.rms_norm(x.float(), x.shape[1:], norm.gain.float(), epsilon).half()
    return functional.layer_norm(x.float(), x.shape[1:], norm.gain.float(), norm.shift.float(), epsilon).half()
