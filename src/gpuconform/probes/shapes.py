"""Probes that vary the shape, the parameters and the layout."""

from dataclasses import replace

from gpuconform.operators.definition import PAST_THE_GRID, longest_axis
from gpuconform.probes.layouts import layouts_of
from gpuconform.probes.runner import ProbeRunner

MAX_ELEMENTS_WITH_GRADIENTS = 2**22


def typical_cases(runner: ProbeRunner) -> None:
    for case in runner.fitted(runner.cases.typical):
        runner.check(runner.random(case))
        runner.check(runner.exact_or_random(case))


def several_tiles(runner: ProbeRunner) -> None:
    for case in runner.fitted(runner.cases.several_tiles):
        runner.check(runner.exact_or_random(case))


def tile_tails(runner: ProbeRunner) -> None:
    for case in runner.fitted(runner.cases.tails)[:: runner.case_stride]:
        runner.check(runner.exact_or_random(case))


def parameter_combinations(runner: ProbeRunner) -> None:
    for case in runner.fitted(runner.cases.combinations)[:: runner.case_stride]:
        runner.check(runner.random(case))


def past_the_grid(runner: ProbeRunner) -> None:
    changes = [{}, *runner.cases.other_paths] if runner.strength > 2 else [{}]
    cases = (replace(case, **change) for change in changes for case in runner.cases.past_the_grid)
    for case in runner.fitted(dict.fromkeys(cases)):
        if longest_axis(case) >= PAST_THE_GRID:
            trial = runner.exact_or_random(case)
            runner.check(
                trial if runner.operator.elements(case) <= MAX_ELEMENTS_WITH_GRADIENTS else trial.forward_only()
            )


def views(runner: ProbeRunner) -> None:
    """Give the subject one operand at a time in each layout."""
    for case in runner.fitted(runner.cases.typical[:2])[:: runner.case_stride]:
        trial = runner.exact_or_random(case)
        runner.check(trial)
        for name, tensor in trial.operands.items():
            for layout in layouts_of(tensor):
                runner.check(trial, {name: layout})
