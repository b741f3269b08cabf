"""The shape of one attention, and its operands."""

from dataclasses import dataclass
from typing import Literal

import torch

from gpuconform.numerics.draws import RandomSource

Mask = Literal["none", "causal", "explicit-causal", "bool", "padding", "additive"]
MASKS: tuple[Mask, ...] = ("none", "causal", "explicit-causal", "bool", "padding", "additive")
MASKS_WITH_EMPTY_ROWS: tuple[Mask, ...] = ("bool", "padding", "additive")


@dataclass(frozen=True)
class AttentionCase:
    """A subject's `supports` function receives one of these.

    Each key and value head serves `group` query heads. `mask` is "none"; "causal", by `is_causal`; or a
    tensor: "explicit-causal" [queries, keys], "bool" [batch, 1, queries, keys], "padding" [batch, 1, 1, keys],
    or "additive" [batch, heads, queries, keys]. Every query sees at least one key, unless the case has
    `empty_rows`. The output of a query that sees none is zero, as in torch.
    """

    batch: int
    heads: int
    queries: int
    keys: int
    head_size: int
    group: int = 1
    mask: Mask = "none"
    scale: float | None = None
    value_size: int | None = None
    empty_rows: bool = False

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (self.batch, self.heads, self.queries, self.value_size or self.head_size)

    @property
    def score_scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else self.scale


def random_operands(case: AttentionCase, dtype: torch.dtype, draws: RandomSource) -> dict[str, torch.Tensor]:
    shared = (case.batch, case.heads // case.group, case.keys)
    operands = {
        "query": draws.normal((case.batch, case.heads, case.queries, case.head_size), dtype),
        "key": draws.normal((*shared, case.head_size), dtype),
        "value": draws.normal((*shared, case.out_shape[-1]), dtype),
    }
    mask = _mask(case, dtype, draws)
    if mask is None:
        return operands
    return operands | {"mask": with_empty_rows(mask) if case.empty_rows else mask}


def with_empty_rows(mask: torch.Tensor) -> torch.Tensor:
    """A copy in which every third row hides all keys."""
    rows = mask.reshape(-1, mask.shape[-1]).clone()
    rows[::3] = False if mask.dtype == torch.bool else -torch.inf
    return rows.view(mask.shape)


def _mask(case: AttentionCase, dtype: torch.dtype, draws: RandomSource) -> torch.Tensor | None:
    def visible(*shape: int) -> torch.Tensor:
        # Each row hides a run of leading keys, so that whole tiles are masked before the first score comes.
        first = draws.integers((*shape, 1), torch.int64, 0, case.keys - 1)
        position = torch.arange(case.keys)
        return (position == first) | (position > first) & (draws.codes((*shape, case.keys), 2) > 0)

    match case.mask:
        case "explicit-causal":
            return torch.ones(case.queries, case.keys, dtype=torch.bool).tril()
        case "bool":
            return visible(case.batch, 1, case.queries)
        case "padding":
            return torch.arange(case.keys) <= draws.integers((case.batch, 1, 1, 1), torch.int64, 0, case.keys - 1)
        case "additive":
            seen = visible(case.batch, case.heads, case.queries)
            return draws.normal(seen.shape, dtype).masked_fill(~seen, -torch.inf)
    return None
