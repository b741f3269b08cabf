"""Messages about a checkpoint, whose names and values may be any text."""

from pathlib import Path

from gpuconform.outcomes import Stop, escaped

LONGEST_QUOTE = 200


class BadCheckpoint(Stop):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(escaped(f"{path}: {cause}"))


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= LONGEST_QUOTE else f"{text[:LONGEST_QUOTE]}..."
