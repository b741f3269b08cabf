"""What the layers of every format have: a name, a size, and an id for tests."""

import hashlib
import re
from dataclasses import dataclass

MAX_ID_LENGTH = 96


@dataclass(frozen=True)
class Layer:
    name: str
    n: int
    k: int

    @property
    def id(self) -> str:
        """The layer's name if `-k` can spell it, and otherwise a sanitized name with a hash that keeps it unique."""
        plain = re.sub(r"[^A-Za-z0-9_.]", "_", self.name)[-MAX_ID_LENGTH:]
        if plain and plain == self.name:
            return plain
        return f"{plain or 'layer'}+{hashlib.sha256(self.name.encode()).hexdigest()[:16]}"


def in_model_order(name: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(8), name), name
