"""Quantized GEMM, as the probes see it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gpuconform.numerics.draws import RandomSource
from gpuconform.numerics.exact import is_exact_on_integers, largest_product, widest_operand
from gpuconform.numerics.reference import Reference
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
from gpuconform.operators.magnitudes import product_patterns, scaled_by_powers, transforming
from gpuconform.operators.quantized_gemm.case import QgemmCase, Weights, integer_activations, random_weights
from gpuconform.operators.quantized_gemm.probe_cases import CASES, GROUP_SIZES, PATHS
from gpuconform.operators.quantized_gemm.reference import references
from gpuconform.operators.subjects import Subject


class Qgemm(Operator[QgemmCase]):
    name = "qgemm"
    case_type = QgemmCase
    nan_propagating = ("x", "scales")
    shared_operands = ("codes", "scales", "zeros")
    packed = ("codes", "scales", "zeros", "group_index")
    differentiated = ("x",)
    cases = CASES

    def for_subject(self, case: QgemmCase, subject: Subject) -> QgemmCase:
        return case.for_subject(subject)

    def looser(self, subject: Subject) -> Iterator[tuple[str, Subject]]:
        """The tightest comes first. Sums in bf16 are coarser than activations in 8 bits, and sums in fp16 are finer."""
        quantized = [one for kind in ("int8", "fp8") for one in with_arithmetic(subject, activations=kind)]
        others = list(super().looser(subject))
        yield from quantized + others if subject.dtype == torch.bfloat16 else others + quantized

    def substitutes(self, case: QgemmCase) -> dict[str, list[Any]]:
        return {
            "activation_order": [False, True],
            "zero_points": [False, True],
            **{name: sizes_near(getattr(case, name)) for name in ("k", "n", "m")},
            "group_size": [128, 32, 64, None, 16, 256, 8, 512, 1024],
        }

    def is_valid(self, case: QgemmCase) -> bool:
        return min(case.m, case.k, case.n, 1 if case.group_size is None else case.group_size) > 0

    def elements(self, case: QgemmCase) -> int:
        return max(case.m * case.k, case.n * case.k, case.m * case.n)

    def draw_case(self, integer: Callable[[int, int], int]) -> QgemmCase:
        k, n = integer(1, 24) * (1, 8, 32, 128)[integer(0, 3)], integer(1, 24) * (1, 8, 16)[integer(0, 2)]
        size = GROUP_SIZES[integer(0, len(GROUP_SIZES) - 1)]
        return QgemmCase(integer(1, 70), k, n, size, zero_points=integer(0, 1) > 0, activation_order=integer(0, 1) > 0)

    def random(self, case: QgemmCase, subject: Subject, draws: RandomSource) -> Operands:
        operands = _named(draws.normal((case.m, case.k), subject.dtype), random_weights(case, subject.dtype, draws))
        return operands | ({UPSTREAM: draws.normal((case.m, case.n), subject.dtype)} if subject.differentiable else {})

    def integer_inputs(
        self, case: QgemmCase, subject: Subject, draws: RandomSource, wide: str | None = None
    ) -> Operands:
        dtype, terms = subject.dtype, max(case.k, case.n if subject.differentiable else 0)
        limit = 1 if wide else largest_product(terms, dtype, subject.arithmetic)
        weights = random_weights(case, dtype, draws, integers=True)
        operands = _named(integer_activations(case, dtype, draws, limit), weights)
        if subject.differentiable:
            operands[UPSTREAM] = integer_activations(replace(case, k=case.n), dtype, draws, limit)
        if wide:
            # Weights of −1, 0 and 1 times a scale need no more bits than the scale.
            steps = draws.integers((case.n, case.k), dtype, -1, 1) + weights.zeros[:, weights.group_index]
            operands |= {"codes": steps.clamp(0, 2**case.bits - 1).byte(), "scales": torch.ones_like(weights.scales)}
            # A kernel may sum the codes before it subtracts the zero, which takes their bits as well.
            widest = widest_operand(terms << (case.bits if dtype == torch.float32 else 0), dtype, subject.arithmetic)
            lowest = 1 if wide == "scales" else -widest
            operands[wide] = draws.integers(operands[wide].shape, dtype, lowest, widest) / 64
        return operands

    def patterns(self, subject: Subject) -> dict[str, ValuePattern]:
        patterns = product_patterns(subject, "x", "scales", headroom=True, gain=(subject.bits or 4) + 1) | {
            "x and weights positive": transforming(
                x=torch.abs, codes=lambda codes: codes | 1 << (subject.bits or 4) - 1
            ),
            "negative and zero scales": transforming(scales=lambda scales: scales * _signs(scales)),
        }
        # Weights of 8 bits become as large as those of 4.
        narrow = scaled_by_powers(scales=4 - (subject.bits or 4))
        return {label: partial(_in_turn, narrow, pattern) for label, pattern in patterns.items()}

    def special_trials(
        self, subject: Subject, fit: Callable[[QgemmCase], QgemmCase | None], draws: RandomSource
    ) -> Iterator[Trial[QgemmCase]]:
        exact, levels = is_exact_on_integers(subject.arithmetic), 1 << (subject.bits or 4)
        if table := fit(QgemmCase(levels, 256, max(levels, 64), 128, zero_points=True)):
            operands = Trial(table, self.integer_inputs(table, subject, draws)).forward_only().operands
            operands |= {"x": torch.eye(table.m, table.k, dtype=subject.dtype)}
            operands["codes"][:] = torch.arange(table.k) % levels
            if table.zero_points:
                operands["zeros"][:] = torch.arange(table.n)[:, None] % levels
            yield Trial(table, operands, exact, label="every code with every zero point")
        for m in PATHS["m"]:
            if exact and (long := fit(QgemmCase(m, 1024, 64, 128))) and not long.k % 2:
                yield _cancelling(long, subject.dtype, draws)

    def prepare(self, subject: Subject, case: QgemmCase, operands: Operands) -> Callable[[QgemmCase, Operands], Any]:
        product = subject.function(_weights(case, operands))
        return lambda case, operands: product(operands["x"])

    def references(self, case: QgemmCase, operands: Operands) -> dict[str, Reference]:
        return references(operands, _weights(case, operands))

    def sample_axes(self, case: QgemmCase) -> Iterator[SampleAxis]:
        yield SampleAxis("sample", {"x": 0}, {OUTPUT: 0})

    def other_batches(self, trial: Trial[QgemmCase]) -> Iterator[Trial[QgemmCase]]:
        rows = {name: tensor for name, tensor in trial.operands.items() if name in ("x", UPSTREAM)}
        for m in (1, 3 * trial.case.m):
            resized = {name: tensor.repeat(3, 1)[:m] for name, tensor in rows.items()}
            yield Trial(replace(trial.case, m=m), trial.operands | resized)


def _in_turn(first: ValuePattern, second: ValuePattern, trial: Trial[QgemmCase]) -> Trial[QgemmCase] | None:
    return second(first(trial) or trial)


def _signs(like: torch.Tensor) -> torch.Tensor:
    return (torch.arange(like.numel()).square() % 7 % 3 - 1).view(like.shape).to(like.dtype)


def _named(x: torch.Tensor, weights: Weights) -> Operands:
    return {"x": x} | {name: getattr(weights, name) for name in Qgemm.packed}


def _weights(case: QgemmCase, operands: Operands) -> Weights:
    return Weights(operands["codes"], operands["scales"], operands["zeros"], operands["group_index"], case.bits)


def _cancelling(case: QgemmCase, dtype: torch.dtype, draws: RandomSource) -> Trial[QgemmCase]:
    """The second half of the columns takes back all that the first half adds, but for one product."""
    x, steps = draws.integers((case.m, case.k), dtype, 1, 3), draws.integers((case.n, case.k), torch.int64, 1, 3)
    half = case.k // 2
    x[:, half:], steps[:, half:] = x[:, :half], -steps[:, :half]
    steps[:, 0] += 1
    operands = _named(x * 512, random_weights(case, dtype, draws))
    operands |= {"codes": (steps + 2 ** (case.bits - 1)).byte(), "scales": torch.full_like(operands["scales"], 32)}
    operands["zeros"] = torch.full_like(operands["zeros"], 2 ** (case.bits - 1))
    return Trial(case, operands, exact=True, label="partial sums far beyond fp16's range")
