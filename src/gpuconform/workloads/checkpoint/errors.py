"""Messages about a checkpoint, whose names and values may be any text."""

from pathlib import Path

from gpuconform.core.outcomes import FatalError, escaped

MAX_QUOTE_LENGTH = 200


class BadCheckpoint(FatalError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(escaped(f"{path}: {cause}"))


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= MAX_QUOTE_LENGTH else f"{text[:MAX_QUOTE_LENGTH]}..."
