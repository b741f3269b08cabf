"""Quantized GEMM, as the probes see it."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from gpuconform.numerics.draws import Draws
from gpuconform.numerics.exact import is_exact_on_integers, largest_product, widest_operand
from gpuconform.numerics.reference import Reference
from gpuconform.probes.operator import (
    OUTPUT,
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
from gpuconform.qgemm.case import QgemmCase, Weights, integer_activations, random_weights
from gpuconform.qgemm.reference import gradient_reference, reference
from gpuconform.subjects import Subject

GROUP_SIZES = (None, 16, 32, 64, 128, 256)
ALIGNED = QgemmCase(16, 512, 64, 128, zero_points=True)
FACTORS: dict[str, list[Any]] = {
    "m": [1, 6, 16, 40, 130],
    "k": [256, 416, 1000, 2304],
    "n": [64, 77, 272],
    "group_size": list(GROUP_SIZES),
    "zero_points": [False, True],
    "activation_order": [False, True],
}


def _tails(size: int) -> list[QgemmCase]:
    return [
        replace(ALIGNED, m=size, k=256),
        replace(ALIGNED, m=3, k=256, n=size),
        replace(ALIGNED, m=1, k=256, n=8 * size),
        replace(ALIGNED, m=3, k=size, group_size=32),
        replace(ALIGNED, m=1, k=32 * size, n=16, group_size=32),
    ]


CASES = Cases(
    typical=(
        ALIGNED,
        QgemmCase(5, 200, 21, 32, zero_points=True, activation_order=True),
        QgemmCase(1, 384, 48, None),
        QgemmCase(37, 256, 128, 64),
    ),
    several_tiles=[QgemmCase(m, 1408, 600, 128, zero_points=True) for m in (1, 300)],
    tails=[case for size in TAIL_SIZES for case in _tails(size)],
    combinations=[QgemmCase(**setting) for setting in pairwise(FACTORS)],
    past_the_grid=[QgemmCase(PAST_THE_GRID, 32, 8, 32), QgemmCase(1, 32, PAST_THE_GRID, 32)],
    short_sums=[QgemmCase(m, k, 64, 32) for m, k in ((1, 64), (16, 32), (40, 128))],
    long_sums=[
        QgemmCase(16, 4096, 64, 128),
        *(QgemmCase(m, 16_384 + 768, 32, size, zero_points=True) for m, size in ((1, 32), (20, 128), (4, None))),
    ],
    many_rows=[QgemmCase(258, 128, 16, 64)],
    siblings=[
        replace(ALIGNED, **change)
        for change in ({}, {"zero_points": False}, {"group_size": 64}, {"activation_order": True}, {"k": 256, "n": 128})
    ],
    filling_a_gpu=QgemmCase(16, 1024, 8192, 128),
    stretches=[
        Stretch(QgemmCase(7, 1024, 1024, 128), "m", ("x",), output_axis=0),
        Stretch(QgemmCase(2, 4096, 7 * 64, 128), "n", ("codes", "scales", "zeros"), output_axis=1),
    ],
)


class Qgemm(Operator[QgemmCase]):
    name = "qgemm"
    case_type = QgemmCase
    carrier = "x"
    contagious = ("x", "scales")
    packed = ("codes", "scales", "zeros", "group_index")
    cases = CASES

    def nearby(self, case: QgemmCase, subject: Subject) -> Iterator[QgemmCase]:
        case = case.for_subject(subject)
        shapes = [(case.k + -case.k % k, case.n + -case.n % n) for k, n in ((1, 1), (32, 8), (128, 16), (256, 64))]
        formats = itertools.product(
            (case.group_size, 128, 32, 64, None), (case.zero_points, False), (case.activation_order, False)
        )
        for m, (size, zeros, order), (k, n) in itertools.product((case.m, 1), list(formats), shapes):
            yield replace(case, m=m, k=k, n=n, group_size=size, zero_points=zeros, activation_order=order)

    def draw_case(self, integer: Callable[[int, int], int]) -> QgemmCase:
        k, n = integer(1, 24) * (1, 8, 32, 128)[integer(0, 3)], integer(1, 24) * (1, 8, 16)[integer(0, 2)]
        size = GROUP_SIZES[integer(0, len(GROUP_SIZES) - 1)]
        return QgemmCase(integer(1, 70), k, n, size, zero_points=integer(0, 1) > 0, activation_order=integer(0, 1) > 0)

    def random(self, case: QgemmCase, subject: Subject, draws: Draws) -> Operands:
        operands = _named(draws.normal((case.m, case.k), subject.dtype), random_weights(case, subject.dtype, draws))
        return operands | ({UPSTREAM: draws.normal((case.m, case.n), subject.dtype)} if subject.differentiable else {})

    def whole(self, case: QgemmCase, subject: Subject, draws: Draws, wide: str | None = None) -> Operands:
        dtype, terms = subject.dtype, max(case.k, case.n if subject.differentiable else 0)
        limit = 1 if wide else largest_product(terms, dtype, subject.arithmetic)
        weights = random_weights(case, dtype, draws, whole=True)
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

    def extremes(
        self, subject: Subject, fit: Callable[[QgemmCase], QgemmCase | None], draws: Draws
    ) -> Iterator[Trial[QgemmCase]]:
        exact, levels = is_exact_on_integers(subject.arithmetic), 1 << (subject.bits or 4)
        for case in filter(None, map(fit, (ALIGNED, replace(ALIGNED, m=1)))):
            operands = scaled(self.random(case, subject, draws), scales=4 - case.bits)
            for x, scales in far_exponents(subject.dtype):
                yield Trial(case, scaled(operands, x=x, scales=scales), label=f"x times 2^{x}, scales times 2^{scales}")
            signs = draws.integers(operands["scales"].shape, subject.dtype, -1, 1)
            yield Trial(case, operands | {"scales": operands["scales"] * signs}, label="negative and zero scales")
            yield Trial(case, operands | {"x": operands["x"] * 0}, label="x all zero")
        if table := fit(QgemmCase(levels, 256, max(levels, 64), 128, zero_points=True)):
            operands = scaled(self.whole(table, subject, draws))
            operands |= {"x": torch.eye(table.m, table.k, dtype=subject.dtype)}
            operands["codes"][:] = torch.arange(table.k) % levels
            if table.zero_points:
                operands["zeros"][:] = torch.arange(table.n)[:, None] % levels
            yield Trial(table, operands, exact, label="every code with every zero point")
        for m in (1, 16):
            if exact and (long := fit(QgemmCase(m, 1024, 64, 128))):
                yield _cancelling(long, subject.dtype, draws)

    def prepare(self, subject: Subject, case: QgemmCase, operands: Operands) -> Callable[[QgemmCase, Operands], Any]:
        product = subject.function(_weights(case, operands))
        return lambda case, operands: product(operands["x"])

    def references(self, case: QgemmCase, operands: Operands) -> dict[str, Reference]:
        weights = _weights(case, operands)
        gradient = {"x": gradient_reference(operands[UPSTREAM], weights)} if UPSTREAM in operands else {}
        return {OUTPUT: reference(operands["x"], weights)} | gradient

    def parts(self, trial: Trial[QgemmCase]) -> Iterator[Trial[QgemmCase]]:
        rows = {name: tensor for name, tensor in trial.operands.items() if name in ("x", UPSTREAM)}
        for m in (1, 3 * trial.case.m):
            resized = {name: tensor.repeat(3, 1)[:m] for name, tensor in rows.items()}
            yield Trial(replace(trial.case, m=m), trial.operands | resized)


def _named(x: torch.Tensor, weights: Weights) -> Operands:
    return {"x": x} | {name: getattr(weights, name) for name in Qgemm.packed}


def _weights(case: QgemmCase, operands: Operands) -> Weights:
    return Weights(operands["codes"], operands["scales"], operands["zeros"], operands["group_index"], case.bits)


def _cancelling(case: QgemmCase, dtype: torch.dtype, draws: Draws) -> Trial[QgemmCase]:
    """The second half of the columns takes back all that the first half adds, but for one product."""
    x, steps = draws.integers((case.m, case.k), dtype, 1, 3), draws.integers((case.n, case.k), torch.int64, 1, 3)
    half = case.k // 2
    x[:, half:], steps[:, half:] = x[:, :half], -steps[:, :half]
    steps[:, 0] += 1
    operands = _named(x * 512, random_weights(case, dtype, draws))
    operands |= {"codes": (steps + 2 ** (case.bits - 1)).byte(), "scales": torch.full_like(operands["scales"], 32)}
    return Trial(case, operands, exact=True, label="partial sums far beyond fp16's range")
