"""Shortens the loops of linear attention over its chunks of tokens, which would take minutes on a long prompt."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from unittest.mock import patch

from gpuconform.workloads.vram.prediction.trace import Allocation, Event, Release


def steady_loops_cut_short(model_class: type, events: list[Event]) -> AbstractContextManager[object]:
    """Applies to the functions of the model's file that have "chunk" in their names."""

    def shortened(*arguments: int) -> Iterable[int]:
        is_over_chunks = "chunk" in sys._getframe(1).f_code.co_name
        return _until_steady(range(*arguments), events) if is_over_chunks else range(*arguments)

    return patch.object(sys.modules[model_class.__module__], "range", shortened, create=True)


def _until_steady(turns: range, events: list[Event]) -> Iterator[int]:
    """Goes to the last turn once two in a row have allocated alike and freed as much, so that no other can peak."""
    before: list[int] = []
    for turn in turns[:-1]:
        start = len(events)
        yield turn
        sizes = [one.size_bytes if isinstance(one, Allocation) else _freed(one) for one in events[start:]]
        if sizes and sizes == before and not sum(sizes):
            break
        before = sizes
    yield from turns[-1:]


def _freed(event: Event) -> int:
    return -event.allocation.size_bytes if isinstance(event, Release) else 0
