"""Probes that vary the values."""

from dataclasses import replace

import numpy as np
import torch

from gpuconform.operators.definition import OUTPUT, UPSTREAM, Trial
from gpuconform.probes.crossings import crossed_values
from gpuconform.probes.runner import ProbeRunner


def every_bit(runner: ProbeRunner) -> None:
    """Check that no low bit of an operand is dropped, on sums too short to hide it."""
    for case in runner.fitted(runner.cases.short_sums):
        trial = runner.random(case)
        runner.check(trial)
        for name in (*runner.operator.nan_propagating, UPSTREAM):
            if name in trial.operands:
                runner.check(runner.exact_or_random(case, wide=name))


def long_sums(runner: ProbeRunner) -> None:
    for case in runner.fitted(runner.cases.long_sums):
        runner.check(runner.exact_or_random(case))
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
    batched_input, power = runner.operator.batched_input, 9 if runner.subject.dtype == torch.float16 else 20
    for case in runner.fitted([*runner.cases.many_rows[: None if runner.device.is_gpu else 1], *runner.cases.typical]):
        quiet = runner.random(case).forward_only()
        reference = runner.references(quiet)[OUTPUT]
        for factor, label in ((2.0**power, "huge"), (torch.nan, "NaN")):
            loud = quiet.operands[batched_input].clone()
            loud[1::2] *= factor
            trial = Trial(case, quiet.operands | {batched_input: loud}, label=f"every other sample {label}")
            for _ in runner.unless_known_crash(trial):
                with runner.catching():
                    output = runner.call(trial, runner.place(trial.operands))[OUTPUT]
                    if (got := runner.on_host(output, reference)) is not None:
                        got = got.clone()
                        got[1::2] = reference.value[1::2]
                        runner.compare(got, reference, exact=False)


def _follow(runner: ProbeRunner, start: Trial[object], name: str, index: tuple[int, ...], poison: float) -> None:
    def holding(value: float) -> Trial[object]:
        changed = start.operands[name].clone()
        changed[index] = value
        return replace(start, operands=start.operands | {name: changed}, label=f"{value} in {name}{list(index)}")

    trial = holding(poison)
    clean, moved, spoiled = (runner.references(t)[OUTPUT] for t in (holding(0), holding(1), trial))
    allowed = runner.operator.nan_reach(trial.case, runner.subject, name, index, ~spoiled.value.isfinite())
    for _ in runner.unless_known_crash(trial):
        with runner.catching():
            output = runner.call(trial, runner.place(trial.operands))[OUTPUT]
            if (got := runner.on_host(output, clean)) is not None:
                shown = got.isnan() if np.isnan(poison) else ~got.isfinite()
                lost = int(((moved.value != clean.value) & ~shown).sum())
                runner.require("NaN kept", not lost, f"hides it in {lost:,} outputs that depend on it")
                runner.compare(torch.where(allowed, clean.value.to(got.dtype), got), clean, exact=False)
