"""Attention over sequences of different lengths: packed end to end, or in the pages of a cache.

Each key head serves `group` query heads in a row. The scale is 1/√size. A `window` counts the query's own position.
With a `cap`, a score s becomes cap × tanh(s / cap). The second output is the log-sum-exp of each query's scores.
"""

import torch
from torch import Tensor

from gpuconform.operators.attention.formula import attention_with_log_sum
from gpuconform.operators.declared.operands import Axis, Index, Lengths, Offsets, Operand
from gpuconform.operators.decorators import operator

HEADS = {"heads": Axis(sizes=(1, 2, 3)), "group": Axis(sizes=(1, 2, 5)), "size": Axis(sizes=(16, 32, 64, 72, 128, 256))}
WINDOWS = [None, 5, 64]
CAPS = [None, 2.0]


@operator(
    query="tokens heads*group size",
    key="tokens heads size",
    value="tokens heads size",
    starts=Offsets("sequences+1", into="tokens", dtype=torch.int32),
    causal=[True, False],
    window=WINDOWS,
    cap=CAPS,
    **HEADS,
    tokens=Axis(),
)
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, causal: bool, window: int | None, cap: float | None
) -> tuple[Tensor, Tensor]:
    """Return the output [tokens, heads × group, size] and the log-sum-exp [heads × group, tokens]."""
    visible = visible_keys(len(query), starts, causal, window)
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output, log_sum = attention_with_log_sum(query, key, value, additive(visible), query.shape[-1] ** -0.5, cap=cap)
    return output[0].transpose(0, 1), log_sum[0]


def visible_keys(tokens: int, starts: Tensor, causal: bool, window: int | None) -> Tensor:
    position = torch.arange(tokens, dtype=starts.dtype, device=starts.device)
    sequence, back = torch.bucketize(position, starts.contiguous(), right=True), position[:, None] - position
    return (sequence[:, None] == sequence) & (back.abs() < (window or tokens)) & ((back >= 0) | (not causal))


def additive(visible: Tensor) -> Tensor:
    """Many kernels mask by adding minus infinity, which lets the NaN of a hidden key through."""
    return torch.where(visible, 0.0, -torch.inf)


def _unused_slots(key_pages: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    pages, slots = key_pages.shape[:2]
    places = (table[..., None].long() * slots + torch.arange(slots)).flatten(1)
    unused = torch.ones(pages * slots, dtype=torch.bool)
    unused[places[torch.arange(places.shape[1]) < lengths[:, None]]] = False
    return unused.view(pages, slots, 1, 1)


PAGES = Operand("pages slots heads size", unused=_unused_slots, differentiable=False)


@operator(
    query=Operand("sequences heads*group size", differentiable=False),
    key_pages=PAGES,
    value_pages=PAGES,
    table=Index("sequences blocks", into="pages", dtype=torch.int32),
    lengths=Lengths("sequences", up_to="blocks*slots", dtype=torch.int32),
    window=WINDOWS,
    cap=CAPS,
    **HEADS,
    slots=Axis(sizes=(1, 5, 16, 32, 64)),
    blocks=Axis(),
)
def paged_attention(
    query: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    table: Tensor,
    lengths: Tensor,
    window: int | None,
    cap: float | None,
) -> tuple[Tensor, Tensor]:
    """One step of decoding: each sequence has one query, at its last position. Sequences may share pages.

    Return the output, which has the query's shape, and the log-sum-exp [sequences, heads × group].
    """
    key, value, visible = gathered(key_pages, value_pages, table, lengths, window)
    output, log_sum = attention_with_log_sum(
        query[:, :, None], key, value, additive(visible), query.shape[-1] ** -0.5, cap=cap
    )
    return output[:, :, 0], log_sum[:, :, 0]


def gathered(
    key_pages: Tensor, value_pages: Tensor, table: Tensor, lengths: Tensor, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return keys and values [sequences, heads, positions, size], zero where unused, and which are visible."""
    ahead = lengths[:, None, None, None] - torch.arange(table.shape[1] * key_pages.shape[1], device=table.device)
    key, value = (
        pages[table].flatten(1, 2).transpose(1, 2).where(ahead.mT > 0, 0) for pages in (key_pages, value_pages)
    )
    return key, value, (ahead > 0) & (ahead <= (window or ahead.shape[-1]))
