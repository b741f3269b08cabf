"""Attention, as the probes see it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from gpuconform.numerics.dependence import Dependence
from gpuconform.numerics.draws import RandomSource
from gpuconform.numerics.formula.references import references_of
from gpuconform.numerics.formula.tracing import trace
from gpuconform.numerics.reference import Reference
from gpuconform.operators.attention.case import MASKS, MASKS_WITH_EMPTY_ROWS, AttentionCase, random_operands
from gpuconform.operators.attention.formula import attention
from gpuconform.operators.attention.patterns import patterns
from gpuconform.operators.attention.probe_cases import CASES
from gpuconform.operators.definition import (
    OUTPUT,
    UPSTREAM,
    Operands,
    Operator,
    SampleAxis,
    Trial,
    ValuePattern,
    with_arithmetic,
)
from gpuconform.operators.fitting import sizes_near
from gpuconform.operators.subjects import Subject

AXES = ("sample", "head", "position", "feature")


@dataclass(frozen=True)
class Attention(Operator[AttentionCase]):
    """The fields hold what a subject has declared."""

    narrow_scores: bool = False
    bottom_right: bool = False

    name = "attention"
    case_type = AttentionCase
    nan_propagating = ("query", "key", "value")
    shared_operands = ("key", "value")
    # An infinite score may stand for a mask.
    non_finite_values = (torch.nan,)
    differentiated = ("query", "key", "value")
    cases = CASES

    def specialized(self, subject: Subject) -> "Attention":
        return Attention(subject.arithmetic.scores == "16-bit", subject.causal == "bottom-right")

    def looser(self, subject: Subject) -> Iterator[tuple[str, Subject]]:
        other: Any = "top-left" if self.bottom_right else "bottom-right"
        yield f'causal="{other}"', replace(subject, causal=other)
        yield from with_arithmetic(subject, scores="16-bit")
        yield from super().looser(subject)

    def substitutes(self, case: AttentionCase) -> dict[str, list[Any]]:
        return {
            "empty_rows": [False],
            "scale": [None, 1.0],
            "value_size": [None, 64, 128, 512],
            "group": [1, 2, 4, 8, case.heads],
            "mask": list(MASKS),
            "head_size": sizes_near(case.head_size),
            "keys": [case.queries, *sizes_near(case.keys)],
            "queries": [case.keys, *sizes_near(case.queries)],
            **{name: sizes_near(getattr(case, name)) for name in ("heads", "batch")},
        }

    def is_valid(self, case: AttentionCase) -> bool:
        if min(*case.out_shape, case.keys, case.head_size, case.group) < 1:
            return False
        return not case.heads % case.group and (case.mask in MASKS_WITH_EMPTY_ROWS or not case.empty_rows)

    def elements(self, case: AttentionCase) -> int:
        width = max(case.head_size, case.out_shape[-1])
        return case.batch * case.heads * max(case.queries * case.keys, max(case.queries, case.keys) * width)

    def draw_case(self, integer: Callable[[int, int], int]) -> AttentionCase:
        group, mask, scale = integer(1, 3), MASKS[integer(0, len(MASKS) - 1)], (None, 0.05, 0.4)[integer(0, 2)]
        shape = integer(1, 3), group * integer(1, 2), integer(1, 140), integer(1, 140), 8 * integer(1, 12)
        return AttentionCase(*shape, group, mask, scale)

    def random(self, case: AttentionCase, subject: Subject, draws: RandomSource) -> Operands:
        operands = random_operands(case, subject.dtype, draws)
        return operands | ({UPSTREAM: draws.normal(case.out_shape, subject.dtype)} if subject.differentiable else {})

    def patterns(self, subject: Subject) -> dict[str, ValuePattern]:
        return patterns(subject)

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
        def formula(named: Operands) -> Operands:
            mask = named.get("mask")
            if case.mask == "causal":
                visible = torch.ones(case.queries, case.keys, dtype=torch.bool)
                mask = visible.tril(case.keys - case.queries if self.bottom_right else 0)
            tensors = named["query"], named["key"], named["value"]
            return {OUTPUT: attention(*tensors, mask, case.score_scale, self.narrow_scores)}

        given = {name: tensor for name, tensor in operands.items() if name != UPSTREAM}
        upstream = {OUTPUT: operands[UPSTREAM]} if UPSTREAM in operands else {}
        program = trace(formula, given, upstream, self.differentiated if upstream else ())
        # No gradient passes through the largest score, so it does not matter which of two equal ones is taken.
        found = references_of(replace(program, has_ties=False))
        # The features of a position share their weights' errors, and all keys share those of a query's sums.
        rows = {name: min(one.value.shape[:3].numel(), math.prod(case.out_shape[:3])) for name, one in found.items()}
        return {
            name: replace(one, axes=AXES, dependence=Dependence(free_errors=rows[name])) for name, one in found.items()
        }

    def sample_axes(self, case: AttentionCase) -> Iterator[SampleAxis]:
        yield SampleAxis("sample", {"value": 0}, {OUTPUT: 0})

    def other_batches(self, trial: Trial[AttentionCase]) -> Iterator[Trial[AttentionCase]]:
        first = {name: tensor[:1] for name, tensor in trial.operands.items() if tensor.dim() == 4}
        yield Trial(replace(trial.case, batch=1), trial.operands | first)

    def nan_reach(
        self, case: AttentionCase, subject: Subject, operand: str, index: tuple[int, ...], hit: torch.Tensor
    ) -> torch.Tensor:
        """A kernel that masks by adding −inf lets a masked key's NaN through, to the heads that read that key."""
        allowed = hit.clone()
        if operand == "key":
            allowed[index[0], index[1] * case.group : (index[1] + 1) * case.group] = True
        return allowed
