"""Marks each step of a convolution algorithm with its stage, so that the stages can be timed apart."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class ConvStage(enum.Enum):
    CONVOLUTION = "convolution"
    """This stage makes the products of inputs and weights, in whatever domain, and their sums."""

    OVERHEAD = "overhead"
    """This stage is everything else: unrolling, tiling, transforms, changes of layout, a separate bias."""


class RecordedStep(NamedTuple):
    """One recorded call. Repeating it does the same work on the same tensors, and may spoil the output."""

    stage: ConvStage
    repeat: Callable[[], object]


_recorded: ContextVar[list[RecordedStep] | None] = ContextVar("recorded", default=None)


def convolution(function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    return _run(ConvStage.CONVOLUTION, partial(function, *args, **kwargs))


def overhead(function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    return _run(ConvStage.OVERHEAD, partial(function, *args, **kwargs))


@contextmanager
def recording() -> Iterator[list[RecordedStep]]:
    """Lists the steps that run in the context, and keeps their tensors alive. Only our own algorithms mark any."""
    steps: list[RecordedStep] = []
    token = _recorded.set(steps)
    try:
        yield steps
    finally:
        _recorded.reset(token)


def _run(stage: ConvStage, call: Callable[[], Result]) -> Result:
    """Runs one step, which must not mark steps of its own."""
    if (steps := _recorded.get()) is not None:
        steps.append(RecordedStep(stage, call))
    return call()
