"""Convolution, as the probes see it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from gpuconform.numerics.arithmetic import Fft, Winograd
from gpuconform.numerics.bounds import usable_transforms
from gpuconform.numerics.draws import RandomSource
from gpuconform.numerics.exact import is_exact_on_integers, largest_product, widest_operand
from gpuconform.numerics.reference import ConvGeometry, Reference
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs, integer_inputs, random_inputs
from gpuconform.operators.conv2d.probe_cases import CASES
from gpuconform.operators.conv2d.reference import references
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
from gpuconform.operators.subjects import Subject


class Conv(Operator[ConvCase]):
    name = "conv"
    case_type = ConvCase
    nan_propagating = ("x", "weight", "bias")
    shared_operands = ("weight", "bias")
    differentiated = ("x", "weight", "bias")
    cases = CASES

    def looser(self, subject: Subject) -> Iterator[tuple[str, Subject]]:
        yield from with_arithmetic(subject, bias="after-rounding")
        for transform in (Fft(), Winograd(2, filter_size=3), Winograd(4, filter_size=3)):
            yield from with_arithmetic(subject, transform=transform)
        yield from super().looser(subject)

    def substitutes(self, case: ConvCase) -> dict[str, list[Any]]:
        def squares(*sides: int) -> list[tuple[int, int]]:
            return [(side, side) for side in sides]

        heights, widths = map(sizes_near, case.size)
        return {
            "bias": [False, True],
            "dilation": squares(1, 2),
            "stride": squares(1, 2, 4, 14, 16),
            "groups": [1, case.in_channels, 2, 4, 8, 32],
            "filter_size": [*squares(3, 1, 5, 7, 2, 4, 11, 14, 16), (1, 3), (1, 4), (3, 1)],
            "padding": [*squares(0, 1, 2, 3), (0, 1), (1, 0)],
            **{name: sizes_near(getattr(case, name)) for name in ("in_channels", "out_channels", "batch")},
            "size": [*zip(heights[:6], widths[:6], strict=True), (1, widths[0]), *squares(*widths)],
        }

    def is_valid(self, case: ConvCase) -> bool:
        lengths = (case.batch, case.in_channels, case.out_channels, case.groups, *case.size, *case.filter_size)
        if min(*lengths, *case.stride, *case.dilation) < 1 or min(case.padding) < 0:
            return False
        return min(case.out_size) > 0 and not (case.in_channels % case.groups or case.out_channels % case.groups)

    def elements(self, case: ConvCase) -> int:
        return max(map(math.prod, (case.x_shape, case.weight_shape, case.out_shape)))

    def draw_case(self, integer: Callable[[int, int], int]) -> ConvCase:
        def pair(low: int, high: int) -> tuple[int, int]:
            return integer(low, high), integer(low, high)

        groups = integer(1, 4)
        channels = groups * integer(1, 40 // groups), groups * integer(1, 40 // groups)
        taps, stride, dilation = (pair(1, 7), pair(1, 4), pair(1, 3)) if integer(0, 3) < 3 else ((3, 3), (1, 1), (1, 1))
        # Padding makes many kernels copy their input first, which hides what they do with a view.
        padding = pair(0, 5) if integer(0, 2) else (0, 0)
        case = ConvCase(integer(1, 4), *channels, (0, 0), taps, stride, padding, dilation, groups, integer(0, 1) > 0)
        height, width = (max(1, case.window[axis] - 2 * case.padding[axis]) + integer(0, 30) for axis in (0, 1))
        return replace(case, size=(height, width))

    def random(self, case: ConvCase, subject: Subject, draws: RandomSource) -> Operands:
        operands = random_inputs(case, subject.dtype, draws).named
        return operands | ({UPSTREAM: draws.normal(case.out_shape, subject.dtype)} if subject.differentiable else {})

    def integer_inputs(
        self, case: ConvCase, subject: Subject, draws: RandomSource, wide: str | None = None
    ) -> Operands:
        dtype, terms = subject.dtype, case.terms
        if subject.differentiable:
            terms = max(terms, case.batch * math.prod(case.out_size), case.out_channels * math.prod(case.filter_size))
        limit = 1 if wide else largest_product(terms, dtype, subject.arithmetic)
        operands = integer_inputs(case, dtype, draws, limit).named
        if subject.differentiable:
            operands[UPSTREAM] = draws.integers(case.out_shape, dtype, -math.isqrt(limit), math.isqrt(limit))
        if wide:
            widest = widest_operand(terms, dtype, subject.arithmetic)
            # In sixty-fourths, sums of the widest fp16 numbers stay finite.
            unit = 1 / 64 if dtype == torch.float16 else 1
            operands[wide] = draws.integers(operands[wide].shape, dtype, -widest, widest) * unit
        return operands

    def patterns(self, subject: Subject) -> dict[str, ValuePattern]:
        headroom = bool(subject.arithmetic.transforms) or subject.arithmetic.operands == "3xtf32"
        return product_patterns(subject, "x", "weight", headroom) | {
            "all positive": transforming(x=torch.abs, weight=torch.abs, bias=torch.abs),
            "x after ReLU": transforming(x=torch.relu),
            "a large bias": scaled_by_powers(bias=10),
        }

    def special_trials(
        self, subject: Subject, fit: Callable[[ConvCase], ConvCase | None], draws: RandomSource
    ) -> Iterator[Trial[ConvCase]]:
        long = replace(self.cases.long_sums[0], bias=False)
        for case in map(fit, (long, replace(long, batch=1, size=(1, 1)), replace(long, filter_size=(1, 1)))):
            if case and is_exact_on_integers(subject.arithmetic) and case.groups == 1 and not case.in_channels % 2:
                yield _cancelling(case, subject.dtype, draws)

    def prepare(self, subject: Subject, case: ConvCase, operands: Operands) -> Callable[[ConvCase, Operands], Any]:
        return lambda case, operands: subject.function(*_inputs(case, operands))

    def references(self, case: ConvCase, operands: Operands) -> dict[str, Reference]:
        return references(case, operands)

    def sample_axes(self, case: ConvCase) -> Iterator[SampleAxis]:
        yield SampleAxis("sample", {"x": 0}, {OUTPUT: 0})

    def other_batches(self, trial: Trial[ConvCase]) -> Iterator[Trial[ConvCase]]:
        first = {name: tensor[:1] for name, tensor in trial.operands.items() if name in ("x", UPSTREAM)}
        yield Trial(replace(trial.case, batch=1), trial.operands | first)

    def nan_reach(
        self, case: ConvCase, subject: Subject, operand: str, index: tuple[int, ...], hit: torch.Tensor
    ) -> torch.Tensor:
        dense = case.stride == case.dilation == (1, 1)
        transforms = usable_transforms(subject.arithmetic, ConvGeometry(0, case.filter_size, dense, 0, lambda _: hit))
        if operand != "x" or not transforms:
            return hit
        tiles = [transform.tile for transform in transforms if isinstance(transform, Winograd)]
        if dense and len(tiles) == len(transforms):
            return functional.max_pool2d(hit.float(), 2 * max(tiles) - 1, 1, max(tiles) - 1) > 0
        sample = torch.zeros_like(hit)
        sample[index[0]] = True
        return sample


def _inputs(case: ConvCase, operands: Operands) -> ConvInputs:
    tensors = operands["x"], operands["weight"], operands.get("bias")
    return ConvInputs(*tensors, case.stride, case.padding, case.dilation, case.groups)


def _cancelling(case: ConvCase, dtype: torch.dtype, draws: RandomSource) -> Trial[ConvCase]:
    """The second half of the channels takes back all that the first half adds, but for one product."""
    x, weight = draws.integers(case.x_shape, dtype, 1, 3), draws.integers(case.weight_shape, dtype, 1, 3)
    half = case.in_channels // 2
    x[:, half:], weight[:, half:] = x[:, :half], -weight[:, :half]
    weight[:, 0, 0, 0] += 1
    operands = {"x": x * 128, "weight": weight * 128} | ({"bias": x.new_zeros(case.out_channels)} if case.bias else {})
    return Trial(case, operands, exact=True, label="partial sums far beyond fp16's range")
