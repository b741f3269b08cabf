"""Probes that vary the values."""

import itertools
from dataclasses import replace

import numpy as np
import torch

from gpuconform.core.outcomes import NotApplicable
from gpuconform.numerics.reference import Reference
from gpuconform.operators.definition import UPSTREAM, Trial
from gpuconform.probes.crossings import crossed_values
from gpuconform.probes.runner import ProbeRunner


def every_bit(runner: ProbeRunner) -> None:
    """Check that no low bit of an operand is dropped, on sums too short to hide it."""
    for case in runner.fitted(runner.cases.short_sums, 1 + runner.sampled):
        trial = runner.random(case)
        runner.check(trial)
        for name in (*runner.operator.nan_propagating, UPSTREAM):
            if name in trial.operands and ((wide := runner.exact_or_random(case, name)).exact or not runner.sampled):
                runner.check(wide)


def long_sums(runner: ProbeRunner) -> None:
    for case in runner.fitted(runner.cases.long_sums):
        runner.check(trial := runner.exact_or_random(case))
        if trial.exact or not runner.sampled:
            runner.check(runner.random(case))


def extreme_values(runner: ProbeRunner) -> None:
    crossed_values(runner)
    for trial in runner.operator.special_trials(runner.subject, runner.fit, runner.draws("extremes")):
        runner.check(trial)


def nan_footprint(runner: ProbeRunner) -> None:
    """One value that is not finite spoils every output that depends on it, and no other."""
    for case in runner.fitted(runner.cases.typical[:4]):
        operands = runner.random(case).forward_only().operands
        for name in (name for name in runner.operator.nan_propagating if name in operands):
            shape = operands[name].shape
            places = ([0] * len(shape), [side // 2 for side in shape], [side - 1 for side in shape])
            for index, poison in zip(places, np.resize(runner.operator.non_finite_values, 3), strict=True):
                _follow(runner, Trial(case, operands), name, tuple(index), float(poison))


def crosstalk(runner: ProbeRunner) -> None:
    """Every other sample is huge, or NaN. Those between must come out as if they were alone."""
    power = 9 if runner.subject.dtype == torch.float16 else 20
    many_rows = runner.cases.many_rows[: None if runner.device.is_gpu else 1]
    axes = {
        case: list(runner.operator.sample_axes(case)) for case in runner.fitted([*many_rows, *runner.cases.typical])
    }
    if axes and not any(axes.values()):
        raise NotApplicable(f"{runner.operator.name} has no axis along which samples are apart")
    for case in axes:
        quiet = runner.random(case).forward_only()
        for axis, (factor, label) in itertools.product(axes[case], ((2.0**power, "huge"), (torch.nan, "NaN"))):
            loud = {name: quiet.operands[name].to(torch.float64, copy=True) for name in axis.operands}
            for name, tensor in loud.items():
                tensor.movedim(axis.operands[name], 0)[1::2] *= factor
            loud = {name: tensor.to(quiet.operands[name].dtype) for name, tensor in loud.items()}
            trial = Trial(case, quiet.operands | loud, label=f"every other {axis.label} {label}")
            for _ in runner.unless_known_crash(trial):
                with runner.catching():
                    outputs, references = runner.call(trial, runner.place(trial.operands)), runner.references(quiet)
                    for name, dim in axis.outputs.items():
                        if (got := runner.on_host(outputs.get(name), references[name], name)) is not None:
                            ignored = torch.zeros(got.shape, dtype=torch.bool)
                            ignored.movedim(dim, 0)[1::2] = True
                            runner.compare(_right_at(ignored, got, references[name]), references[name], False, name)


def _follow(runner: ProbeRunner, start: Trial[object], name: str, index: tuple[int, ...], poison: float) -> None:
    def holding(value: float) -> Trial[object]:
        changed = start.operands[name].clone()
        changed[index] = value
        return replace(start, operands=start.operands | {name: changed}, label=f"{value} in {name}{list(index)}")

    # A formula's kernels may mark a spoiled value by infinity, as FlashAttention does a log-sum-exp.
    trial, strictly_nan = holding(poison), np.isnan(poison) and not runner.subject.variant
    for _ in runner.unless_known_crash(trial):
        with runner.catching():
            # This is another value than the one that was drawn, and one that most restricted operands may take.
            other = holding(float(start.operands[name][index]) / 2 + 0.3)
            clean, moved, spoiled = map(runner.references, (start, other, trial))
            outputs = runner.call(trial, runner.place(trial.operands))
            for output, reference in clean.items():
                if (got := runner.on_host(outputs.get(output), reference, output)) is None:
                    return
                hit, depends = ~spoiled[output].value.isfinite(), moved[output].value != reference.value
                allowed = runner.operator.nan_reach(
                    trial.case, runner.subject, name, index, hit & reference.value.isfinite()
                )
                shown = got.double().isnan() if strictly_nan else ~got.double().isfinite()
                lost = int((depends & hit & ~shown).sum())
                runner.require("NaN kept", not lost, f"hides it in {lost:,} outputs that depend on it")
                allowed |= depends | (spoiled[output].value != reference.value)
                runner.compare(_right_at(allowed, got, reference), reference, False, output)


def _right_at(places: torch.Tensor, got: torch.Tensor, reference: Reference) -> torch.Tensor:
    """Put the right answer in the places that are not to be judged."""
    return reference.value.to(got.dtype).where(places, got)
