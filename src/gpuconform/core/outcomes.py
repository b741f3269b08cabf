"""How a check or a run can end, and the exceptions that say so."""

from enum import IntEnum, StrEnum
from pathlib import Path
from typing import ClassVar, Literal

MAX_QUOTE_LENGTH = 200

Suspect = Literal["card", "library", "kernel", "suite"]
"""What a failure points to."""

SUSPECTS: dict[Suspect, str] = {
    "card": "the card",
    "library": "a vendor's library",
    "kernel": "the user's kernel",
    "suite": "an error in gpuconform itself",
}


class Verdict(StrEnum):
    """How one test ended."""

    CONFORMS = "conforms"
    FAILED = "failed"
    KNOWN_FAULT = "known-fault"
    NOT_APPLICABLE = "not-applicable"
    NO_BASELINE = "no-baseline"
    INCONCLUSIVE = "inconclusive"
    UNFIT = "unfit"
    NOT_RUN = "not-run"

    @property
    def unjudged(self) -> bool:
        """Whether the test should have had an answer and has none."""
        return self not in (Verdict.CONFORMS, Verdict.FAILED, Verdict.KNOWN_FAULT, Verdict.NOT_APPLICABLE)


class ExitCode(IntEnum):
    """How a run ended. The codes 2, 3 and 4 are pytest's own."""

    CONFORMS = 0
    FAILED = 1
    INTERRUPTED = 2
    INTERNAL_ERROR = 3
    BAD_INPUT = 4
    NOTHING_CHECKED = 5
    NOT_JUDGED = 6
    UNFIT = 7


ABORTED = (ExitCode.INTERRUPTED, ExitCode.INTERNAL_ERROR, ExitCode.BAD_INPUT)


class FatalError(Exception):
    """Ends a command with a message in place of a traceback."""

    def __init__(self, message: str, exit_code: ExitCode = ExitCode.BAD_INPUT) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class BadFile(FatalError):
    """Refuses a user's file, whose names and values may be any text."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(escaped(f"{path}: {cause}"))


class JudgeError(Exception):
    """The suite's own code failed while it judged, which says nothing about the subject."""


class CheckSkipped(Exception):
    """Ends a test with neither a pass nor a failure. The subclass is the typed reason."""

    verdict: ClassVar[Verdict]


class NotApplicable(CheckSkipped):
    """The check has no meaning here, so its absence takes nothing from the run."""

    verdict = Verdict.NOT_APPLICABLE


class NoBaseline(CheckSkipped):
    """There is no stored figure to hold the measurement against."""

    verdict = Verdict.NO_BASELINE


class Inconclusive(CheckSkipped):
    """The measurement was too noisy, or the sensor could not be read."""

    verdict = Verdict.INCONCLUSIVE


class NotRun(CheckSkipped):
    """The check applies, but nothing could be found to run it on."""

    verdict = Verdict.NOT_RUN


class BusyOrThrottled(CheckSkipped):
    """The GPU is busy or throttled, so the measurement says nothing about the stack. The verdict is "unfit"."""

    verdict = Verdict.UNFIT


def escaped(text: str) -> str:
    """Make a user's text safe for a message, by spelling out line breaks and a terminal's control codes."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= MAX_QUOTE_LENGTH else f"{text[:MAX_QUOTE_LENGTH]}..."
