"""Norms that are correct but for one fault."""

import torch
from torch import Tensor
from torch.nn import functional

from gpuconform.mutants.mutant import Kind
from gpuconform.mutants.operators import FormulaMutants, as_if_dense
from gpuconform.operators.language.norms import layer_norm, rms_norm

mutant = FormulaMutants()
MUTANTS = mutant.mutants


@mutant(rms_norm, Kind.STRIDES)
def row_stride_ignored(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(as_if_dense(x) if x.stride(1) == 1 else x, weight, eps)


@mutant(rms_norm, Kind.GRADIENT, "long_sums", differentiable=True)
def weight_gradient_summed_in_16_bits(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Each block of rows adds its part to a gradient that has the weight's dtype."""
    return torch.cat([rms_norm(rows, weight, eps) for rows in x.split(256)])


@mutant(rms_norm, Kind.TAIL, "long_sums")
def wide_row_measured_by_one_block(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    h = x.float()
    return (h * torch.rsqrt(h[:, :16_384].square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


@mutant(layer_norm, Kind.ROUNDING, "extreme_values", torch.float32)
def one_pass_variance(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    variance = (x.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0)
    return (x - mean) * torch.rsqrt(variance + eps) * weight + bias


@mutant(layer_norm, Kind.TAIL, dtype=torch.float32)
def padding_in_the_variance(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """The zeros that fill the last block are no longer zero once the mean is taken from them."""
    mean, width = x.mean(-1, keepdim=True), x.shape[1]
    variance = (functional.pad(x, (0, -width % 32)) - mean).square().sum(-1, keepdim=True) / width
    return (x - mean) * torch.rsqrt(variance + eps) * weight + bias
