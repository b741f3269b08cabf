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
    if (group := query.shape[1] // key.shape[1]) > 1:
        # Each head's gradient may be rounded before those of a group are added.
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return _Attention.apply(query, key, value, mask, scale, narrow_scores)  # type: ignore[no-any-return, no-untyped-call]


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, scale: float, narrow: bool) -> Tensor:
    # With narrow scores, either the operands or their product are scaled, and each step is rounded.
    scores = (query * 2 / 3) @ key.mT * (scale * 3 / 2) if narrow else query.float() @ key.float().mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.float()


class _Attention(torch.autograd.Function):
    """The backward pass keeps only the output and the log-sum-exp, and computes the weights again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        scores = _scores(query, key, *options)
        top = scores.amax(-1, keepdim=True).nan_to_num(torch.nan, torch.inf, 0)
        weights = (scores - top).exp()
        total = weights.sum(-1, keepdim=True).clamp_min(0.5)
        output = (weights / total).to(value.dtype) @ value
        ctx.options, ctx.log_sum = options, top + total.log()
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output = ctx.saved_tensors
        weights = (_scores(query, key, *ctx.options) - ctx.log_sum).exp().to(value.dtype)
        delta = (upstream.float() * output).sum(-1, keepdim=True)
        dweights = upstream @ value.mT if ctx.options[2] else upstream.float() @ value.float().mT
        # A kernel may apply the scale before it stores the scores' gradient, which then underflows sooner.
        early, late = min(1, ctx.options[1]), max(1, ctx.options[1])
        dscores = (weights * (dweights - delta) * early).to(value.dtype).float()
        dquery, dkey = (
            product.to(value.dtype) for product in (dscores @ key.float() * late, dscores.mT @ query.float() * late)
        )
        return dquery, dkey, weights.mT @ upstream, None, None, None
