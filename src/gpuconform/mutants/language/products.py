"""Batched, scaled and grouped matrix products that are correct but for one fault."""

import torch
from torch import Tensor

from gpuconform.mutants.mutant import Kind
from gpuconform.mutants.operators import FormulaMutants, truncated, with_gradient
from gpuconform.operators.language.products import grouped_gemm, matmul
from gpuconform.operators.language.scaled_products import (
    BLOCK,
    E4M3,
    Scaling,
    scaled_gemm,
    scaled_gemm_mxfp4,
    scaled_gemm_nvfp4,
)

FP32 = torch.float32

mutant = FormulaMutants()
MUTANTS = mutant.mutants


@mutant(matmul, Kind.PRECISION, "every_bit", FP32)
def undeclared_tf32(a: Tensor, b: Tensor) -> Tensor:
    return truncated(a, 11).bmm(truncated(b, 11))


@mutant(matmul, Kind.STRIDES, dtype=FP32)
def batch_stride_ignored(a: Tensor, b: Tensor) -> Tensor:
    """The strides within a matrix are followed. If those are dense, the next matrix is taken to come right after."""
    return a.bmm(b.as_strided(b.shape, (b[0].numel(), *b.stride()[1:])) if b[0].is_contiguous() else b)


@mutant(scaled_gemm, Kind.SCALES, "parameters_combine")
def tile_spans_two_scale_blocks(
    x: Tensor, weights: Tensor, x_scales: Tensor, weight_scales: Tensor, scaling: Scaling, out_dtype: torch.dtype
) -> Tensor:
    first = torch.arange(x_scales.shape[1], device=x.device) // 2 * 2
    return scaled_gemm(x, weights, x_scales[:, first], weight_scales[:, first], scaling, out_dtype)


@mutant(scaled_gemm, Kind.TAIL, case_stride=1)
def short_block_takes_the_scale_before(
    x: Tensor, weights: Tensor, x_scales: Tensor, weight_scales: Tensor, scaling: Scaling, out_dtype: torch.dtype
) -> Tensor:
    """The number of blocks along n is rounded down."""
    if scaling == "block" and len(weights) > BLOCK:
        rows = torch.arange(len(weight_scales), device=x.device)
        weight_scales = weight_scales[rows.clamp_max(len(weights) // BLOCK - 1)]
    return scaled_gemm(x, weights, x_scales, weight_scales, scaling, out_dtype)


@mutant(scaled_gemm_mxfp4, Kind.ORDER, "typical")
def nibbles_swapped(x: Tensor, codes: Tensor, exponents: Tensor) -> Tensor:
    return scaled_gemm_mxfp4(x, codes << 4 | codes >> 4, exponents)


@mutant(scaled_gemm_mxfp4, Kind.SCALES, "typical")
def exponent_bias_off_by_one(x: Tensor, codes: Tensor, exponents: Tensor) -> Tensor:
    return scaled_gemm_mxfp4(x, codes, exponents - 1)


@mutant(scaled_gemm_nvfp4, Kind.SCALES, "typical")
def groups_of_32(x: Tensor, codes: Tensor, scales: Tensor, tensor_scale: Tensor) -> Tensor:
    first = torch.arange(scales.shape[1], device=x.device) // 2 * 2
    return scaled_gemm_nvfp4(x, codes, scales.float()[:, first].to(E4M3), tensor_scale)


@mutant(scaled_gemm_nvfp4, Kind.PRECISION, "every_bit")
def tensor_scale_in_16_bits(x: Tensor, codes: Tensor, scales: Tensor, tensor_scale: Tensor) -> Tensor:
    return scaled_gemm_nvfp4(x, codes, scales, tensor_scale.to(x.dtype))


@mutant(grouped_gemm, Kind.DEGENERATE, dtype=FP32, differentiable=True)
def empty_experts_gradient_unwritten(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    busy = _has_tokens(ends)[:, None, None]
    return grouped_gemm(x, with_gradient(weights, lambda g: g.where(busy, torch.empty_like(g))), ends)


@mutant(grouped_gemm, Kind.DEGENERATE, dtype=FP32)
def empty_expert_shifts_the_rest(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The kernel steps to the next expert's weights only after an expert that has tokens."""
    return grouped_gemm(x, weights[(_has_tokens(ends).cumsum(0) - 1).clamp_min(0)], ends)


@mutant(grouped_gemm, Kind.TAIL, dtype=FP32)
def tile_spans_two_experts(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return grouped_gemm(x, weights, (-(-ends // 16) * 16).clamp_max(len(x)))


def _has_tokens(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1)) > 0
