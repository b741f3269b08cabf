"""The scheduler, against workers that start, run and crash in any order, as xdist would drive it."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuconform.runner.scheduling import SeatScheduling


class Worker:
    def __init__(self, seat):
        self.seat, self.queue, self.shutting_down, self.collected = seat, [], False, False

    def send_runtest_some(self, indexes):
        assert not self.shutting_down
        self.queue += indexes

    def shutdown(self):
        self.shutting_down = True

    @property
    def can_move(self):
        """A worker starts a test only once it knows the next, or that there is none."""
        return not self.collected or self.shutting_down or len(self.queue) > 1


@settings(max_examples=300)
@given(st.lists(st.booleans(), max_size=25), st.integers(1, 2), st.integers(1, 3), st.randoms(use_true_random=False))
def test_every_test_ends_once_and_a_measurement_has_its_device_alone(waits, seats, workers_each, random):
    ids = [[f"{seat}-{number}" for number in range(len(waits))] for seat in range(seats)]
    alone = {test for tests in ids for test, wait in zip(tests, waits, strict=True) if wait}
    scheduling = SeatScheduling(seats, lambda worker: worker.seat, lambda worker: alone, finished=set())
    live, ended = [Worker(seat) for seat in range(seats) for _ in range(workers_each)], Counter()
    while live:
        worker = random.choice([worker for worker in live if worker.can_move])
        if not worker.collected:
            worker.collected = True
            scheduling.add_node(worker)
            scheduling.add_node_collection(worker, ids[worker.seat])
            if scheduling.collection_is_completed:
                scheduling.schedule()
        elif not worker.queue:
            live.remove(worker)
            assert scheduling.remove_node(worker) is None
        else:
            ended[test := ids[worker.seat][worker.queue[0]]] += 1
            assert test not in alone or not any(w.queue for w in live if w.seat == worker.seat and w is not worker)
            if random.random() < 0.2:
                live[live.index(worker)] = Worker(worker.seat)
                assert scheduling.remove_node(worker) == test
            else:
                scheduling.mark_test_complete(worker, worker.queue.pop(0))
    assert ended == Counter(test for tests in ids for test in tests)
    assert scheduling.tests_finished
