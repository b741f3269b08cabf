"""Attention, as the probes see it."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from gpuconform.numerics.draws import Draws
from gpuconform.numerics.reference import Reference
from gpuconform.probes.operator import (
    PAST_THE_GRID,
    TAIL_SIZES,
    UPSTREAM,
    Cases,
    Operands,
    Operator,
    Stretch,
    Trial,
    far_exponents,
    pairwise,
    scaled,
)
from gpuconform.sdpa.case import MASKS, AttentionCase, random_operands
from gpuconform.sdpa.reference import references
from gpuconform.subjects import Subject

ALIGNED = AttentionCase(2, 2, 64, 64, 64)
SMALL = AttentionCase(1, 2, 32, 32, 32)
FACTORS: dict[str, list[Any]] = {
    "mask": list(MASKS),
    "lengths": [(128, 128), (1, 200), (77, 77), (40, 150), (150, 40)],
    "group": [1, 2, 4],
    "sizes": [(64, None), (128, None), (40, None), (32, 64)],
    "scale": [None, 0.3],
}


def _combination(lengths: tuple[int, int], sizes: tuple[int, int | None], **fields: Any) -> AttentionCase:
    return AttentionCase(2, 4, *lengths, sizes[0], value_size=sizes[1], **fields)


def _tails(position: int, size: int) -> list[AttentionCase]:
    return [
        replace(SMALL, queries=size, keys=TAIL_SIZES[(position + 7) % len(TAIL_SIZES)]),
        replace(SMALL, heads=1, queries=size, keys=size, mask=("causal", "additive")[position % 2]),
        *([replace(SMALL, head_size=size)] if size <= 256 else []),
        *([replace(SMALL, batch=size // 3 + 1, heads=size, queries=4, keys=8)] if size <= 33 else []),
    ]


CASES = Cases(
    typical=(
        ALIGNED,
        AttentionCase(3, 4, 19, 45, 24, group=2, mask="additive"),
        AttentionCase(2, 3, 70, 70, 32, mask="causal"),
        AttentionCase(2, 2, 1, 96, 64, mask="padding"),
    ),
    several_tiles=[AttentionCase(1, 2, 290, 410, 64, mask=mask) for mask in ("causal", "bool")],
    tails=[case for position, size in enumerate(TAIL_SIZES) for case in _tails(position, size)],
    combinations=[_combination(**setting) for setting in pairwise(FACTORS)],
    past_the_grid=[AttentionCase(PAST_THE_GRID, 1, 2, 2, 8), AttentionCase(1, PAST_THE_GRID, 2, 2, 8)],
    short_sums=[AttentionCase(2, 2, 64, keys, 8) for keys in (1, 2)],
    long_sums=[AttentionCase(1, 1, 32, 1024, 32), AttentionCase(1, 2, 2, 16_400, 32), AttentionCase(1, 1, 4100, 8, 32)],
    many_rows=[AttentionCase(66, 1, 3, 5, 8)],
    siblings=[
        replace(ALIGNED, **change)
        for change in ({}, {"mask": "causal"}, {"scale": 0.3}, {"mask": "bool"}, {"group": 2})
    ],
    filling_a_gpu=AttentionCase(8, 16, 128, 128, 64, mask="causal"),
    stretches=[Stretch(AttentionCase(3, 8, 256, 256, 128), "batch", ("query", "key", "value"), output_axis=0)],
)


class Attention(Operator[AttentionCase]):
    name = "attention"
    case_type = AttentionCase
    carrier = "value"
    contagious = ("query", "key", "value")
    # An infinite score may stand for a mask.
    poisons = (torch.nan,)
    cases = CASES

    def nearby(self, case: AttentionCase, subject: Subject) -> Iterator[AttentionCase]:
        sizes = (
            case.head_size,
            case.head_size + -case.head_size % 8,
            *([64] if case.batch * case.heads < 1000 else []),
        )
        lengths = (case.keys, case.queries)
        for keys, size, mask, group, value_size, scale in itertools.product(
            lengths, sizes, (case.mask, "none"), (case.group, 1), (case.value_size, None), (case.scale, None)
        ):
            yield replace(case, keys=keys, head_size=size, mask=mask, group=group, value_size=value_size, scale=scale)

    def draw_case(self, integer: Callable[[int, int], int]) -> AttentionCase:
        group, mask, scale = integer(1, 3), MASKS[integer(0, len(MASKS) - 1)], (None, 0.05, 0.4)[integer(0, 2)]
        shape = integer(1, 3), group * integer(1, 2), integer(1, 140), integer(1, 140), 8 * integer(1, 12)
        return AttentionCase(*shape, group, mask, scale)

    def random(self, case: AttentionCase, subject: Subject, draws: Draws) -> Operands:
        operands = random_operands(case, subject.dtype, draws)
        return operands | ({UPSTREAM: draws.normal(case.out_shape, subject.dtype)} if subject.differentiable else {})

    def extremes(
        self, subject: Subject, fit: Callable[[AttentionCase], AttentionCase | None], draws: Draws
    ) -> Iterator[Trial[AttentionCase]]:
        # Softmax ignores a shift of all scores, but a kernel's padding, which scores 0, does not move with them.
        for length, mask, shift in itertools.product((256, 192, 97), MASKS[:3], (-128, 128)):
            if case := fit(AttentionCase(1, 2, length, length, 64, mask=mask)):
                operands = self.random(case, subject, draws)
                operands["query"][..., 0], operands["key"][..., 0] = 32, shift / 32 / case.score_scale
                yield Trial(case, operands, label=f"every score shifted by {shift}")
        for length, shift in itertools.product((256, 192, 97), (-128, 128)):
            if (case := fit(AttentionCase(1, 2, length, length, 64, mask="additive"))) and case.mask == "additive":
                operands = self.random(case, subject, draws)
                yield Trial(case, operands | {"mask": operands["mask"] + shift}, label=f"mask shifted by {shift}")
                lowest = operands["mask"].clamp_min(torch.finfo(subject.dtype).min)
                yield Trial(case, operands | {"mask": lowest}, label="the lowest finite number as a mask")
        for mask in MASKS[1:]:
            if case := fit(AttentionCase(1, 2, 97, 97, 64, mask=mask)):
                operands = scaled(self.random(case, subject, draws))
                operands["query"][..., 0], operands["key"][..., 0], operands["key"][..., -1, 0] = 256, 0, 1024
                yield Trial(case, operands, label="the last key scoring far above the others, hidden or not")
        if case := fit(ALIGNED):
            operands = self.random(case, subject, draws)
            yield Trial(case, operands | {"query": operands["query"] * 16}, label="sharp scores")
            for query, key in far_exponents(subject.dtype)[:2]:
                yield Trial(case, scaled(operands, query=query, key=key), label=f"query times 2^{query}, key 2^{key}")
                yield Trial(case, scaled(operands, value=query), label=f"value times 2^{query}")
            large = scaled(operands, query=-4, value=8)
            yield Trial(case, large | {"value": large["value"] + 30_000}, label="sums of values beyond fp16's range")
            large = {name: tensor.clone() for name, tensor in scaled(operands).items()}
            large["query"][..., 0] = large["key"][..., 0] = 272
            yield Trial(case, large, label="products of query and key beyond fp16's range")

    def prepare(
        self, subject: Subject, case: AttentionCase, operands: Operands
    ) -> Callable[[AttentionCase, Operands], Any]:
        return lambda case, operands: subject.function(
            operands["query"],
            operands["key"],
            operands["value"],
            attn_mask=operands.get("mask"),
            dropout_p=0.0,
            is_causal=case.mask == "causal",
            scale=case.scale,
            enable_gqa=case.group > 1,
        )

    def references(self, case: AttentionCase, operands: Operands) -> dict[str, Reference]:
        return references(case, operands)

    def parts(self, trial: Trial[AttentionCase]) -> Iterator[Trial[AttentionCase]]:
        first = {name: tensor[:1] for name, tensor in trial.operands.items() if tensor.dim() == 4}
        yield Trial(replace(trial.case, batch=1), trial.operands | first)

    def reach(
        self, case: AttentionCase, subject: Subject, operand: str, index: tuple[int, ...], hit: torch.Tensor
    ) -> torch.Tensor:
        """A kernel that masks by adding −inf lets a masked key's NaN through, to the heads that read that key."""
        allowed = hit.clone()
        if operand == "key":
            allowed[index[0], index[1] * case.group : (index[1] + 1) * case.group] = True
        return allowed
