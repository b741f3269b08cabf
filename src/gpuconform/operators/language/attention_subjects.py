"""Registers torch's varlen attention and flex attention, for packed and for paged sequences."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpuconform.operators.language.ragged_attention import (
    additive,
    gathered,
    paged_attention,
    varlen_attention,
    visible_keys,
)
from gpuconform.operators.language.subjects import BF16, FP16, FP32, compiled, require_capability

Attended = tuple[Tensor, Tensor]
FLEX_BLOCK = 128


def _why_not_capped(case: Any) -> str | None:
    return "it has no soft cap" if case.cap else None


def _varlen(
    query: Tensor, key: Tensor, value: Tensor, starts: Attended, longest: tuple[int, int], window: tuple[int, int]
) -> Attended:
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    require_capability(query, (8, 0), "varlen attention")
    # torch 2.11 takes grouped heads without being asked to, and has no such keyword.
    grouped: dict[str, Any] = dict.fromkeys(inspect.signature(varlen_attn).parameters.keys() & {"enable_gqa"}, True)
    output, log_sum = varlen_attn(
        query, key, value, *starts, *longest, return_aux=AuxRequest(lse=True), window_size=window, **grouped
    )
    return output, log_sum.detach()


@varlen_attention.subject(
    "varlen", dtypes=[BF16, FP16], devices=["cuda"], differentiable=True, supports=_why_not_capped
)
def _packed(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, causal: bool, window: int | None, cap: None
) -> Attended:
    # Told that the longest sequence has one token, FlashAttention takes it that none is empty.
    reach, longest = (window or 0) - 1, max(2, len(query))
    return _varlen(query, key, value, (starts, starts), (longest, longest), (reach, 0 if causal else reach))


@paged_attention.subject("varlen", dtypes=[BF16, FP16], devices=["cuda"], supports=_why_not_capped)
def _packed_from_pages(
    query: Tensor, key_pages: Tensor, value_pages: Tensor, table: Tensor, lengths: Tensor, window: int | None, cap: None
) -> Attended:
    """The slots in use are gathered end to end. The unused ones follow them, and must not be read."""
    slots, longest = key_pages.shape[1], table.shape[1] * key_pages.shape[1]
    unused = torch.arange(longest, device=table.device) >= lengths[:, None]
    order = unused.flatten().byte().argsort(stable=True)
    key, value = (pages[table.flatten()[order // slots], order % slots] for pages in (key_pages, value_pages))
    starts = (
        torch.arange(len(query) + 1, dtype=torch.int32, device=table.device),
        functional.pad(lengths.cumsum(0).int(), (1, 0)),
    )
    # No key follows the query. Any limit on that side would keep FlashAttention from its kernel for decoding.
    output, log_sum = _varlen(query, key, value, starts, (1, longest), ((window or 0) - 1, -1))
    return output, log_sum.T


def _flex(query: Tensor, key: Tensor, value: Tensor, block_mask: Any, cap: float | None) -> Attended:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    capped = (lambda score, *_: cap * torch.tanh(score / cap)) if cap else None
    output, extra = flex_attention(
        query, key, value, capped, block_mask, enable_gqa=query.shape[1] > key.shape[1], return_aux=AuxRequest(lse=True)
    )
    return output, extra.lse.detach()  # type: ignore[union-attr]


_compiled_flex = compiled(_flex)


def _block_mask(visible: Tensor) -> Any:
    """Turn a mask [batch, queries, keys] into flex attention's. It is padded, since whole blocks of it are read."""
    from torch.nn.attention.flex_attention import create_block_mask

    batch, queries, keys = visible.shape
    padded = functional.pad(visible, (0, -keys % FLEX_BLOCK, 0, -queries % FLEX_BLOCK))
    return create_block_mask(lambda b, h, q, k: padded[b, q, k], batch, None, queries, keys, visible.device)


@varlen_attention.subject("flex", dtypes=[BF16], devices=["cuda"], differentiable=True)
def _flex_packed(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, causal: bool, window: int | None, cap: float | None
) -> Attended:
    mask = _block_mask(visible_keys(len(query), starts, causal, window)[None])
    output, log_sum = _compiled_flex(*(tensor.transpose(0, 1)[None] for tensor in (query, key, value)), mask, cap)
    return output[0].transpose(0, 1), log_sum[0]


@paged_attention.subject("flex", dtypes=[BF16], devices=["cuda"])
def _flex_paged(
    query: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    table: Tensor,
    lengths: Tensor,
    window: int | None,
    cap: float | None,
) -> Attended:
    key, value, visible = gathered(key_pages, value_pages, table, lengths, window)
    output, log_sum = _compiled_flex(query[:, :, None], key, value, _block_mask(visible[:, 0]), cap)
    return output[:, :, 0], log_sum[:, :, 0]


def _flash_on_cpu(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Attended:
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    dense = (tensor.contiguous() for tensor in (query, key, value))
    output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*dense, attn_mask=additive(visible))
    return output, log_sum.detach()


@varlen_attention.subject("torch.cpu", dtypes=[FP32], devices=["cpu"], supports=_why_not_capped, differentiable=True)
def _cpu_packed(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, causal: bool, window: int | None, cap: None
) -> Attended:
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output, log_sum = _flash_on_cpu(query, key, value, visible_keys(query.shape[2], starts, causal, window))
    return output[0].transpose(0, 1), log_sum[0]


@paged_attention.subject("torch.cpu", dtypes=[FP32], devices=["cpu"], supports=_why_not_capped)
def _cpu_paged(
    query: Tensor, key_pages: Tensor, value_pages: Tensor, table: Tensor, lengths: Tensor, window: int | None, cap: None
) -> Attended:
    output, log_sum = _flash_on_cpu(query[:, :, None], *gathered(key_pages, value_pages, table, lengths, window))
    return output[:, :, 0], log_sum[:, :, 0]
