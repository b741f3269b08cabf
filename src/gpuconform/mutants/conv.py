"""Convolutions that are correct but for one fault, and sound variants that compute in another way."""

import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpuconform.mutants.mutant import Kind
from gpuconform.mutants.operators import (
    GRID_LIMIT,
    OperatorMutants,
    as_if_dense,
    from_aligned_address,
    nudged,
    truncated,
)
from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.conv2d.case import ConvInputs
from gpuconform.operators.conv2d.reference import convolve, taps

FP16 = torch.float16


def _adapt(body: Callable[[ConvInputs], Tensor]) -> Callable[..., Tensor]:
    return lambda *arguments: body(ConvInputs(*arguments)).to(arguments[0].dtype)


mutant = OperatorMutants("conv", torch.float32, _adapt)
MUTANTS = mutant.mutants
_calls = itertools.count(1)
_state: dict[object, Any] = {}


def _correct(i: ConvInputs, dtype: torch.dtype = torch.float32, **changed: Any) -> Tensor:
    i = i._replace(**changed)
    y = convolve(i.case, i.x.to(dtype), i.weight.to(dtype))
    return y if i.bias is None else y + i.bias[:, None, None]


def _split_k(i: ConvInputs) -> list[Tensor]:
    """Returns the sums over each half of the channels. The first holds the bias."""
    if i.case.group_channels == 1:
        return [_correct(i)]
    halves = zip(torch.unflatten(i.x, 1, (i.groups, -1)).chunk(2, 2), i.weight.chunk(2, 1), (i.bias, None), strict=True)
    return [_correct(i, x=x.flatten(1, 2), weight=weight, bias=bias) for x, weight, bias in halves]


@mutant(Kind.SOUND)
def float64_inside(i: ConvInputs) -> Tensor:
    return _correct(i, torch.float64)


@mutant(Kind.SOUND, FP16)
def split_k_in_fp32(i: ConvInputs) -> Tensor:
    return torch.stack(_split_k(i)).sum(0)


@mutant(Kind.SOUND, arithmetic=Arithmetic(repeats_bitwise=False))
def taps_in_any_order(i: ConvInputs) -> Tensor:
    filters, views = torch.unflatten(i.weight, 0, (i.groups, -1)), list(taps(i.case, i.x))
    y = i.add_bias(i.x.new_zeros(i.case.out_shape))
    for row, column, view in random.Random(next(_calls)).sample(views, len(views)):
        y += (filters[..., row, column] @ view.flatten(-2)).view(y.shape)
    return y


@mutant(Kind.SOUND, arithmetic=Arithmetic(operands="tf32"))
def declared_tf32(i: ConvInputs) -> Tensor:
    return _correct(i, x=truncated(i.x, 11), weight=truncated(i.weight, 11))


@mutant(Kind.GRID)
def late_samples_lost(i: ConvInputs) -> Tensor:
    y = _correct(i)
    y[GRID_LIMIT:] = 0
    return y


@mutant(Kind.GRID)
def late_columns_lost(i: ConvInputs) -> Tensor:
    y = _correct(i)
    y[..., GRID_LIMIT:] = 0
    return y


@mutant(Kind.DEGENERATE)
def bias_lost_for_a_single_output(i: ConvInputs) -> Tensor:
    return _correct(i, bias=None if i.case.out_shape[1:] == (1, 1, 1) else i.bias)


@mutant(Kind.TAIL)
def lone_last_row_repeated(i: ConvInputs) -> Tensor:
    y = _correct(i)
    if y.shape[2] > 64 and y.shape[2] % 64 == 1:
        y[:, :, -1] = y[:, :, -2]
    return y


@mutant(Kind.TAIL)
def last_channel_of_a_short_tile_lost(i: ConvInputs) -> Tensor:
    short = i.case.group_channels % 128 == 127
    return _correct(i, weight=functional.pad(i.weight[:, :-1], (0, 0, 0, 0, 0, 1)) if short else i.weight)


@mutant(Kind.STRIDES)
def x_strides_ignored(i: ConvInputs) -> Tensor:
    return _correct(i, x=as_if_dense(i.x))


@mutant(Kind.STRIDES)
def channels_last_weight_misread(i: ConvInputs) -> Tensor:
    return _correct(i, weight=as_if_dense(i.weight) if i.weight.stride(1) == 1 else i.weight)


@mutant(Kind.STRIDES)
def bias_stride_ignored(i: ConvInputs) -> Tensor:
    return _correct(i, bias=None if i.bias is None else as_if_dense(i.bias))


@mutant(Kind.STRIDES)
def two_views_misread_in_a_tail(i: ConvInputs) -> Tensor:
    both = not (i.x.is_contiguous() or i.weight.is_contiguous())
    return _correct(i, x=i.x.flip(3) if both and i.case.out_size[1] % 32 == 1 and i.stride[0] > 1 else i.x)


@mutant(Kind.STRIDES)
def groups_lost_when_all_is_channels_last(i: ConvInputs) -> Tensor:
    last = all(t.is_contiguous(memory_format=torch.channels_last) and not t.is_contiguous() for t in (i.x, i.weight))
    return _correct(i, x=i.x.roll(i.case.group_channels, 1) if last else i.x)


@mutant(Kind.ALIGNMENT)
def address_rounded_down(i: ConvInputs) -> Tensor:
    return _correct(i, x=from_aligned_address(i.x))


@mutant(Kind.COMBINATION)
def dilation_lost_with_stride(i: ConvInputs) -> Tensor:
    rows = i.case.out_size[0]
    return _correct(i, dilation=(1, i.dilation[1]) if i.stride[0] > 1 else i.dilation)[:, :, :rows]


@mutant(Kind.COMBINATION)
def depth_multiplier_interleaved(i: ConvInputs) -> Tensor:
    y = _correct(i)
    return torch.unflatten(y, 1, (-1, i.groups)).transpose(1, 2).flatten(1, 2) if i.case.group_channels == 1 else y


@mutant(Kind.COMBINATION)
def bias_lost_beyond_the_image(i: ConvInputs) -> Tensor:
    y = _correct(i)
    if i.padding[1] >= i.case.window[1]:
        y[..., 0] = 0
    return y


@mutant(Kind.MEMORY)
def fresh_output_times_zero(i: ConvInputs) -> Tensor:
    return _correct(i) + 0 * i.x.new_empty(i.case.out_shape)


@mutant(Kind.MEMORY)
def operand_used_as_workspace(i: ConvInputs) -> Tensor:
    y = _correct(i)
    i.x[-1, -1, -1, -1] = 0
    return y


@mutant(Kind.RACE)
def last_bit_off_now_and_then(i: ConvInputs) -> Tensor:
    _state["calls"] = _state.get("calls", 0) + 1 if _state.get("x") is i.x else 0
    _state["x"] = i.x
    return nudged(_correct(i)) if _state["calls"] % 97 == 96 else _correct(i)


@mutant(Kind.STATE)
def weight_cached_by_identity(i: ConvInputs) -> Tensor:
    if _state.get("weight") is not i.weight:
        _state.update(weight=i.weight, transformed=i.weight.clone())
    return _correct(i, weight=_state["transformed"])


@mutant(Kind.STATE)
def plan_keyed_by_shapes_alone(i: ConvInputs) -> Tensor:
    padding, dilation = _state.setdefault((i.x.shape, i.weight.shape, i.stride, i.case.out_shape), i[4:6])
    return _correct(i, padding=padding, dilation=dilation)


@mutant(Kind.STATE)
def output_reused(i: ConvInputs) -> Tensor:
    y = _correct(i)
    output: Tensor = _state.setdefault(y.shape, y)
    return output.copy_(y)


@mutant(Kind.STATE, differentiable=True)
def saved_input_overwritten_by_the_next_call(i: ConvInputs) -> Tensor:
    workspace = _state.setdefault(("saved", i.x.shape), torch.empty_like(i.x, memory_format=torch.contiguous_format))
    workspace.data.copy_(i.x.detach())
    y = _correct(i, weight=i.weight.detach())
    if not i.weight.requires_grad:
        return y
    # torch's own convolution saves its input without a copy, and gives the gradient of the weight here.
    from_workspace = functional.conv2d(workspace, i.weight, None, *i[3:])
    return y + (from_workspace - from_workspace.detach())


@mutant(Kind.PRECISION)
def tf32_for_pointwise_filters(i: ConvInputs) -> Tensor:
    return _correct(i, weight=truncated(i.weight, 11) if i.case.filter_size == (1, 1) else i.weight)


@mutant(Kind.PRECISION)
def two_low_bits_of_x_dropped(i: ConvInputs) -> Tensor:
    return _correct(i, x=truncated(i.x, 22))


@mutant(Kind.PRECISION, FP16)
def subnormals_flushed(i: ConvInputs) -> Tensor:
    return _correct(i, x=i.x * (i.x.abs() >= 2.0**-14))


@mutant(Kind.ROUNDING, FP16, keyword="extreme_values or long_sums")
def long_sums_merged_in_fp16(i: ConvInputs) -> Tensor:
    return torch.stack(_split_k(i)).half().float().sum(0) if i.case.terms > 2048 else _correct(i)


@mutant(Kind.ROUNDING, FP16)
def output_truncated(i: ConvInputs) -> Tensor:
    return truncated(_correct(i), 11)


@mutant(Kind.OVERFLOW, FP16)
def partial_sums_saturate(i: ConvInputs) -> Tensor:
    parts = torch.stack(_split_k(i))
    return torch.where(parts.half().isinf(), parts.half(), parts).sum(0)


@mutant(Kind.OVERFLOW, FP16)
def sums_of_neighbours_overflow(i: ConvInputs) -> Tensor:
    """Overflows where Winograd's transform of the input would, so only under a 3x3 filter."""
    overflows = (i.x[..., 1:] + i.x[..., :-1]).isinf().any() and i.x.isfinite().all()
    return _correct(i) * (torch.inf if overflows and i.case.filter_size == (3, 3) else 1)


@mutant(Kind.STREAM, backend="cuda")
def launched_on_the_default_stream(i: ConvInputs) -> Tensor:
    capturing = torch.cuda.is_current_stream_capturing()
    with torch.cuda.stream(None if capturing else torch.cuda.default_stream()):
        return _correct(i)


@mutant(Kind.STREAM, backend="cuda")
def weight_prepared_outside_the_graph(i: ConvInputs) -> Tensor:
    if not torch.cuda.is_current_stream_capturing():
        _state["prepared"] = i.weight.clone()
    return _correct(i, weight=_state["prepared"])


@mutant(Kind.SOUND, backend="cuda")
def joins_a_stream_of_its_own(i: ConvInputs) -> Tensor:
    callers, own = torch.cuda.current_stream(), _state.setdefault("stream", torch.cuda.Stream())
    own.wait_stream(callers)
    with torch.cuda.stream(own):
        y = _correct(i)
    callers.wait_stream(own)
    return y.clone()


@mutant(Kind.SOUND, backend="cuda")
def waits_for_the_device(i: ConvInputs) -> Tensor:
    """It cannot be captured in a graph, which is no fault."""
    torch.cuda.current_stream().synchronize()
    return _correct(i)


@mutant(Kind.NAN)
def nan_read_as_zero(i: ConvInputs) -> Tensor:
    return _correct(i, x=i.x.nan_to_num(0, torch.inf))


@mutant(Kind.NAN)
def nan_spreads_along_the_row(i: ConvInputs) -> Tensor:
    return _correct(i, x=i.x + 0 * i.x.sum(-1, keepdim=True))


@mutant(Kind.NAN)
def neighbouring_sample_leaks(i: ConvInputs) -> Tensor:
    y = _correct(i)
    return y + truncated(y.roll(1, 0).nan_to_num(0, 0, 0), 1) * 2.0**-32 * (y != y.round())


@mutant(Kind.GRADIENT, differentiable=True)
def weight_gradient_misses_the_last_sample(i: ConvInputs) -> Tensor:
    if len(i.x) == 1:
        return _correct(i)
    return torch.cat((_correct(i, x=i.x[:-1]), _correct(i, x=i.x[-1:], weight=i.weight.detach())))
