"""The scheduler, against workers that start, run and crash in any order, as xdist would drive it."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuconform.device import nvml
from gpuconform.device.discovery import DeviceRef
from gpuconform.runner.controller import default_workers
from gpuconform.runner.scheduling import SeatScheduling


class Worker:
    def __init__(self, seat, leads):
        self.leads = leads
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
    scheduling = SeatScheduling(seats, lambda w: w.seat, lambda w: alone, lambda w: w.leads, finished=set())
    live, ended = [Worker(seat, number == 0) for seat in range(seats) for number in range(workers_each)], Counter()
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
                live[live.index(worker)] = Worker(worker.seat, worker.leads)
                assert scheduling.remove_node(worker) == test
            else:
                scheduling.mark_test_complete(worker, worker.queue.pop(0))
    assert ended == Counter(test for tests in ids for test in tests)
    assert scheduling.tests_finished


def test_the_leader_makes_the_measurements_though_it_is_done_first():
    ids = [str(number) for number in range(17)]
    scheduling = SeatScheduling(1, lambda w: 0, lambda w: ids[16:], lambda w: w.leads, finished=set())
    leader, other = workers = Worker(0, leads=True), Worker(0, leads=False)
    for worker in workers:
        scheduling.add_node(worker)
        scheduling.add_node_collection(worker, ids)
    scheduling.schedule()
    for worker in workers:
        while len(worker.queue) > (not worker.shutting_down):
            scheduling.mark_test_complete(worker, worker.queue.pop(0))
    scheduling.remove_node(other)
    assert (leader.queue[-1], other.queue) == (16, [])


@pytest.mark.parametrize(
    ("given_options", "cores", "free_gib", "workers"),
    [
        ({}, 16, 79, 6),
        ({}, 128, 139, 6),
        ({}, 8, 79, 4),
        ({}, 2, 79, 1),
        ({}, 16, 23, 1),
        ({}, 16, None, 1),
        ({"gpus": "all"}, 16, 79, 1),
        ({"keyword": "mine"}, 16, 79, 1),
        ({"recording": "measurements"}, 16, 79, 1),
    ],
)
def test_workers_share_a_gpu_only_where_there_is_room(monkeypatch, given_options, cores, free_gib, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    monkeypatch.setattr(nvml, "free_bytes", lambda uuid: free_gib and free_gib * 2**30)
    option = SimpleNamespace(**{"gpus": None, "keyword": "", "recording": None} | given_options)
    assert default_workers(SimpleNamespace(option=option, args=["tests"]), [DeviceRef(0, "GPU-0")]) == workers
    assert default_workers(SimpleNamespace(option=option, args=["tests/test_conv.py"]), [DeviceRef(0, "GPU-0")]) == 1
    assert default_workers(SimpleNamespace(option=option, args=["tests"]), [DeviceRef()]) == 1
