"""Attention that is correct but for one fault, and sound variants that compute in another way."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuconform.mutants.mutant import Kind
from gpuconform.mutants.operators import GRID_LIMIT, OperatorMutants, as_if_dense, truncated
from gpuconform.numerics.arithmetic import Arithmetic

FP16, BF16 = torch.float16, torch.bfloat16
LOWEST = torch.finfo(torch.float32).min


class AttentionInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    enable_gqa: bool

    def by_head(self, shared: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return shared.to(dtype).repeat_interleave(self.query.shape[1] // shared.shape[1], 1)

    def products(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.query.to(dtype) @ self.by_head(self.key, dtype).mT

    def scores(self, products: Tensor | None = None, masked: float = -torch.inf) -> Tensor:
        scores = (self.products() if products is None else products) * (self.scale or self.query.shape[-1] ** -0.5)
        mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril() if self.is_causal else self.attn_mask
        if mask is None:
            return scores
        return scores + (torch.where(mask, 0, masked) if mask.dtype == torch.bool else mask)


def _adapt(body: Callable[[AttentionInputs], Tensor]) -> Callable[..., Tensor]:
    return lambda *arguments, **keywords: body(AttentionInputs(*arguments, **keywords)).to(arguments[0].dtype)


mutant = OperatorMutants("attention", torch.float32, _adapt, cpu_stride=8)
MUTANTS = mutant.mutants


def _correct(i: AttentionInputs, scores: Tensor | None = None, **changed: Any) -> Tensor:
    i = i._replace(**changed)
    scores = i.scores() if scores is None else scores
    fully_masked = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(fully_masked, 0).softmax(-1).masked_fill(fully_masked, 0)
    return weights @ i.by_head(i.value, weights.dtype)


def _online(i: AttentionInputs, first_maximum: float = LOWEST, stored: torch.dtype = torch.float32) -> Tensor:
    """Keeps a running maximum and running sums over tiles of keys, as FlashAttention does."""
    scores = i.scores()
    maximum, total, output = (torch.full_like(scores[..., :1], start) for start in (first_maximum, 0, 0))
    for tile, values in zip(scores.split(128, -1), i.by_head(i.value).split(128, -2), strict=True):
        before, maximum = maximum, torch.maximum(maximum, tile.amax(-1, keepdim=True))
        rescale, weights = (before - maximum).exp(), (tile - maximum).exp()
        total, output = (
            total * rescale + weights.sum(-1, keepdim=True),
            output * rescale + weights.to(stored).float() @ values,
        )
    return output / total.masked_fill(total == 0, 1)


@mutant(Kind.SOUND, FP16, differentiable=True)
def float64_inside(i: AttentionInputs) -> Tensor:
    return _correct(i, i.scores(i.products(torch.float64)))


@mutant(Kind.SOUND, BF16)
def online_softmax(i: AttentionInputs) -> Tensor:
    return _online(i, stored=BF16)


def _in_16_bits(i: AttentionInputs) -> Tensor:
    """Rounds the products, the scaled and the masked scores and the weights, as a model in eager torch does."""
    dtype = i.query.dtype
    scores = i.scores(i.products().to(dtype)).to(dtype).float()
    fully_masked = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(fully_masked, 0).softmax(-1).masked_fill(fully_masked, 0)
    return weights.to(dtype).float() @ i.by_head(i.value)


def _bottom_right(i: AttentionInputs, hidden: int = 0) -> Tensor:
    """The last query sees all keys but the last `hidden`."""
    if not i.is_causal:
        return _correct(i)
    queries, keys = i.query.shape[2], i.key.shape[2]
    mask = torch.ones(queries, keys, dtype=torch.bool, device=i.query.device).tril(keys - queries - hidden)
    return _correct(i, is_causal=False, attn_mask=mask)


@mutant(Kind.SOUND, FP16, Arithmetic(scores="16-bit"), strength=2)
def declared_16_bit_scores(i: AttentionInputs) -> Tensor:
    return _in_16_bits(i)


@mutant(Kind.PRECISION, FP16, Arithmetic(scores="16-bit"))
def fp16_scores_pass_through_bf16(i: AttentionInputs) -> Tensor:
    return _correct(i, i.scores().bfloat16().float())


@mutant(Kind.SOUND, BF16, causal="bottom-right", strength=2)
def declared_bottom_right(i: AttentionInputs) -> Tensor:
    return _bottom_right(i)


@mutant(Kind.COMBINATION, BF16, causal="bottom-right")
def bottom_right_hides_the_newest_key(i: AttentionInputs) -> Tensor:
    return _bottom_right(i, hidden=int(i.query.shape[2] < i.key.shape[2]))


@mutant(Kind.PRECISION)
def coarse_exponential(i: AttentionInputs) -> Tensor:
    """Its error is at most 2^-14, as that of a cubic polynomial which is meant for 16-bit weights."""
    scores = i.scores()
    return _correct(i, scores + (scores.nan_to_num(0, 0, 0) * 9).sin() * 2.0**-14)


@mutant(Kind.OVERFLOW)
def running_maximum_starts_at_zero(i: AttentionInputs) -> Tensor:
    return _online(i, first_maximum=0)


@mutant(Kind.OVERFLOW, BF16)
def running_maximum_has_a_floor(i: AttentionInputs) -> Tensor:
    return _online(i, first_maximum=-1e30)


@mutant(Kind.OVERFLOW, FP16)
def products_overflow_before_the_scale(i: AttentionInputs) -> Tensor:
    products = i.products()
    return _correct(i, i.scores(torch.where(products.half().isinf(), products.half(), products)))


@mutant(Kind.OVERFLOW, BF16)
def mask_overflows_in_base_2(i: AttentionInputs) -> Tensor:
    if i.attn_mask is None or i.attn_mask.dtype == torch.bool:
        return _correct(i)
    return _correct(i, attn_mask=i.attn_mask.masked_fill((i.attn_mask.float() * 1.44).isinf(), -torch.inf))


@mutant(Kind.COMBINATION, keyword="extreme_values")
def mask_is_only_a_penalty(i: AttentionInputs) -> Tensor:
    return _correct(i, i.scores(masked=-1e4))


@mutant(Kind.COMBINATION)
def causal_mask_aligned_to_the_last_key(i: AttentionInputs) -> Tensor:
    if not i.is_causal or (ahead := i.key.shape[2] - i.query.shape[2]) <= 0:
        return _correct(i)
    return _correct(i, is_causal=False, attn_mask=torch.ones_like(i.products()[0, 0], dtype=torch.bool).tril(ahead))


@mutant(Kind.COMBINATION)
def grouped_heads_dealt_in_turn(i: AttentionInputs) -> Tensor:
    return _correct(i, value=i.value.repeat(1, i.query.shape[1] // i.value.shape[1], 1, 1))


@mutant(Kind.STRIDES)
def mask_strides_ignored(i: AttentionInputs) -> Tensor:
    return _correct(i, attn_mask=None if i.attn_mask is None else as_if_dense(i.attn_mask))


@mutant(Kind.STRIDES, BF16)
def shared_heads_read_one_row_of_the_mask(i: AttentionInputs) -> Tensor:
    scores, shared = i.scores(), i.key.stride(1) == i.value.stride(1) == 0
    if shared and i.attn_mask is not None and i.query.shape[2] % 64 == 1:
        scores[:, 1:, -1] = i._replace(attn_mask=i.attn_mask[..., :1, :]).scores()[:, 1:, -1]
    return _correct(i, scores)


@mutant(Kind.DEGENERATE, BF16)
def query_that_sees_no_key_left_unwritten(i: AttentionInputs) -> Tensor:
    output = _correct(i)
    return torch.where(i.scores().isneginf().all(-1, keepdim=True), torch.empty_like(output), output)


@mutant(Kind.DEGENERATE)
def mask_skipped_for_one_key(i: AttentionInputs) -> Tensor:
    return _correct(i, attn_mask=None if i.key.shape[2] == 1 else i.attn_mask)


@mutant(Kind.TAIL, BF16)
def lone_last_key_lost(i: AttentionInputs) -> Tensor:
    scores = i.scores()
    if scores.shape[-1] > 128 and scores.shape[-1] % 128 == 1 and i.attn_mask is None:
        scores[..., -1] = -torch.inf
    return _correct(i, scores)


@mutant(Kind.GRID)
def late_heads_lost(i: AttentionInputs) -> Tensor:
    output = _correct(i)
    output[:, GRID_LIMIT:] = 0
    return output


@mutant(Kind.GRID)
def late_rows_of_the_mask_wrap(i: AttentionInputs) -> Tensor:
    if i.attn_mask is None:
        return _correct(i)
    rows = torch.arange(i.attn_mask.shape[-2], device=i.query.device) % (GRID_LIMIT + 1)
    return _correct(i, attn_mask=i.attn_mask[..., rows, :])


@mutant(Kind.GRID)
def late_samples_not_causal(i: AttentionInputs) -> Tensor:
    return _correct(i, is_causal=i.is_causal and len(i.query) <= GRID_LIMIT)


@mutant(Kind.PRECISION)
def values_in_tf32(i: AttentionInputs) -> Tensor:
    return _correct(i, value=truncated(i.value, 11))


@mutant(Kind.ROUNDING, BF16)
def scores_stored_in_bf16(i: AttentionInputs) -> Tensor:
    return _correct(i, i.scores().bfloat16().float())


@mutant(Kind.NAN)
def nan_scores_masked(i: AttentionInputs) -> Tensor:
    return _correct(i, i.scores().nan_to_num(-1e30, torch.inf, -torch.inf))


@mutant(Kind.GRADIENT, BF16, differentiable=True)
def key_gradient_misses_the_last_query(i: AttentionInputs) -> Tensor:
    cut = i._replace(key=i.key.detach()).products()
    return _correct(i, i.scores(torch.cat((i.products()[:, :, :-1], cut[:, :, -1:]), 2)))


@mutant(Kind.GRADIENT, BF16, differentiable=True, keyword="extreme_values")
def small_gradient_of_one_query_flushed(i: AttentionInputs) -> Tensor:
    output = _correct(i)
    if output.requires_grad and i.query.shape[2] == 1:
        output.register_hook(lambda upstream: upstream * (upstream.abs() > 2.0**-40))
    return output
