"""The probe that lets Hypothesis draw shapes, parameters, layouts and seeds, and shrink what fails."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass
from typing import Any
from unittest.mock import patch

import pydantic

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import FatalError
from gpuconform.device.cache import cache_dir
from gpuconform.probes.layouts import layouts_of
from gpuconform.probes.runner import ProbeRunner

EXAMPLES = 100
MAX_CHOICE = 1023


@dataclass(frozen=True)
class Example:
    """All that was drawn for one trial. The elements follow from `seed`."""

    case: dict[str, Any]
    seed: int
    whole: bool
    layouts: dict[str, str]

    def __str__(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))


class _Failed(Exception):
    pass


def drawn_cases(bench: ProbeRunner) -> Example | None:
    """Judges every example, so that all failures are on record. Returns the smallest failing one that was found."""
    explore(bench, lambda example: replay(bench, example))
    if not bench.failures:
        return None
    failed: list[tuple[Example, list[Finding]]] = []

    def stop_at_a_failure(example: Example) -> None:
        with bench.apart() as failures:
            replay(bench, example)
        if failures:
            failed.append((example, failures))
            raise _Failed

    explore(bench, stop_at_a_failure)
    if not failed:
        return None
    example, failures = failed[-1]
    bench.failures = list(dict.fromkeys(failures + bench.failures))
    return example


def explore(bench: ProbeRunner, judge: Callable[[Example], None]) -> None:
    import hypothesis
    from hypothesis import strategies

    hypothesis.configuration.set_hypothesis_home_dir(cache_dir() / "hypothesis")

    @hypothesis.seed(bench.seed)
    @hypothesis.settings(
        max_examples=max(1, EXAMPLES // bench.case_stride**2),
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.data())
    def one_example(data: Any) -> None:
        def integer(low: int, high: int) -> int:
            return int(data.draw(strategies.integers(low, high)))

        if bench.context_lost or (case := bench.fit(bench.operator.draw_case(integer))) is None:
            return
        layouts, operands = {}, bench.random(case).operands
        for name in list(operands)[: integer(0, 1) * len(operands)]:
            choices = [None, *layouts_of(operands[name])]
            if layout := choices[integer(0, MAX_CHOICE) % len(choices)]:
                layouts[name] = layout
        fields = {name: value for name, value in asdict(case).items() if name != "name"}
        judge(Example(fields, integer(0, MAX_CHOICE), bool(integer(0, 1)), layouts))

    # A fault that comes and goes makes Hypothesis give up shrinking, and is a failure all the same.
    with suppress(_Failed, hypothesis.errors.Flaky), _without_harvested_constants():
        one_example()


def _without_harvested_constants() -> AbstractContextManager[object]:
    """Hypothesis mixes in literals of the loaded modules, so a seed would draw other cases after any import or edit.

    It has no setting for that.
    """
    from hypothesis.internal.conjecture import providers

    if not hasattr(providers, "_get_local_constants"):
        return nullcontext()
    return patch.object(providers, "_get_local_constants", lambda *_: providers._local_constants)


def read_example(text: str, bench: ProbeRunner) -> Example:
    problem = f"--example is no example of {bench.operator.name}"
    try:
        example = pydantic.TypeAdapter(Example).validate_json(text)
        operands = bench.random(pydantic.TypeAdapter(bench.operator.case_type).validate_python(example.case)).operands
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise FatalError(f"{problem}: {' > '.join(map(str, first['loc'])) or 'the text'}: {first['msg']}") from None
    for name, layout in example.layouts.items():
        if name not in operands or layout not in layouts_of(operands[name]):
            raise FatalError(f"{problem}: it has no operand {name!r} that can be {layout!r}")
    return example


def replay(bench: ProbeRunner, example: Example) -> None:
    case: Any = pydantic.TypeAdapter(bench.operator.case_type).validate_python(example.case)
    seed, bench.seed = bench.seed, example.seed
    try:
        trial = bench.sharpest(case) if example.whole else bench.random(case)
    finally:
        bench.seed = seed
    bench.put(trial, example.layouts)
