"""What kernel authors call from their own tests. Importing this needs no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def assert_conforms(
    subject: Callable[..., Any], formula: Callable[..., Any], /, *operands: Any, **parameters: Any
) -> None:
    """Raise AssertionError unless `subject` computes `formula` on these arguments, within the formula's own rounding.

    `formula` is an operator or any function in plain torch. Gradients are judged for each operand that requires one.
    `arithmetic=gpuconform.Arithmetic(...)` declares how the subject computes. The operands are left as they were.
    """
    __tracebackhide__ = True
    from gpuconform.testing.one_call import judge_call

    judge_call(subject, formula, operands, parameters)


def battery(
    *subjects: Callable[..., Any], level: str = "standard", seed: int = 0, reproducers: str | Path | None = None
) -> Callable[..., None]:
    """Return a pytest test for each probe, dtype and device of some registered functions: `test_mine = battery(mine)`.

    An operator stands for all of its subjects. Failures are written as scripts into the folder `reproducers`.
    """
    from gpuconform.testing.parametrized import battery_of

    return battery_of(subjects, level, seed, reproducers)
