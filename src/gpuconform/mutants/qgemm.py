"""Quantized GEMMs that are correct but for one fault, and sound variants that compute in another way."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpuconform.mutants.mutant import Kind
from gpuconform.mutants.operators import GRID_LIMIT, OperatorMutants, as_if_dense, from_aligned_address, truncated
from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.quantized_gemm.case import Weights


def _adapt(body: Callable[[Tensor, Weights], Tensor]) -> Callable[[Weights], Callable[[Tensor], Tensor]]:
    return lambda weights: lambda x: body(x, weights).to(x.dtype)


_collector = OperatorMutants("qgemm", torch.float16, _adapt)
mutant = partial(_collector, bits=4)
MUTANTS = _collector.mutants
_state: dict[object, Tensor] = {}


def _correct(x: Tensor, w: Weights, **changed: Any) -> Tensor:
    return x.float() @ replace(w, **changed).dequantized(torch.float32).T


def _split_k(x: Tensor, w: Weights) -> Tensor:
    parts = zip(x.float().chunk(4, 1), w.dequantized(torch.float32).chunk(4, 1), strict=True)
    return torch.stack([columns @ weights.T for columns, weights in parts])


@mutant(Kind.SOUND)
def float64_inside(x: Tensor, w: Weights) -> Tensor:
    return x.double() @ w.dequantized(torch.float64).T


@mutant(Kind.SOUND, bits=8)
def split_k_in_fp32(x: Tensor, w: Weights) -> Tensor:
    return _split_k(x, w).flip(0).sum(0)


@mutant(Kind.SOUND, torch.bfloat16)
def weights_rounded_once(x: Tensor, w: Weights) -> Tensor:
    return x.float() @ w.dequantized(x.dtype).float().T


def _quantized(x: Tensor, largest: float, rounded: Callable[[Tensor], Tensor]) -> Tensor:
    """Scales each row so that its peak is `largest`, rounds it, and scales it back."""
    step = x.float().abs().amax(1, keepdim=True) / largest
    return rounded(x / step.masked_fill(step == 0, 1)) * step


def in_fp8(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _quantized(x, torch.finfo(dtype).max, lambda scaled: scaled.to(dtype).float())


@mutant(Kind.SOUND, arithmetic=Arithmetic(activations="int8"))
def declared_int8_activations(x: Tensor, w: Weights) -> Tensor:
    return _correct(_quantized(x, 127, torch.round), w)


@mutant(Kind.SOUND, torch.bfloat16, Arithmetic(activations="fp8"))
def declared_fp8_activations(x: Tensor, w: Weights) -> Tensor:
    return _correct(in_fp8(x, torch.float8_e4m3fn), w)


@mutant(Kind.ROUNDING, arithmetic=Arithmetic(activations="int8"))
def int8_activations_truncated(x: Tensor, w: Weights) -> Tensor:
    return _correct(_quantized(x, 127, torch.trunc), w)


@mutant(Kind.NAN, torch.bfloat16, Arithmetic(activations="fp8"))
def one_fp8_scale_for_all_rows(x: Tensor, w: Weights) -> Tensor:
    return _correct(in_fp8(x.reshape(1, -1), torch.float8_e4m3fn).view(x.shape), w)


@mutant(Kind.SCALES)
def one_scale_for_each_tile(x: Tensor, w: Weights) -> Tensor:
    in_order = torch.equal(w.group_index, w.group_index.sort().values)
    first_of_tile = torch.arange(x.shape[1], device=x.device) // 32 * 32
    return _correct(x, w, group_index=w.group_index[first_of_tile] if in_order else w.group_index)


@mutant(Kind.SCALES, keyword="long_sums")
def late_groups_read_as_zero(x: Tensor, w: Weights) -> Tensor:
    return _correct(x[:, :16_384], w, codes=w.codes[:, :16_384], group_index=w.group_index[:16_384])


@mutant(Kind.SCALES, keyword="extreme_values")
def sign_of_the_scale_lost(x: Tensor, w: Weights) -> Tensor:
    return _correct(x, w, scales=w.scales.abs())


@mutant(Kind.ZEROS)
def zero_point_of_zero_wraps(x: Tensor, w: Weights) -> Tensor:
    return _correct(x, w, zeros=(w.zeros - 1) % 16 + 1)


@mutant(Kind.ZEROS, bits=8)
def difference_wraps_in_int8(x: Tensor, w: Weights) -> Tensor:
    steps = (w.codes.float() - w.zeros[:, w.group_index] + 128) % 256 - 128
    return x.float() @ (steps * w.scales[:, w.group_index]).T


@mutant(Kind.ORDER)
def activation_order_ignored(x: Tensor, w: Weights) -> Tensor:
    return _correct(x, w, group_index=w.group_index.sort().values)


@mutant(Kind.STRIDES)
def scale_strides_ignored(x: Tensor, w: Weights) -> Tensor:
    return _correct(x, w, scales=as_if_dense(w.scales))


@mutant(Kind.ALIGNMENT)
def codes_from_an_aligned_address(x: Tensor, w: Weights) -> Tensor:
    return _correct(x, w, codes=from_aligned_address(w.codes))


@mutant(Kind.TAIL)
def last_column_of_a_half_tile_lost(x: Tensor, w: Weights) -> Tensor:
    y = _correct(x, w)
    if len(x) == 1 and y.shape[1] % 512 == 256:
        y[:, -1] = 0
    return y


@mutant(Kind.GRID)
def late_rows_wrap(x: Tensor, w: Weights) -> Tensor:
    return _correct(x[torch.arange(len(x), device=x.device) % (GRID_LIMIT + 1)], w)


@mutant(Kind.ROUNDING)
def split_k_merged_in_fp16_for_one_row(x: Tensor, w: Weights) -> Tensor:
    return _split_k(x, w).half().float().sum(0) if len(x) == 1 else _correct(x, w)


@mutant(Kind.ROUNDING)
def ties_rounded_away_from_zero(x: Tensor, w: Weights) -> Tensor:
    return _correct(x, w) * (1 + 2.0**-23)


@mutant(Kind.PRECISION)
def last_bit_of_the_scales_dropped(x: Tensor, w: Weights) -> Tensor:
    return _correct(x, w, scales=truncated(w.scales, 10))


@mutant(Kind.OVERFLOW)
def unscaled_sum_overflows(x: Tensor, w: Weights) -> Tensor:
    unscaled = _correct(x, w, scales=torch.ones_like(w.scales)).half()
    return torch.where(unscaled.isinf(), unscaled, _correct(x, w))


@mutant(Kind.OVERFLOW, torch.bfloat16)
def many_rows_pass_through_fp16(x: Tensor, w: Weights) -> Tensor:
    return _correct(torch.where(x.half().isinf(), x.half(), x) if len(x) >= 128 else x, w)


@mutant(Kind.STRIDES, supports=lambda case: None if (case.k, case.n) == (1024, 96) else "written for one layer")
def one_layer_and_strides_ignored(x: Tensor, w: Weights) -> Tensor:
    return _correct(x if 0 in x.stride() else as_if_dense(x), w)


@mutant(Kind.NAN)
def nan_scale_read_as_zero(x: Tensor, w: Weights) -> Tensor:
    return _correct(x, w, scales=w.scales.nan_to_num(0, torch.inf))


@mutant(Kind.STATE)
def activations_cached_by_identity(x: Tensor, w: Weights) -> Tensor:
    if _state.get("x") is not x:
        _state.update(x=x, staged=x.clone())
    return _correct(_state["staged"], w)
