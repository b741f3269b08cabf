"""Probes that vary the values."""

from dataclasses import replace

import numpy as np
import torch

from gpuconform.operators.definition import OUTPUT, UPSTREAM, Trial
from gpuconform.probes.crossings import crossed_values
from gpuconform.probes.runner import ProbeRunner


def every_bit(bench: ProbeRunner) -> None:
    """In a short sum nothing hides a dropped low bit."""
    for case in bench.fitted(bench.cases.short_sums):
        trial = bench.random(case)
        bench.put(trial)
        for name in (*bench.operator.contagious, UPSTREAM):
            if name in trial.operands:
                bench.put(bench.sharpest(case, wide=name))


def long_sums(bench: ProbeRunner) -> None:
    for case in bench.fitted(bench.cases.long_sums):
        bench.put(bench.sharpest(case))
        bench.put(bench.random(case))


def extreme_values(bench: ProbeRunner) -> None:
    crossed_values(bench)
    for trial in bench.operator.extremes(bench.subject, bench.fit, bench.draws("extremes")):
        bench.put(trial)


def nan_footprint(bench: ProbeRunner) -> None:
    """One value that is not finite spoils every output that depends on it, and no other."""
    for case in bench.fitted(bench.cases.typical[:4]):
        operands = bench.random(case).forward_only().operands
        for name in (name for name in bench.operator.contagious if name in operands):
            shape = operands[name].shape
            places = ([0] * len(shape), [side // 2 for side in shape], [side - 1 for side in shape])
            for index, poison in zip(places, np.resize(bench.operator.poisons, 3), strict=True):
                _follow(bench, Trial(case, operands), name, tuple(index), float(poison))


def crosstalk(bench: ProbeRunner) -> None:
    """Every other sample is huge, or NaN. Those between must come out as if they were alone."""
    carrier, power = bench.operator.carrier, 9 if bench.subject.dtype == torch.float16 else 20
    for case in bench.fitted([*bench.cases.many_rows[: None if bench.device.is_gpu else 1], *bench.cases.typical]):
        quiet = bench.random(case).forward_only()
        reference = bench.references(quiet)[OUTPUT]
        for factor, label in ((2.0**power, "huge"), (torch.nan, "NaN")):
            loud = quiet.operands[carrier].clone()
            loud[1::2] *= factor
            trial = Trial(case, quiet.operands | {carrier: loud}, label=f"every other sample {label}")
            for _ in bench.attempt(trial):
                with bench.blame():
                    output = bench.call(trial, bench.place(trial.operands))[OUTPUT]
                    if (got := bench.on_host(output, reference)) is not None:
                        got = got.clone()
                        got[1::2] = reference.value[1::2]
                        bench.compare(got, reference, exact=False)


def _follow(bench: ProbeRunner, start: Trial[object], name: str, index: tuple[int, ...], poison: float) -> None:
    def holding(value: float) -> Trial[object]:
        changed = start.operands[name].clone()
        changed[index] = value
        return replace(start, operands=start.operands | {name: changed}, label=f"{value} in {name}{list(index)}")

    trial = holding(poison)
    clean, moved, spoiled = (bench.references(t)[OUTPUT] for t in (holding(0), holding(1), trial))
    allowed = bench.operator.reach(trial.case, bench.subject, name, index, ~spoiled.value.isfinite())
    for _ in bench.attempt(trial):
        with bench.blame():
            output = bench.call(trial, bench.place(trial.operands))[OUTPUT]
            if (got := bench.on_host(output, clean)) is not None:
                shown = got.isnan() if np.isnan(poison) else ~got.isfinite()
                lost = int(((moved.value != clean.value) & ~shown).sum())
                bench.require("NaN kept", not lost, f"hides it in {lost:,} outputs that depend on it")
                bench.compare(torch.where(allowed, clean.value.to(got.dtype), got), clean, exact=False)
