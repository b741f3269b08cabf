"""Probes that vary several things at once, as real faults need: layouts or values, and all that selects a code path."""

import itertools
import random
from dataclasses import replace
from typing import Any

from gpuconform.operators.covering import Space
from gpuconform.operators.definition import Operands
from gpuconform.probes.layouts import FAMILIES, layouts_of
from gpuconform.probes.memory import guarded
from gpuconform.probes.runner import ProbeRunner

MIXED = "each its own"
VIEWS = (
    *((family, only_shared) for family in FAMILIES for only_shared in (True, False)),
    (MIXED, False),
)
"""A family of layouts, and whether only the shared operands take it. An expanded query or x would hide a wrong row."""

LAYOUTS_OF_MODELS = ("channels-last", "with axes 1 and 2 swapped")
"""Whole models keep their tensors in these, so kernels have paths for them alone."""


def crossed_views(bench: ProbeRunner) -> None:
    """Several operands are views at once, under each tile tail and each parameter, with gradients and without."""
    for case, (family, only_shared) in _crossed(bench, bench.cases.for_views, VIEWS):
        trial = bench.sharpest(case)
        viewed = {name: t for name, t in trial.operands.items() if name in bench.operator.shared or not only_shared}
        bench.put(trial, _layouts(viewed, family, random.Random(str(trial))), also_forward=True)
    for case, layout in _crossed(bench, bench.cases.for_views, LAYOUTS_OF_MODELS) if bench.strength > 2 else ():
        trial = bench.sharpest(case)
        if layouts := {name: layout for name, t in trial.operands.items() if layout in layouts_of(t)}:
            bench.put(trial, layouts, also_forward=True)


def crossed_values(bench: ProbeRunner) -> None:
    """Each pattern of extreme values meets each code path, with gradients and without.

    A subject that is thinned pays for new shapes and not for new values, so it meets every pattern on a few shapes.
    """
    patterns, space = bench.operator.patterns(bench.subject), bench.cases.for_values
    if bench.case_stride > 1:
        pairs = list(itertools.product(bench.fitted(space.diagonal()), patterns))
    else:
        pairs = _crossed(bench, space, list(patterns))
    for case, label in pairs:
        if (trial := patterns[label](bench.random(case))) and bench.accepts(trial.case):
            bench.put(replace(trial, label=label), also_forward=True)


def degenerate_shapes(bench: ProbeRunner) -> None:
    """Sizes of 1, and outputs that no operand reaches. Those are easily left unwritten, so fresh memory is NaN."""
    for case in bench.fitted(bench.cases.degenerate.cases(bench.strength))[:: bench.case_stride]:
        trial = bench.sharpest(case)
        guarded(bench, trial)
        if bench.subject.differentiable:
            guarded(bench, replace(trial.forward_only(), label=f"{trial.label}, no gradient"))


def _crossed(bench: ProbeRunner, space: Space[Any], values: Any) -> list[tuple[Any, Any]]:
    """A subject that is thinned still meets every one of the `values`."""
    rows = list(space.crossed_with(values, bench.strength))
    by_value = [[case for case, its_value in rows if its_value == value] for value in values]
    kept = (
        (case, value)
        for turn, (value, cases) in enumerate(zip(values, by_value, strict=True))
        for case in cases[turn % min(bench.case_stride, len(cases)) :: bench.case_stride]
    )
    return list(dict.fromkeys((fitted, value) for case, value in kept if (fitted := bench.fit(case))))


def _layouts(operands: Operands, family: str, chance: random.Random) -> dict[str, str]:
    """All operands that can take it get the same layout of the family, and the others another of it."""
    order = chance.sample(FAMILIES[family], len(FAMILIES[family])) if family != MIXED else []
    layouts = {}
    for name, tensor in operands.items():
        possible = layouts_of(tensor)
        if layout := next((one for one in order if one in possible), None) if order else chance.choice(possible):
            layouts[name] = layout
    return layouts
