"""An xdist scheduler that keeps each test on its device, and gives a measurement that device alone."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpuconform.core.outcomes import ExitCode, FatalError

Node = Any
CHUNK = 8
"""The fewest tests sent at once. Neighbours share a reference, and a worker starts one only once it knows the next."""

SLICES = 16
"""A long queue goes out in larger parts, so that a worker seldom waits for the controller."""


@dataclass
class _Seat:
    """The tests of one device, by their index in `ids`."""

    ids: list[str]
    shared: deque[int]
    alone: deque[int]
    given: dict[Node, list[int]] = field(default_factory=dict)


class SeatScheduling:
    """`seat_of` numbers a worker's device. `alone_for` lists the tests that wait until that has one worker left.

    That is the one that `leads`, unless it has just crashed. `finished` holds the tests whose reports are all in: a
    worker that ends after one has not crashed in it.
    """

    def __init__(
        self,
        seats: int,
        seat_of: Callable[[Node], int],
        alone_for: Callable[[Node], Collection[str]],
        leads: Callable[[Node], bool],
        finished: Collection[str],
    ) -> None:
        self._leads = leads
        self.nodes: list[Node] = []
        self._count, self._seat_of, self._alone_for, self._finished = seats, seat_of, alone_for, finished
        self._seats: dict[int, _Seat] = {}

    @property
    def collection_is_completed(self) -> bool:
        return len(self._seats) == self._count

    @property
    def has_pending(self) -> bool:
        return any(any(seat.given.values()) for seat in self._seats.values())

    @property
    def tests_finished(self) -> bool:
        """xdist shuts every worker down once this holds, so it must not while one could crash and leave tests."""
        left = any(seat.shared or seat.alone for seat in self._seats.values())
        return self.collection_is_completed and not left and not self.has_pending

    def add_node(self, node: Node) -> None:
        self.nodes.append(node)

    def add_node_collection(self, node: Node, collection: Sequence[str], *group_names: object) -> None:
        alone, ids = self._alone_for(node), list(collection)
        first, last = (deque(i for i, test in enumerate(ids) if (test in alone) == waits) for waits in (False, True))
        seat = self._seats.setdefault(self._seat_of(node), _Seat(ids, first, last))
        if seat.ids != ids:
            raise FatalError("two workers of one device collected different tests", ExitCode.INTERNAL_ERROR)
        seat.given[node] = []

    def mark_test_complete(self, node: Node, item_index: int, duration: float = 0) -> None:
        self._seats[self._seat_of(node)].given[node].remove(item_index)
        self.schedule()

    def remove_node(self, node: Node) -> str | None:
        """Returns the test that the worker died in, if any. That one is not run again."""
        with suppress(ValueError):
            self.nodes.remove(node)
        seat = self._seats.get(self._seat_of(node))
        if seat is None or node not in seat.given:
            return None
        given, alone = seat.given.pop(node), self._alone_for(node)
        for index in reversed(given[1:]):
            (seat.alone if seat.ids[index] in alone else seat.shared).appendleft(index)
        self.schedule()
        return seat.ids[given[0]] if given and seat.ids[given[0]] not in self._finished else None

    def schedule(self) -> None:
        for seat in self._seats.values():
            for node, given in seat.given.items():
                if len(given) < 2 and not node.shutting_down:
                    _feed(seat, node, self._leads(node))


def _feed(seat: _Seat, node: Node, leads: bool) -> None:
    others = [other for other in seat.given if other is not node]
    if seat.shared:
        _give(seat, node, seat.shared, max(CHUNK, len(seat.shared) // SLICES))
    if seat.shared:
        return
    if not seat.alone or (not leads and any(not other.shutting_down for other in others)):
        node.shutdown()
    elif not others:
        _give(seat, node, seat.alone, len(seat.alone))
        node.shutdown()


def _give(seat: _Seat, node: Node, queue: deque[int], count: int) -> None:
    indexes = [queue.popleft() for _ in range(min(count, len(queue)))]
    seat.given[node] += indexes
    # A worker that has just died cannot be reached. Its end is the next event, and puts these tests back.
    with suppress(OSError):
        node.send_runtest_some(indexes)
