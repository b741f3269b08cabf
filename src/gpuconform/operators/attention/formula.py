"""Attention as a formula that rounds wherever FlashAttention and its kind do.

docs/reference/workloads/attention.md explains each rounding.
"""

from typing import Any

import torch
from torch import Tensor


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, narrow_scores: bool
) -> Tensor:
    """A query that sees no key has an output of 0 and adds nothing to any gradient, as in torch."""
    return attention_with_log_sum(query, key, value, mask, scale, narrow_scores)[0]


def attention_with_log_sum(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    narrow_scores: bool = False,
    cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-sum-exp of each query's scores has no gradient. With a `cap`, a score s becomes cap × tanh(s / cap)."""
    (batch, heads, queries, _), group = query.shape, query.shape[1] // key.shape[1]
    # `bmm` on three axes is one step of the formula, where `@` on four is six.
    query, key, value = (operand.flatten(0, 1) for operand in (query, key, value))
    if group > 1:
        # Each head's gradient may be rounded before those of a group are added.
        key, value = key.repeat_interleave(group, 0), value.repeat_interleave(group, 0)
    if mask is not None:
        mask = mask.expand(batch, heads, queries, -1).flatten(0, 1) if mask.dim() > 2 else mask
        mask = ~mask if mask.dtype == torch.bool else mask
    output, log_sum = _Attention.apply(query, key, value, mask, scale, narrow_scores, cap)  # type: ignore[no-untyped-call]
    return output.view(batch, heads, queries, -1), log_sum.view(batch, heads, queries)


def _scores(query: Tensor, key_columns: Tensor, hidden: Tensor | None, scale: float, cap: float | None) -> Tensor:
    """The scores are computed in the dtype of the query. `hidden` marks the keys that are not seen, or is added."""
    if query.dtype != torch.float32:
        # Either both operands or their product are scaled. These factors stand for the roundings of each way.
        query, key_columns, scale = query * 0.75, key_columns * 0.75, scale / 0.75**2
    scores = query.bmm(key_columns) * scale
    scores = (scores / cap).tanh() * cap if cap else scores
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf) if hidden.dtype == torch.bool else scores + hidden
    return scores.float()


class _Attention(torch.autograd.Function):
    """The backward pass keeps only the output and the log-sum-exp, and computes the weights again."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        hidden: Tensor | None,
        scale: float,
        narrow: bool,
        cap: float | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.score_dtype = query.dtype if narrow else torch.float32
        ctx.scoring = query.to(ctx.score_dtype), key.to(ctx.score_dtype).mT, hidden, scale, cap
        scores = _scores(*ctx.scoring)
        top = scores.amax(-1, keepdim=True).nan_to_num(torch.nan, torch.inf, 0)
        weights = (scores - top).exp()
        total = weights.sum(-1, keepdim=True).clamp_min(0.5)
        output = (weights / total).to(value.dtype).float().bmm(value.float())
        ctx.scale, ctx.cap, ctx.log_sum = scale, cap, top + total.log()
        ctx.save_for_backward(query, key, value)
        # The backward pass reads a cast of its own, so that this rounding adds nothing to the output's budget.
        ctx.output = output.to(value.dtype, copy=True)
        ctx.mark_non_differentiable(log_sum := ctx.log_sum.clone())
        return output.to(value.dtype), log_sum

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        weights = ((scores := _scores(*ctx.scoring)) - ctx.log_sum).exp().to(value.dtype)
        delta = (upstream.float() * ctx.output).sum(-1, keepdim=True)
        dweights = upstream.to(ctx.score_dtype).bmm(value.to(ctx.score_dtype).mT)
        dscores = weights * (dweights - delta)
        dscores = dscores * (1 - (scores / ctx.cap).clamp_min(-1).square()) if ctx.cap else dscores
        # A kernel may apply the scale before or after it rounds these. They underflow sooner where they are smaller.
        if abs(ctx.scale) <= 1:
            dscores = (dscores * ctx.scale).to(value.dtype)
            dquery, dkey = dscores.bmm(key), dscores.mT.bmm(query)
        else:
            dscores = dscores.to(value.dtype).float()
            dquery, dkey = (
                (product * ctx.scale).to(value.dtype)
                for product in (dscores.bmm(key.float()), dscores.mT.bmm(query.float()))
            )
        return dquery, dkey, weights.mT.bmm(upstream), None, None, None, None
