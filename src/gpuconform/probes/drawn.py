"""The probe that draws shapes, parameters, layouts and seeds at random, and shrinks the first case that fails."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import pydantic

from gpuconform.core.outcomes import FatalError
from gpuconform.probes.runner import ProbeRunner

EXAMPLES = 100
MAX_SEED = 1023
MAX_SHRINKING_TRIALS = 300
CHANCE_OF_AN_END = 0.2
"""The chance that a choice is the lowest or the highest of its range, where faults gather."""

Choices = tuple[int, ...]
"""The integers that an example is made from, each counted from the low end of its range. Smaller ones are simpler."""


@dataclass(frozen=True)
class Example:
    """One drawn trial, in the form that `--example` takes.

    The operands' values follow from `seed`, and with `whole` they are integers that have an exact answer.
    """

    case: dict[str, Any]
    seed: int
    whole: bool
    layouts: dict[str, str]

    def __str__(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))


def drawn_cases(runner: ProbeRunner) -> Example | None:
    """Judge every example, so that all failures are on record. Return the smallest failing one that was found."""
    first_failing = None
    for choices, example in examples(runner):
        replay(runner, example)
        if runner.failures and not first_failing:
            first_failing = choices, example
    return first_failing and _shrink(runner, *first_failing)


def examples(runner: ProbeRunner) -> Iterator[tuple[Choices, Example]]:
    """Yield the examples of the runner's seed. They are the same on every machine and every version of Python."""
    chance = random.Random(runner.seed)

    def choose(position: int, highest: int) -> int:
        if chance.random() < CHANCE_OF_AN_END:
            return highest * (chance.random() < 0.5)
        return int(chance.random() * (highest + 1))

    for _ in range(max(1, EXAMPLES // runner.case_stride**2)):
        if drawn := _example(runner, choose):
            yield drawn


def _example(runner: ProbeRunner, choose: Callable[[int, int], int]) -> tuple[Choices, Example] | None:
    """Make an example from `choose(position, highest)`, or return None if the subject takes no case near it."""
    choices: list[int] = []

    def integer(low: int, high: int) -> int:
        choices.append(choose(len(choices), high - low))
        return low + choices[-1]

    if (case := runner.fit(runner.operator.draw_case(integer))) is None:
        return None
    seed, integers, layouts = integer(0, MAX_SEED), bool(integer(0, 1)), {}
    for name, operand in runner.random(case).operands.items() if integer(0, 1) else ():
        possible = [None, *runner.layouts_of(name, operand)]
        if layout := possible[integer(0, len(possible) - 1)]:
            layouts[name] = layout
    return tuple(choices), Example(runner.operator.fields_of(case), seed, integers, layouts)


def _shrink(runner: ProbeRunner, choices: Choices, example: Example) -> Example:
    """Lower one choice at a time while the example still fails. The smallest one's failures are put first."""
    tried, smallest_failures = {str(example)}, []
    candidates = _simpler(choices)
    while len(tried) < MAX_SHRINKING_TRIALS and not runner.context_lost and (wanted := next(candidates, None)):
        drawn = _example(runner, _following(wanted))
        if not drawn or str(drawn[1]) in tried:
            continue
        tried.add(str(drawn[1]))
        with runner.separate_failures() as failures:
            replay(runner, drawn[1])
        if failures:
            (choices, example), smallest_failures = drawn, failures
            candidates = _simpler(choices)
    runner.failures = list(dict.fromkeys(smallest_failures + runner.failures))
    return example


def _simpler(choices: Choices) -> Iterator[Choices]:
    """Yield the choices with one of them lowered: first to zero, then by half, and then by one."""
    for lower in (lambda choice: 0, lambda choice: choice // 2, lambda choice: choice - 1):
        for position, choice in enumerate(choices):
            if choice:
                yield (*choices[:position], lower(choice), *choices[position + 1 :])


def _following(choices: Choices) -> Callable[[int, int], int]:
    return lambda position, highest: min(choices[position], highest) if position < len(choices) else 0


def read_example(text: str, runner: ProbeRunner) -> Example:
    problem = f"--example is no example of {runner.operator.name}"
    try:
        example = pydantic.TypeAdapter(Example).validate_json(text)
        operands = runner.random(runner.operator.cases_from(example.case)[0]).operands
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise FatalError(f"{problem}: {' > '.join(map(str, first['loc'])) or 'the text'}: {first['msg']}") from None
    except ValueError as error:
        raise FatalError(f"{problem}: {error}") from None
    for name, layout in example.layouts.items():
        if name not in operands or layout not in runner.layouts_of(name, operands[name]):
            raise FatalError(f"{problem}: it has no operand {name!r} that can be {layout!r}")
    return example


def replay(runner: ProbeRunner, example: Example) -> None:
    case = runner.operator.cases_from(example.case)[0]
    seed, runner.seed = runner.seed, example.seed
    try:
        trial = runner.exact_or_random(case) if example.whole else runner.random(case)
    finally:
        runner.seed = seed
    runner.check(trial, example.layouts)
