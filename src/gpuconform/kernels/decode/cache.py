"""The KV cache, and the two operations that fill it: the rotary embedding and the update."""

from dataclasses import dataclass

import torch

from gpuconform.kernels.decode.sources import source
from gpuconform.kernels.decode.tokens import Sequences
from gpuconform.operators.quantized_gemm.models import ROTARY_BASE, Model


@dataclass(frozen=True)
class Rotary:
    """A rotary embedding. `cos_sin` is fp32 [capacity, pairs, 2], for each pair's angle at each position."""

    cos_sin: torch.Tensor
    interleaved: bool
    head_size: int

    @classmethod
    def of(cls, model: Model, capacity: int, device: torch.device) -> "Rotary":
        rates = ROTARY_BASE ** -(torch.arange(0, model.rotary, 2, dtype=torch.float64) / model.rotary)
        angles = torch.arange(capacity)[:, None] * rates
        cos_sin = torch.stack((angles.cos(), angles.sin()), dim=2)
        return cls(cos_sin.to(device, torch.float32), model.interleaved, model.head_size)

    @property
    def width(self) -> int:
        return 2 * self.cos_sin.shape[1]


def new_cache(model: Model, sequences: Sequences, direct: bool) -> torch.Tensor:
    """Allocates one layer's keys and values, as [2, batch, heads, capacity, head size].

    A `direct` cache lies in memory in that order, which is how attention reads it. Otherwise the position is
    outermost, as in a cache that grows by appending. NaN shows any read of an entry that was never written.
    """
    batch, capacity, device = sequences.batch, sequences.capacity, sequences.tokens.device
    outer = (batch, model.heads, capacity) if direct else (capacity, batch, model.heads)
    cache = torch.full((2, *outer, model.head_size), torch.nan, dtype=torch.float16, device=device)
    return cache if direct else cache.permute(0, 2, 3, 1, 4)


def cache_strides(cache: torch.Tensor) -> tuple[int, int, int]:
    """Returns the strides from keys to values, from head to head through all sequences, and between positions."""
    return cache.stride(0), cache.stride(2), cache.stride(3)


def rotate(queries: torch.Tensor, keys: torch.Tensor, sequences: Sequences, rotary: Rotary) -> torch.Tensor:
    """Rotates both [batch * count, hidden] operands by their positions, and returns them stacked."""
    return (rotate_on_cuda if keys.is_cuda else rotate_on_cpu)(queries, keys, sequences, rotary)


def rotate_on_cuda(queries: torch.Tensor, keys: torch.Tensor, sequences: Sequences, rotary: Rotary) -> torch.Tensor:
    (rows, hidden), y = keys.shape, keys.new_empty(2, *keys.shape)
    source("cache").launch(
        *("rotate", rows, 1024),
        *(queries, keys, sequences.positions, rotary.cos_sin, y, queries.stride(0), keys.stride(0)),
        *(rows // sequences.batch, sequences.capacity, hidden // rotary.head_size, rotary.head_size),
        *(rotary.width, int(rotary.interleaved)),
        overlap=True,
    )
    return y


def rotate_on_cpu(queries: torch.Tensor, keys: torch.Tensor, sequences: Sequences, rotary: Rotary) -> torch.Tensor:
    rows, width = len(keys), rotary.width
    y = torch.stack((queries, keys)).float().view(2, rows, -1, rotary.head_size)
    cosine, sine = rotary.cos_sin[sequences.next_positions(rows // sequences.batch).flatten(), None].unbind(-1)
    if rotary.interleaved:
        first, second = y[..., 0:width:2], y[..., 1:width:2]
    else:
        first, second = y[..., : width // 2], y[..., width // 2 : width]
    first[:], second[:] = first * cosine - second * sine, second * cosine + first * sine
    return y.flatten(2).half()


def append(keys: torch.Tensor, values: torch.Tensor, sequences: Sequences, cache: torch.Tensor) -> None:
    """Stores [batch * count, hidden] keys and values, from each sequence's position on."""
    (append_on_cuda if keys.is_cuda else append_on_cpu)(keys, values, sequences, cache)


def append_on_cuda(keys: torch.Tensor, values: torch.Tensor, sequences: Sequences, cache: torch.Tensor) -> None:
    _, batch, heads, capacity, head_size = cache.shape
    source("cache").launch(
        *("append", len(keys), 512),
        *(keys, values, sequences.positions, cache, keys.stride(0), values.stride(0)),
        *(len(keys) // batch, capacity, heads, head_size, *cache_strides(cache)),
        overlap=True,
    )


def append_on_cpu(keys: torch.Tensor, values: torch.Tensor, sequences: Sequences, cache: torch.Tensor) -> None:
    _, batch, heads, _, head_size = cache.shape
    entries = torch.stack((keys, values)).view(2, batch, -1, heads, head_size)
    cache.transpose(2, 3)[:, torch.arange(batch)[:, None], sequences.next_positions(len(keys) // batch)] = entries
