"""Shortens the loops of linear attention over its chunks of tokens, which would take minutes on a long prompt."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from unittest.mock import patch

from gpuconform.workloads.vram.prediction.trace import Allocation, Event, Release

CHUNKED_FUNCTIONS = re.compile(r"chunk.*delta")
"""These write each chunk's result into one tensor, so that turns can be left out."""

FIRST_TURNS = 4


class LoopCutter:
    """Runs a loop's first turns and its last, if they allocate alike. One block stands for what the others keep."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._blocks: dict[Allocation, Allocation] = {}

    def applied_to(self, model_class: type) -> AbstractContextManager[object]:
        return patch.object(sys.modules[model_class.__module__], "range", self._range, create=True)

    def completed(self, events: list[Event]) -> Iterator[Event]:
        """Releases each block with the tensor whose like it stands for."""
        for event in events:
            yield event
            if isinstance(event, Release) and event.allocation in self._blocks:
                yield Release(self._blocks[event.allocation])

    def _range(self, *arguments: int) -> Iterable[int]:
        turns = range(*arguments)
        is_chunked = CHUNKED_FUNCTIONS.search(sys._getframe(1).f_code.co_name)
        return self._cut(turns) if is_chunked and len(turns) > FIRST_TURNS + 1 else turns

    def _cut(self, turns: range) -> Iterator[int]:
        made = []
        for turn in turns[:FIRST_TURNS]:
            start = len(self._events)
            yield turn
            made.append(self._events[start:])
        earlier, later = ([one for one in events if isinstance(one, Allocation)] for events in made[-2:])
        if not earlier or [one.size_bytes for one in earlier] != [one.size_bytes for one in later]:
            yield from turns[FIRST_TURNS:]
            return
        released = {one.allocation for events in made[-2:] for one in events if isinstance(one, Release)}
        left_out = len(turns) - FIRST_TURNS - 1
        for kept in (one for one in earlier if one not in released):
            self._blocks[kept] = replace(kept, size_bytes=left_out * kept.size_bytes, shape=(left_out, *kept.shape))
            self._events.append(self._blocks[kept])
        yield turns[-1]
