"""Probes that vary the shape, the parameters and the layout."""

from dataclasses import replace

from gpuconform.operators.definition import PAST_THE_GRID, longest_axis
from gpuconform.probes.layouts import layouts_of
from gpuconform.probes.runner import ProbeRunner

MAX_ELEMENTS_WITH_GRADIENTS = 2**22


def typical_cases(bench: ProbeRunner) -> None:
    for case in bench.fitted(bench.cases.typical):
        bench.put(bench.random(case))
        bench.put(bench.sharpest(case))


def several_tiles(bench: ProbeRunner) -> None:
    for case in bench.fitted(bench.cases.several_tiles):
        bench.put(bench.sharpest(case))


def tile_tails(bench: ProbeRunner) -> None:
    for case in bench.fitted(bench.cases.tails)[:: bench.case_stride]:
        bench.put(bench.sharpest(case))


def parameter_combinations(bench: ProbeRunner) -> None:
    for case in bench.fitted(bench.cases.combinations)[:: bench.case_stride]:
        bench.put(bench.random(case))


def past_the_grid(bench: ProbeRunner) -> None:
    changes = [{}, *bench.cases.other_paths] if bench.strength > 2 else [{}]
    cases = (replace(case, **change) for change in changes for case in bench.cases.past_the_grid)
    for case in bench.fitted(dict.fromkeys(cases)):
        if longest_axis(case) >= PAST_THE_GRID:
            trial = bench.sharpest(case)
            bench.put(trial if bench.operator.elements(case) <= MAX_ELEMENTS_WITH_GRADIENTS else trial.forward_only())


def views(bench: ProbeRunner) -> None:
    """Each operand alone in each layout."""
    for case in bench.fitted(bench.cases.typical[:2])[:: bench.case_stride]:
        trial = bench.sharpest(case)
        bench.put(trial)
        for name, tensor in trial.operands.items():
            for layout in layouts_of(tensor):
                bench.put(trial, {name: layout})
