"""Packed and paged attention that is correct but for one fault."""

import math

import torch
from torch import Tensor

from gpuconform.mutants.mutant import Kind
from gpuconform.mutants.operators import FormulaMutants
from gpuconform.operators.language.ragged_attention import (
    additive,
    paged_attention,
    varlen_attention,
    visible_keys,
)

Attended = tuple[Tensor, Tensor]
Window = int | None
Cap = float | None
COMBINED = "parameters_combine"

mutant = FormulaMutants()
MUTANTS = mutant.mutants


def _by_head(query: Tensor, shared: Tensor) -> Tensor:
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], 1).transpose(0, 1)


def _scores(query: Tensor, key: Tensor) -> Tensor:
    return query.float().transpose(0, 1) @ _by_head(query, key).mT * query.shape[-1] ** -0.5


def _capped(scores: Tensor, cap: Cap) -> Tensor:
    return cap * (scores / cap).tanh() if cap else scores


def _attended(query: Tensor, scores: Tensor, value: Tensor) -> Attended:
    output = scores.softmax(-1) @ _by_head(query, value)
    return output.transpose(0, 1).to(query.dtype), scores.detach().logsumexp(-1)


@mutant(varlen_attention, Kind.COMBINATION, COMBINED)
def window_one_key_too_wide(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, causal: bool, window: Window, cap: Cap
) -> Attended:
    return varlen_attention(query, key, value, starts, causal, window and window + 1, cap)


@mutant(varlen_attention, Kind.ORDER, COMBINED)
def cap_after_the_mask(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, causal: bool, window: Window, cap: Cap
) -> Attended:
    mask = additive(visible_keys(len(query), starts, causal, window))
    return _attended(query, _capped(_scores(query, key) + mask, cap), value)


@mutant(varlen_attention, Kind.GRADIENT, "typical", differentiable=True)
def cap_missing_in_the_gradient(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, causal: bool, window: Window, cap: Cap
) -> Attended:
    scores, mask = _scores(query, key), additive(visible_keys(len(query), starts, causal, window))
    return _attended(query, _capped(scores.detach(), cap) + (scores - scores.detach()) + mask, value)


@mutant(varlen_attention, Kind.COMBINATION, COMBINED)
def window_crosses_sequences(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, causal: bool, window: Window, cap: Cap
) -> Attended:
    """With a window, the first key is counted back from the query, and not held to the start of its sequence."""
    return varlen_attention(query, key, value, starts[:1] if window else starts, causal, window, cap)


@mutant(varlen_attention, Kind.LAYOUT, "typical")
def grouped_heads_interleaved(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, causal: bool, window: Window, cap: Cap
) -> Attended:
    key, value = (shared.repeat(1, query.shape[1] // shared.shape[1], 1) for shared in (key, value))
    return varlen_attention(query, key, value, starts, causal, window, cap)


@mutant(paged_attention, Kind.SCALES, "typical")
def log_sum_in_base_2(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor, window: Window, cap: Cap
) -> Attended:
    output, log_sum = paged_attention(query, keys, values, table, lengths, window, cap)
    return output, log_sum / math.log(2)


@mutant(paged_attention, Kind.TAIL, "typical")
def padding_of_a_page_in_the_softmax(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor, window: Window, cap: Cap
) -> Attended:
    """The unused slots of the last page are loaded as zeros, and their scores of zero are not masked."""
    output, log_sum = paged_attention(query, keys, values, table, lengths, window, cap)
    padded = torch.logaddexp(log_sum, (-lengths % keys.shape[1]).log()[:, None])
    return (output * (log_sum - padded).exp()[..., None]).to(query.dtype), padded


@mutant(paged_attention, Kind.NAN, "extreme_values")
def unused_slots_multiplied_by_zero(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor, window: Window, cap: Cap
) -> Attended:
    """The scores are masked, but the values of the last page are all loaded."""
    output, log_sum = paged_attention(query, keys, values, table, lengths, window, cap)
    last_pages = table.gather(1, (lengths[:, None].long() - 1) // keys.shape[1])[:, 0]
    nothing = (values[last_pages] * 0).sum(1)
    return output + nothing.repeat_interleave(query.shape[1] // keys.shape[2], 1), log_sum


@mutant(paged_attention, Kind.LAYOUT, "typical")
def pages_taken_as_contiguous(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor, window: Window, cap: Cap
) -> Attended:
    following = (table[:, :1] + torch.arange(table.shape[1], device=table.device)) % len(keys)
    return paged_attention(query, keys, values, following, lengths, window, cap)


@mutant(paged_attention, Kind.OFFSET, "past_the_grid")
def page_numbers_kept_in_16_bits(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor, window: Window, cap: Cap
) -> Attended:
    return paged_attention(query, keys, values, table & 0xFFFF, lengths, window, cap)
