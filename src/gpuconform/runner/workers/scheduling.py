"""An xdist scheduler that keeps each test on its device, and gives a measurement that device alone."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, takewhile
from typing import Any

from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.results.record import function_of

Node = Any
MIN_CHUNK = 4
"""The fewest tests sent at once. Neighbours share a reference, and a worker starts one only once it knows the next."""

CHUNKS_PER_QUEUE = 16
"""A long queue goes out in larger parts, so that a worker seldom waits for the controller."""

CHUNKS_PER_FUNCTION = 4
"""A function with few tests, such as a probe, often has slow ones. Several workers must share them."""


@dataclass
class _DeviceQueues:
    """The tests of one device, by their index in `ids`: those that wait, and those that each worker has been sent."""

    ids: list[str]
    workloads: Mapping[str, str]
    shared: deque[int]
    alone: deque[int]
    sent: dict[Node, list[int]] = field(default_factory=dict)

    @cached_property
    def _tests_of(self) -> Counter[str]:
        return Counter(map(function_of, self.ids))

    def put_quick_tests_last(self) -> None:
        """A function with very many tests has quick ones, with which the workers all end at about the same time."""
        many = len(self.ids) // CHUNKS_PER_QUEUE
        self.shared = deque(sorted(self.shared, key=lambda i: self._tests_of[function_of(self.ids[i])] > many))

    def next_chunk(self) -> int:
        """Count the shared tests to send next: the minimum, and those after it that may share the last's references."""
        last = self._group_of(self.shared[min(MIN_CHUNK, len(self.shared)) - 1])
        most = min(len(self.shared) // CHUNKS_PER_QUEUE, self._tests_of[last[0]] // CHUNKS_PER_FUNCTION)
        following = islice(self.shared, MIN_CHUNK, max(most, 2 * MIN_CHUNK))
        return MIN_CHUNK + len(list(takewhile(last.__eq__, map(self._group_of, following))))

    def _group_of(self, index: int) -> tuple[str, str | None]:
        return function_of(self.ids[index]), self.workloads.get(self.ids[index])


class DeviceScheduling:
    """Hands each device's tests to that device's workers, in the interface that xdist asks of a scheduler.

    `slot_of` gives the number of a worker's device. `alone_for` lists the tests that wait until the device has one
    worker left, which is the primary one unless that has just crashed. `finished` holds the tests whose reports are
    all in: a worker that ends after one of those has not crashed in it. `workloads` names each test's.
    """

    def __init__(
        self,
        device_slots: int,
        slot_of: Callable[[Node], int],
        alone_for: Callable[[Node], Collection[str]],
        is_primary: Callable[[Node], bool],
        finished: Collection[str],
        workloads: Mapping[str, str],
    ) -> None:
        self._is_primary, self._workloads = is_primary, workloads
        self.nodes: list[Node] = []
        self._count, self._slot_of, self._alone_for, self._finished = device_slots, slot_of, alone_for, finished
        self._queues: dict[int, _DeviceQueues] = {}

    @property
    def collection_is_completed(self) -> bool:
        return len(self._queues) == self._count

    @property
    def test_count(self) -> int:
        return sum(len(queues.ids) for queues in self._queues.values())

    @property
    def has_pending(self) -> bool:
        return any(any(queues.sent.values()) for queues in self._queues.values())

    @property
    def tests_finished(self) -> bool:
        """Whether xdist may shut all workers down, which it must not while one could crash and leave tests behind."""
        left = any(queues.shared or queues.alone for queues in self._queues.values())
        return self.collection_is_completed and not left and not self.has_pending

    def add_node(self, node: Node) -> None:
        self.nodes.append(node)

    def add_node_collection(self, node: Node, collection: Sequence[str], *group_names: object) -> None:
        alone, ids = self._alone_for(node), list(collection)
        first, last = (deque(i for i, test in enumerate(ids) if (test in alone) == waits) for waits in (False, True))
        queues = self._queues.setdefault(self._slot_of(node), new := _DeviceQueues(ids, self._workloads, first, last))
        # A device's only worker has nothing to wait for, and keeps the order of the tests.
        if queues is new and alone:
            queues.put_quick_tests_last()
        if queues.ids != ids:
            raise FatalError("two workers of one device collected different tests", ExitCode.INTERNAL_ERROR)
        queues.sent[node] = []

    def mark_test_complete(self, node: Node, item_index: int, duration: float = 0) -> None:
        self._queues[self._slot_of(node)].sent[node].remove(item_index)
        self.schedule()

    def repeat_alone(self, node: Node) -> bool:
        """Queue the worker's current test again, for when the device has one worker left. Say whether that was done."""
        queues = self._queues[self._slot_of(node)]
        if all(worker.shutting_down for worker in queues.sent):
            return False
        queues.alone.appendleft(queues.sent[node][0])
        return True

    def remove_node(self, node: Node) -> str | None:
        """Return the test that the worker died in, if any. That one is not run again."""
        with suppress(ValueError):
            self.nodes.remove(node)
        queues = self._queues.get(self._slot_of(node))
        if queues is None or node not in queues.sent:
            return None
        sent, alone = queues.sent.pop(node), self._alone_for(node)
        for index in reversed(sent[1:]):
            (queues.alone if queues.ids[index] in alone else queues.shared).appendleft(index)
        self.schedule()
        return queues.ids[sent[0]] if sent and queues.ids[sent[0]] not in self._finished else None

    def schedule(self) -> None:
        for queues in self._queues.values():
            for node, sent in queues.sent.items():
                if len(sent) < 2 and not node.shutting_down:
                    _refill(queues, node, self._is_primary(node))


def _refill(queues: _DeviceQueues, node: Node, is_primary: bool) -> None:
    others = [other for other in queues.sent if other is not node]
    if queues.shared:
        _send(queues, node, queues.shared, queues.next_chunk())
    if queues.shared:
        return
    if not queues.alone or (not is_primary and any(not other.shutting_down for other in others)):
        node.shutdown()
    elif not others:
        _send(queues, node, queues.alone, len(queues.alone))
        node.shutdown()


def _send(queues: _DeviceQueues, node: Node, queue: deque[int], count: int) -> None:
    indexes = [queue.popleft() for _ in range(min(count, len(queue)))]
    queues.sent[node] += indexes
    # A worker that has just died cannot be reached. Its end is the next event, and puts these tests back.
    with suppress(OSError):
        node.send_runtest_some(indexes)
