"""Ending a test that has failed: what it says about its subject, and where a debugger stops."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from gpuconform.operators.definition import Operands
from gpuconform.probes.failed_call import FailedCall
from gpuconform.probes.tracebacks import down_to_the_subject
from gpuconform.testing.reproducer.harness import Reproducer
from gpuconform.testing.reproducer.script import write_reproducer

VARIABLE = "GPUCONFORM_REPRODUCERS"


def reproducer_note(
    failed: FailedCall, name: str, folder: str | Path | None = None, how: str = f"set {VARIABLE}"
) -> str:
    """Write a reproducer if a folder is given, here or by the environment. Otherwise say `how` to give one."""
    if folder := folder or os.environ.get(VARIABLE):
        return write_reproducer(failed, Path(folder).absolute(), name)
    return f"To write this failure out as a standalone script, {how}=DIR."


def traceback_among(calls: Sequence[FailedCall]) -> str:
    return next((call.traceback for call in calls if call.traceback and not call.finding.known_fault), "")


def raise_for_debugger(failure: BaseException, calls: Sequence[FailedCall]) -> NoReturn:
    """Raise a failure from the subject's own frame if that raised, and otherwise from one that holds the call."""
    __tracebackhide__ = True
    for call in calls:
        if call.error and not call.finding.known_fault and (frames := down_to_the_subject(call.error)):
            raise failure.with_traceback(frames)
    if not calls:
        raise failure
    call, operands = calls[0], dict(calls[0].operands)
    # After a crash, the device can hold nothing.
    if call.is_whole and not call.traceback:
        operands = {name: Reproducer.placed(operands[name], *place[1:]) for name, place in call.placements.items()}
    raise_beside(failure, call, operands)


def raise_beside(failure: BaseException, call: FailedCall, operands: Operands) -> NoReturn:
    """In a debugger, see `operands`, `output` and `reference`. `subject` is the function that was called."""
    subject, output, reference = call.subject.function, call.output, call.reference  # noqa: F841
    raise failure
