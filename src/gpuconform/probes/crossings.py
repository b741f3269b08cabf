"""Probes that vary several things at once, as real faults need: layouts or values, and all that selects a code path."""

import itertools
import random
from dataclasses import replace
from typing import Any

from gpuconform.operators.covering import CaseSpace
from gpuconform.operators.definition import Operands
from gpuconform.probes.layouts import FAMILIES
from gpuconform.probes.memory import guarded
from gpuconform.probes.runner import ProbeRunner

MIXED = "mixed"
VIEWS = (
    *((family, only_shared) for family in FAMILIES for only_shared in (True, False)),
    (MIXED, False),
)
"""Each is a family of layouts, and whether only shared operands take it: an expanded x would hide a wrong row."""

LAYOUTS_OF_MODELS = ("channels-last", "with axes 1 and 2 swapped")
"""Whole models keep their tensors in these, so kernels have paths for them alone."""


def crossed_views(runner: ProbeRunner) -> None:
    """Several operands are views at once, under each tile tail and each parameter, with gradients and without."""
    for case, (family, only_shared) in _crossed(runner, runner.cases.for_views, VIEWS):
        trial = runner.exact_or_random(case)
        viewed = {
            name: t for name, t in trial.operands.items() if name in runner.operator.shared_operands or not only_shared
        }
        runner.check(trial, _layouts(runner, viewed, family, random.Random(str(trial))), also_forward=True)
    for case, layout in _crossed(runner, runner.cases.for_views, LAYOUTS_OF_MODELS) if runner.strength > 2 else ():
        trial = runner.exact_or_random(case)
        if layouts := {name: layout for name, t in trial.operands.items() if layout in runner.layouts_of(name, t)}:
            runner.check(trial, layouts, also_forward=True)


def crossed_values(runner: ProbeRunner) -> None:
    """Each pattern of extreme values meets each code path, with gradients and without.

    A subject with a `case_stride` is slow to set up a new shape, so it meets every pattern on a few shapes. A declared
    operator has many patterns, and each then takes one of those shapes. The deep level adds the other shapes.
    """
    patterns, space = runner.operator.patterns(runner.subject), runner.cases.for_values
    few = runner.fitted(space.diagonal()) if runner.subject.case_stride > 1 else []
    pairs = list(zip(itertools.cycle(few), patterns) if runner.subject.variant else itertools.product(few, patterns))
    if runner.case_stride == 1:
        pairs += _crossed(runner, space, list(patterns))
    for case, label in dict.fromkeys(pairs):
        if (trial := patterns[label](runner.random(case))) and runner.accepts(trial.case):
            runner.check(replace(trial, label=label), also_forward=True)


def degenerate_shapes(runner: ProbeRunner) -> None:
    """Sizes of 1, and outputs that no operand reaches. Those are easily left unwritten, so fresh memory is NaN."""
    for case in runner.fitted(runner.cases.degenerate.cases(runner.strength), runner.case_stride):
        trial = runner.exact_or_random(case)
        guarded(runner, trial)
        if runner.subject.differentiable:
            guarded(runner, replace(trial.forward_only(), label=f"{trial.label}, no gradient"))


def _crossed(runner: ProbeRunner, space: CaseSpace[Any], values: Any) -> list[tuple[Any, Any]]:
    """Pair cases with `values`. A subject with a `case_stride` gets fewer cases, and still every value."""
    rows = list(space.crossed_with(values, runner.strength))
    by_value = [[case for case, its_value in rows if its_value == value] for value in values]
    kept = (
        (case, value)
        for turn, (value, cases) in enumerate(zip(values, by_value, strict=True))
        for case in cases[turn % min(runner.case_stride, len(cases)) :: runner.case_stride]
    )
    return list(dict.fromkeys((fitted, value) for case, value in kept if (fitted := runner.fit(case))))


def _layouts(runner: ProbeRunner, operands: Operands, family: str, chance: random.Random) -> dict[str, str]:
    """All operands that can take it get the same layout of the family, and the others another of it."""
    order = chance.sample(FAMILIES[family], len(FAMILIES[family])) if family != MIXED else []
    layouts = {}
    for name, tensor in operands.items():
        if not (possible := runner.layouts_of(name, tensor)):
            continue
        if layout := next((one for one in order if one in possible), None) if order else chance.choice(possible):
            layouts[name] = layout
    return layouts
