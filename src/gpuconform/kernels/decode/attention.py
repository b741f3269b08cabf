"""Attention: the fused kernel for one new token of each sequence, and torch's for a prompt."""

from collections.abc import Sequence

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpuconform.kernels.decode.cache import Rotary, append_on_cpu, cache_strides, rotate_on_cpu
from gpuconform.kernels.decode.sources import source
from gpuconform.kernels.decode.tokens import Sequences

HEAD_SIZES = (64, 128, 256)

FEW_BLOCKS = 128
"""Up to this many blocks, each has a large GPU's multiprocessor to itself, and takes more warps to end sooner."""


def attend(
    qkv: Sequence[torch.Tensor],
    sequences: Sequences,
    past: torch.Tensor,
    rotary: Rotary | None = None,
    cache: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attends from each sequence's new token to itself and to the `past`, a dense cache.

    `qkv` is three [batch, hidden] with the same strides. If given, `rotary` rotates the queries and keys first, and
    `cache` gets the new keys and values.
    """
    return (on_cuda if past.is_cuda else on_cpu)(qkv, sequences, past, rotary, cache)


def on_cuda(
    qkv: Sequence[torch.Tensor],
    sequences: Sequences,
    past: torch.Tensor,
    rotary: Rotary | None,
    cache: torch.Tensor | None,
) -> torch.Tensor:
    _, batch, heads, capacity, head_size = past.shape
    warps, y = 16 if batch * heads <= FEW_BLOCKS else 8, past.new_empty(batch, heads * head_size)
    source("attention", HEAD=head_size, WARPS=warps).launch(
        *("attend", batch * heads, warps * 32),
        *(*qkv, sequences.positions, rotary.cos_sin if rotary else None, past, cache, y),
        *(qkv[0].stride(0), capacity, heads),
        *((rotary.width, int(rotary.interleaved)) if rotary else (0, 0)),
        *cache_strides(past if cache is None else cache),
        overlap=True,
    )
    return y


def on_cpu(
    qkv: Sequence[torch.Tensor],
    sequences: Sequences,
    past: torch.Tensor,
    rotary: Rotary | None,
    cache: torch.Tensor | None,
) -> torch.Tensor:
    _, batch, heads, capacity, head_size = past.shape
    queries, keys, values = qkv
    if rotary:
        queries, keys = rotate_on_cpu(queries, keys, sequences, rotary)
    if cache is not None:
        append_on_cpu(keys, values, sequences, cache)
    seen = (torch.arange(capacity) <= sequences.positions[:, None]).view(batch, 1, capacity, 1)
    entries = past.where(seen, 0)
    append_on_cpu(keys, values, sequences, entries)
    query = queries.float().view(batch, heads, 1, head_size)
    y = functional.scaled_dot_product_attention(query, entries[0].float(), entries[1].float(), seen.mT)
    return y.reshape(batch, -1).half()


def attend_to_prompt(qkv: Sequence[torch.Tensor], batch: int, head_size: int) -> torch.Tensor:
    """Computes causal attention among the [batch * count, hidden] rows of each sequence."""
    queries, keys, values = (x.view(batch, len(x) // batch, -1, head_size).transpose(1, 2) for x in qkv)
    # cuDNN's backend would build a plan for each new shape, which takes longer than the whole prompt.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        y = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
    return y.transpose(1, 2).reshape(qkv[0].shape)
