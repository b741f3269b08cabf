"""The arithmetic of FlashAttention-2 and of torch's memory-efficient kernel, imitated on the CPU."""

import math

import torch

from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.subjects import Subject

TILE = 64
LOG2_E = math.log2(math.e)


def fused_subject(dtype, efficient=False):
    """The efficient kernel scales the scores before it masks them, and their gradient before it rounds it."""

    def attend(query, key, value, attn_mask, is_causal, scale, **_):
        key, value = (shared.repeat_interleave(query.shape[1] // shared.shape[1], 1) for shared in (key, value))
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril() if is_causal else attn_mask
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf)
        return _Fused.apply(query, key, value, mask, scale or query.shape[-1] ** -0.5, efficient)

    arithmetic = Arithmetic("3xtf32" if dtype == torch.float32 else "exact")
    return Subject("attention", "fused", attend, dtype, ("cpu",), arithmetic, differentiable=True)


def _truncated(values, bits):
    return (values.contiguous().view(torch.int64) & -(1 << 53 - bits)).view(torch.float64)


def _tensor_cores(a, b, total=0):
    """Each instruction truncates the sum. fp32 operands are split, and the product of the low parts is dropped."""
    pairs, depth = [(a.double(), b.double())], 16
    if a.dtype == torch.float32:
        high = [_truncated(t, 11) for t in pairs[0]]
        low = [
            _truncated((t - part).where((t - part).abs() >= 2.0**-126, 0), 11)
            for t, part in zip((a, b), high, strict=True)
        ]
        pairs, depth = [(low[0], high[1]), (high[0], low[1]), high], 8
    for first in range(0, a.shape[-1], depth):
        for left, right in pairs:
            total = _truncated(total + left[..., first : first + depth] @ right[..., first : first + depth, :], 24)
    return total.float()


def _scores(query, key, mask, scale, efficient):
    """Return the scores, and the part of the scale that is still to be applied."""
    products = _tensor_cores(query, key.mT)
    if mask is None:
        return (products * scale, 1.0) if efficient else (products, scale)
    return products * scale + mask, 1.0


def _exp(scores, scale, shift):
    """Return exp(scores × scale) over 2^shift. Results below the normal range are flushed."""
    result = (scores * (scale * LOG2_E) - shift).exp2()
    return result.where(~(result < 2.0**-126), 0)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, *options):
        scores, scale = _scores(query, key, *options)
        scores = scores.where(scores.isneginf(), scores.clamp_min(-(2.0**127)))
        top, total, output = torch.full_like(scores[..., :1], -torch.inf), 0, torch.zeros(())
        for tile, values in zip(scores.split(TILE, -1), value.split(TILE, -2), strict=True):
            before, top = top, torch.maximum(top, tile.amax(-1, keepdim=True))
            base = top.nan_to_num(torch.nan, neginf=0)
            rescale, weights = _exp(before - base, scale, 0), _exp(tile, scale, base * (scale * LOG2_E))
            total = total * rescale + weights.sum(-1, keepdim=True)
            output = _tensor_cores(weights.to(value.dtype), values, output * rescale)
        total = total.masked_fill(total == 0, 1)
        output = (output * total.reciprocal()).to(value.dtype)
        ctx.options, ctx.log_sum = options, base * scale + total.log()
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx, upstream):
        query, key, value, output = ctx.saved_tensors
        _, scale, efficient = ctx.options
        weights = _exp(*_scores(query, key, *ctx.options), ctx.log_sum * LOG2_E)
        delta = (upstream.float() * output).sum(-1, keepdim=True)
        early, late = (scale, 1) if efficient else (1, scale)
        dscores = (weights * (_tensor_cores(upstream, value.mT) - delta) * early).to(value.dtype)
        dquery, dkey = _tensor_cores(dscores, key) * late, _tensor_cores(dscores.mT, query) * late
        dvalue = _tensor_cores(weights.to(value.dtype).mT, upstream)
        return *(gradient.to(value.dtype) for gradient in (dquery, dkey, dvalue)), None, None, None
