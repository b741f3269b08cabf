"""Probes that vary the shape, the parameters and the layout."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpuconform.operators.definition import PAST_THE_GRID, describe_case, longest_axis
from gpuconform.probes.memory import guarded
from gpuconform.probes.runner import ProbeRunner

MAX_ELEMENTS_WITH_GRADIENTS = 2**22


def typical_cases(runner: ProbeRunner) -> None:
    for case in runner.fitted(runner.cases.typical):
        runner.check(runner.random(case))
        runner.check(runner.exact_or_random(case))


def own_case(runner: ProbeRunner, fields: Mapping[str, Any]) -> None:
    """Judge a case of the subject's author as it is: if the subject declines it, it is not replaced."""
    for case in runner.operator.own_cases(fields, runner.subject):
        if reason := runner.operator.why_undefined(case):
            runner.fail("own case", f"the formula has no answer for {describe_case(case)}: {reason}")
        elif not runner.accepts(case):
            runner.fail("own case", f"{runner.subject.id} declines {describe_case(case)}, which is among its cases")
        else:
            runner.check(runner.random(case), also_forward=True)
            guarded(runner, runner.exact_or_random(case))


def several_tiles(runner: ProbeRunner) -> None:
    for case in runner.fitted(runner.cases.several_tiles, runner.case_stride if runner.sampled else 1):
        runner.check(runner.exact_or_random(case))


def tile_tails(runner: ProbeRunner) -> None:
    for case in runner.fitted(runner.cases.tails, runner.case_stride):
        runner.check(runner.exact_or_random(case))


def parameter_combinations(runner: ProbeRunner) -> None:
    for case in runner.fitted(runner.cases.combinations, runner.case_stride):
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
    for case in runner.fitted(runner.cases.typical[:2], runner.case_stride):
        trial = runner.exact_or_random(case)
        runner.check(trial)
        for name, tensor in trial.operands.items():
            for layout in runner.layouts_of(name, tensor):
                runner.check(trial, {name: layout})
