"""Norms over the last axis, with fp32 statistics and one rounding."""

import torch
from torch import Tensor

from gpuconform.operators.decorators import operator


@operator(x="rows width", weight="width", eps=[1e-6, 1e-2])
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    h = x.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


@operator(x="rows width", weight="width", bias="width", eps=[1e-5, 1e-2])
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    h = x.float()
    centred = h - h.mean(-1, keepdim=True)
    return (centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps) * weight + bias).to(x.dtype)
