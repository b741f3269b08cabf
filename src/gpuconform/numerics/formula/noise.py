"""Finding a formula's error budget by running it with noise of the size of each step's rounding.

The spread of the outputs over several runs is their budget. Unlike a sum of variances, this keeps the errors that many
values share, and those that cancel. docs/methods/formulas.md has the method.
"""

import functools
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.numerics.blocks import by_blocks
from gpuconform.numerics.bounds import roundoff, squared_budget_of_sums
from gpuconform.numerics.dependence import FP32_ROUNDOFF
from gpuconform.numerics.exact import is_exact_on_integers
from gpuconform.numerics.formula import steps
from gpuconform.numerics.formula.evaluation import Values, exact_step, run, starting_values
from gpuconform.numerics.formula.pointwise import pointwise_error
from gpuconform.numerics.formula.products import product_of
from gpuconform.numerics.formula.program import Kind, Program, Slot, Step, leaves
from gpuconform.numerics.formula.sums import accumulation_error, product_reference, sum_reference
from gpuconform.numerics.reference import MIN_RUNS, Reference, Spread

FLOAT64_ROUNDOFF = 2.0**-50
"""A float64 step gets eight roundoffs, since the reference rounds as much as the subject does."""

PURE_ERROR = 2.0**16
TIE_BREAKER = 2.0**-40
NORMAL_NUMBERS = 2**20
KEY_BITS = 16
COMPARED_OUTPUTS = 4096

NoisyRun = Callable[[int], Values]
"""Gives the outputs of the run with some number."""


@dataclass
class _Noise:
    """The largest error of each of a step's results. Results with the same key round the same way."""

    limit: Tensor
    keys: Tensor
    exact: Tensor | None
    pure_error_above: Tensor | None = None
    """For a sum: a result above this is so far from the exact one that it is all error."""


@dataclass(frozen=True)
class _Totals:
    """The sum of an output's squared deviations over some runs, and a sample of the deviations from each."""

    squares: Tensor
    samples: tuple[Tensor, ...]

    @functools.cached_property
    def free_errors(self) -> int:
        return _free_errors(torch.stack(self.samples))


def rounding_steps(program: Program) -> set[Step]:
    """Return the steps that add to a budget. The last rounding of an output does not: the checks take it exactly."""
    judged_in_float64 = any(slot.dtype == torch.float64 for slot in program.outputs.values())
    computed_with: set[int] = set()
    for step in reversed(program.steps):
        result = step.result
        passes_on = step.kind is Kind.EXACT and step.name not in steps.JUMPS and result.base not in computed_with
        for slot in step.inputs:
            if not (passes_on and slot.dtype == result.dtype):
                computed_with.add(slot.base)
    return {
        step
        for step in program.steps
        if step.rounds and (step.kind is not Kind.ROUND or step.result.base in computed_with)
        if judged_in_float64 or step.result.dtype != torch.float64
    }


class Sampler:
    """Draws the spread of some outputs of a program. `exact` holds their values with no noise."""

    def __init__(self, program: Program, outputs: Mapping[str, Slot], exact: Mapping[str, Tensor]) -> None:
        self._program, self._outputs, self._exact = program, outputs, exact
        self._totals: dict[tuple[Arithmetic, bool, bool, int], dict[str, _Totals]] = {}

    def spread(self, name: str, arithmetic: Arithmetic, on_gpu: bool, main_only: bool, runs: int) -> Spread:
        totals = self._after((arithmetic, on_gpu, main_only), runs)[name]
        return Spread(totals.squares, totals.free_errors)

    def _after(self, errors: tuple[Arithmetic, bool, bool], runs: int) -> dict[str, _Totals]:
        """Each doubling of the runs adds to those before it, so a verdict never depends on what was asked earlier."""
        if (key := (*errors, runs)) not in self._totals:
            first = runs // 2 if runs > MIN_RUNS else 0
            earlier = self._after(errors, first) if first else None
            with torch.no_grad():
                if errors not in _last_prepared.get(self, ()):
                    _last_prepared.clear()
                    _last_prepared[self] = {errors: _prepare(self._program, list(self._outputs.values()), *errors)}
                self._totals[key] = self._draw(_last_prepared[self][errors], range(first, runs), earlier)
        return self._totals[key]

    def _draw(self, noisy_run: NoisyRun, runs: range, earlier: dict[str, _Totals] | None) -> dict[str, _Totals]:
        squares = {
            name: earlier[name].squares.clone() if earlier else torch.zeros_like(value, dtype=torch.float64)
            for name, value in self._exact.items()
        }
        samples = {name: list(earlier[name].samples) if earlier else [] for name in self._exact}
        for values in map(noisy_run, runs):
            for name, slot in self._outputs.items():
                deviation = _deviation(values[slot.index], self._exact[name])
                squares[name].addcmul_(deviation, deviation)
                samples[name].append(deviation.take(_compared_positions(deviation.numel(), deviation.device)))
        return {name: _Totals(squares[name], tuple(samples[name])) for name in squares}


_last_prepared: WeakKeyDictionary[Sampler, dict[tuple[Arithmetic, bool, bool], NoisyRun]] = WeakKeyDictionary()
"""More runs are often asked for at once. Only one sampler keeps its steps' errors for that, since they are large."""


def _prepare(program: Program, outputs: list[Slot], arithmetic: Arithmetic, on_gpu: bool, main_only: bool) -> NoisyRun:
    """Find the error of each step, and the values that no error reaches."""
    wanted, needed, rounding = {slot.index for slot in outputs}, program.steps_for(outputs), rounding_steps(program)
    noisy = _main_steps(program, outputs, rounding) if main_only and is_exact_on_integers(arithmetic) else rounding
    tied = [slot for slot in program.operands if program.has_ties and slot.dtype.is_floating_point]
    varying, repeated, first_noisy = program.mutated | {slot.base for slot in tied}, [], set()
    for step in needed:
        varies = any(slot.base in varying for slot in step.inputs)
        if varies or step in noisy or step.result.base in varying:
            repeated.append(step)
            varying.update(slot.base for slot in step.results if slot)
            first_noisy.update([] if varies else [step])
    noises: dict[Step, _Noise] = {}
    sums_of_two: dict[Slot, Tensor] = {}
    narrowest = min((slot.dtype for slot in program.operands), key=_width)

    def measure(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = exact_step(program, step, args, kwargs)
        if step in noisy and (value := _only(result)).numel():
            limit, keys = _error_of(step, args, kwargs, value, arithmetic, on_gpu, narrowest, main_only)
            if step.name == "mul":
                limit = _distributed(limit, step, args, sums_of_two)
            elif step.name in ("add", "sub", "rsub"):
                sums_of_two[step.result] = limit
            reused = value if step in first_noisy and step.result.base not in program.mutated else None
            noises[step] = _Noise(limit, keys, reused, value.abs() * PURE_ERROR if step.name == "sum" else None)
        return result

    fixed = {slot.index for step in repeated for slot in step.inputs if slot.base not in varying}
    constants = run(needed, starting_values(program), fixed | wanted, measure)
    constants = {index: constants[index] for index in fixed | wanted}
    normal = _normal_numbers(
        max([1, *(n.limit.numel() for n in noises.values()), *(math.prod(s.shape) for s in tied)]),
        constants[outputs[0].index].device,
    )
    drawing = [step for step in needed if step in rounding and step.result.shape.numel()]

    def noisy_run(number: int) -> Values:
        source = _NoiseSource(normal, number, tied, drawing)
        values = constants | (starting_values(program) if program.mutated or tied else {})
        for slot in tied if not source.by_value else ():
            values[slot.index] = values[slot.index] * (1 + TIE_BREAKER * source.independent(slot, slot.shape))
        return run(repeated, values, wanted, functools.partial(_noisy_step, program, noises, source))

    return noisy_run


def _main_steps(program: Program, outputs: list[Slot], rounding: set[Step]) -> set[Step]:
    """Leave out the steps in fp32 wherever a rounding to 16 bits, thousands of times as large, reaches the output too.

    A sum of values that have such errors stays, since it may be one whose sign is turned.
    """
    coarse = {step for step in rounding if step.coarse or _width(step.result.dtype) == 2}
    reached = program.reached_by(coarse)
    sums = {step for step in rounding if step.name == "sum" and step.result.base in reached}
    return coarse | sums | rounding.intersection(program.steps_for(s for s in outputs if s.base not in reached))


class _NoiseSource:
    """The noise of one run.

    Equal values round alike, so their errors add up in step. Unequal paths to one value do not, so they may fail to
    cancel. Every other run therefore draws its noise by value, and the others by position.

    A sum that is zero in exact arithmetic, such as the gradient of a softmax's maximum, may cancel the errors of other
    steps. A kernel may leave it out, so half of the runs turn its sign.
    """

    def __init__(self, normal: Tensor, number: int, tied: list[Slot], drawing: list[Step]) -> None:
        self._normal, chance, self.by_value = normal, random.Random(number), number % 2 == 0
        self.flips_zero_sums = number % 4 >= 2
        # A step has the same noise whichever others are left out.
        self._offsets = {
            one: int(chance.random() * NORMAL_NUMBERS) for one in (*(() if self.by_value else tied), *drawing)
        }

    def independent(self, owner: Slot | Step, shape: torch.Size) -> Tensor:
        return self._normal.narrow(0, self._offsets[owner], shape.numel()).view(shape)

    def for_step(self, step: Step, noise: _Noise) -> Tensor:
        if not self.by_value:
            return self.independent(step, noise.limit.shape)
        return self._normal.narrow(0, self._offsets[step], 2**KEY_BITS).index_select(0, noise.keys).view_as(noise.limit)


def _noisy_step(
    program: Program,
    noises: Mapping[Step, _Noise],
    source: _NoiseSource,
    step: Step,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if (noise := noises.get(step)) is None:
        return exact_step(program, step, args, kwargs)
    if noise.exact is not None or step.kind is Kind.ROUND:
        value = torch.addcmul(
            args[0] if noise.exact is None else noise.exact, noise.limit, source.for_step(step, noise)
        )
    else:
        value = _only(exact_step(program, step, args, kwargs))
        if source.flips_zero_sums and noise.pure_error_above is not None:
            value = torch.where(value.abs() > noise.pure_error_above, -value, value)
        value.addcmul_(noise.limit, source.for_step(step, noise))
    return value if len(step.results) == 1 else [value if slot else None for slot in step.results]


def _error_of(
    step: Step,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    value: Tensor,
    arithmetic: Arithmetic,
    on_gpu: bool,
    narrowest: torch.dtype,
    plain: bool,
) -> tuple[Tensor, Tensor]:
    """Return the largest error of each result, with the result's sign, and the keys of the results."""
    dtype = step.result.dtype
    unit = FLOAT64_ROUNDOFF if dtype == torch.float64 else roundoff(dtype)
    coarse = narrowest if arithmetic.intermediates == "16-bit" else step.coarse
    stored = coarse if coarse and _width(coarse) == 2 < _width(dtype) else dtype
    # fp16 has gradual underflow. The others may be flushed to zero.
    floor = torch.finfo(stored).smallest_normal * (roundoff(stored) if stored == torch.float16 else 1)
    # Values within a quarter of a unit in the last place of each other round nearly alike.
    ignored_bits = max(0, 21 + round(math.log2(torch.finfo(stored).eps)))
    given = [argument for argument in args if isinstance(argument, Tensor)] if step.kind is Kind.POINTWISE else []
    if step.kind is Kind.PRODUCT or step.name == "sum":
        sums = (
            product_reference(step, args, value, plain=plain)
            if step.kind is Kind.PRODUCT
            else sum_reference(args, value, plain)
        )
        sums = _on_tensor_cores(sums, step, args, arithmetic, narrowest) if step.kind is Kind.PRODUCT else sums
        given, unit = [squared_budget_of_sums(sums, arithmetic, narrowest, on_gpu).sqrt_()], unit / FP32_ROUNDOFF
    elif step.kind is Kind.SUM:
        given, unit = [accumulation_error(step, args, kwargs, value)], roundoff(step.coarse) if step.coarse else unit

    def limit(value: Tensor, *parts: Tensor) -> Tensor:
        magnitude, rest = value.abs(), iter(parts)
        if step.kind is Kind.POINTWISE:
            error = pointwise_error(
                step.name, value, tuple(next(rest) if isinstance(a, Tensor) else a for a in args)
            ).mul_(unit)
        else:
            error = next(rest, magnitude) * unit
        if stored != dtype:
            error.add_(magnitude, alpha=roundoff(stored))
        return torch.maximum(error, magnitude.clamp_max_(floor)).nan_to_num_(0, 0, 0).copysign_(value)

    def key(value: Tensor) -> Tensor:
        words = value.abs().clamp_min_(floor).float().view(torch.int32).bitwise_right_shift_(ignored_bits)
        return words.mul_(-0x61C88647).bitwise_right_shift_(32 - KEY_BITS).bitwise_and_(2**KEY_BITS - 1)

    return by_blocks(limit, value, *given), by_blocks(key, value, dtype=torch.int32).reshape(-1)


def _distributed(limit: Tensor, step: Step, args: tuple[Any, ...], sums_of_two: Mapping[Slot, Tensor]) -> Tensor:
    """A kernel may take (x − m)·g as x·g − m·g. Each such product then has the difference's error anew."""
    for factor, other in zip(step.args, reversed(args), strict=True):
        if isinstance(factor, Slot) and factor in sums_of_two and isinstance(other, Tensor):
            limit = torch.hypot(limit, (sums_of_two[factor] * other).nan_to_num_(0, 0, 0)).copysign_(limit)
    return limit


def _on_tensor_cores(
    sums: Reference, step: Step, args: tuple[Any, ...], arithmetic: Arithmetic, narrowest: torch.dtype
) -> Reference:
    """A kernel may multiply in 16 bits or fewer and scale afterwards, though the formula scales its factors first."""
    if arithmetic.accumulator:
        product = product_of(step.name, args)
        sums = replace(
            sums, prevailing_sign=product.contract(product.first.sign(), product.second.sign()).abs_() / sums.terms
        )
    return replace(sums, factor_dtype=narrowest) if _width(narrowest) == 2 else sums


def _deviation(noisy: Tensor, exact: Tensor) -> Tensor:
    deviation = noisy.double() - exact.double()
    return deviation if deviation.sum().isfinite() else deviation.masked_fill_(~exact.isfinite(), 0)


def _free_errors(deviations: Tensor) -> int:
    """Estimate how many errors vary freely among an output's values: two runs then correlate by its inverse root."""
    scale = deviations.square().mean(0)
    normalized = deviations[:, scale > 0] / scale[scale > 0].sqrt()
    if not (count := normalized.shape[1]):
        return COMPARED_OUTPUTS
    worst = 0.0
    for runs in (normalized[::2], normalized[1::2]):
        correlations = (runs @ runs.T / count).fill_diagonal_(0)
        worst = max(worst, float(correlations.square().sum()) / (len(runs) * (len(runs) - 1)))
    return max(1, int(1 / max(worst, 1 / count)))


def _only(result: Any) -> Tensor:
    return result if type(result) is Tensor else next(leaf for leaf in leaves(result) if leaf is not None)


def _width(dtype: torch.dtype) -> int:
    """Order the dtypes in which a kernel may hold values. No kernel computes in integers or 8-bit floats."""
    return dtype.itemsize if dtype.is_floating_point and dtype.itemsize > 1 else 16


@functools.lru_cache(maxsize=64)
def _compared_positions(count: int, device: torch.device) -> Tensor:
    positions = np.random.default_rng(count).choice(count, min(count, COMPARED_OUTPUTS), replace=False, shuffle=False)
    return torch.as_tensor(positions, device=device)


def _normal_numbers(count: int, device: torch.device) -> Tensor:
    """Return normal numbers, enough for `count` of them to follow any offset. They repeat after an odd period."""
    period = _period(device)
    return period if count <= len(period) - NORMAL_NUMBERS else period.repeat(2 + count // len(period))


@functools.cache
def _period(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2 * NORMAL_NUMBERS + 17, generator=generator, dtype=torch.float32).to(device, torch.float64)
