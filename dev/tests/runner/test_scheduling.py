"""The scheduler, against workers that start, run and crash in any order, as xdist would drive it."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuconform.device import host, nvml
from gpuconform.device.discovery import DeviceRef
from gpuconform.runner.workers.controller import default_workers
from gpuconform.runner.workers.scheduling import DeviceScheduling


class FakeNode:
    def __init__(self, slot, is_primary):
        self.is_primary = is_primary
        self.slot, self.queue, self.shutting_down, self.collected = slot, [], False, False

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
def test_every_test_ends_once_and_a_measurement_has_its_device_alone(waits, slots, workers_each, random):
    ids = [[f"{slot}-{number}" for number in range(len(waits))] for slot in range(slots)]
    alone = {test for tests in ids for test, wait in zip(tests, waits, strict=True) if wait}
    scheduling = DeviceScheduling(slots, lambda w: w.slot, lambda w: alone, lambda w: w.is_primary, set(), {})
    live, ended = [FakeNode(slot, number == 0) for slot in range(slots) for number in range(workers_each)], Counter()
    repeated = set()
    while live:
        worker = random.choice([worker for worker in live if worker.can_move])
        if not worker.collected:
            worker.collected = True
            scheduling.add_node(worker)
            scheduling.add_node_collection(worker, ids[worker.slot])
            if scheduling.collection_is_completed:
                scheduling.schedule()
        elif not worker.queue:
            live.remove(worker)
            assert scheduling.remove_node(worker) is None
        else:
            ended[test := ids[worker.slot][worker.queue[0]]] += 1
            assert test not in alone or not any(w.queue for w in live if w.slot == worker.slot and w is not worker)
            if random.random() < 0.2:
                live[live.index(worker)] = FakeNode(worker.slot, worker.is_primary)
                assert scheduling.remove_node(worker) == test
            else:
                if random.random() < 0.2 and test not in repeated and scheduling.repeat_alone(worker):
                    assert test not in alone
                    repeated.add(test)
                    ended[test] -= 1
                scheduling.mark_test_complete(worker, worker.queue.pop(0))
    assert ended == Counter(test for tests in ids for test in tests)
    assert scheduling.tests_finished


def test_the_leader_makes_the_measurements_though_it_is_done_first():
    ids = [str(number) for number in range(17)]
    scheduling = DeviceScheduling(1, lambda w: 0, lambda w: ids[16:], lambda w: w.is_primary, set(), {})
    leader, other = workers = FakeNode(0, is_primary=True), FakeNode(0, is_primary=False)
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
    ("given_options", "cores", "host_gib", "free_gib", "workers"),
    [
        ({}, 16, 120, 79, 14),
        ({}, 128, 1000, 139, 14),
        ({}, 16, 120, 44, 5),
        ({}, 16, 120, 31, 2),
        ({}, 16, 32, 79, 6),
        ({}, 8, 120, 79, 6),
        ({}, 2, 120, 79, 1),
        ({}, 16, 120, 23, 1),
        ({}, 16, 120, None, 1),
        ({"gpus": "all"}, 16, 120, 79, 1),
        ({"keyword": "mine"}, 16, 120, 79, 1),
        ({"recording": "measurements"}, 16, 120, 79, 1),
    ],
)
def test_workers_share_a_gpu_only_where_there_is_room(monkeypatch, given_options, cores, host_gib, free_gib, workers):
    monkeypatch.setattr(host, "free_bytes", lambda: host_gib * 2**30)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    monkeypatch.setattr(nvml, "free_bytes", lambda uuid: free_gib and free_gib * 2**30)
    option = SimpleNamespace(**{"gpus": None, "keyword": "", "recording": None} | given_options)
    assert default_workers(SimpleNamespace(option=option, args=["tests"]), [DeviceRef(0, "GPU-0")]) == workers
    assert default_workers(SimpleNamespace(option=option, args=["tests/test_conv.py"]), [DeviceRef(0, "GPU-0")]) == 1
    assert default_workers(SimpleNamespace(option=option, args=["tests"]), [DeviceRef()]) == 1


def test_many_quick_tests_go_out_in_large_parts_and_a_function_with_few_is_shared():
    ids = [
        f"{name}[{number}]"
        for name, count in (("layers", 150), ("probe", 60), ("more", 4000))
        for number in range(count)
    ]
    scheduling = DeviceScheduling(1, lambda w: 0, lambda w: (), lambda w: w.is_primary, set(), {})
    workers = [FakeNode(0, is_primary=not number) for number in range(10)]
    for worker in workers:
        scheduling.add_node(worker)
        scheduling.add_node_collection(worker, ids)
    scheduling.schedule()
    assert [len(worker.queue) for worker in workers] == [37, 37, 37, 37, 15, 15, 15, 15, 250, 234]


def test_a_part_ends_with_a_workload_since_the_next_shares_no_reference():
    counts = {"conv": 10, "qgemm": 9, "norm": 2, "loss": 3, "rope": 4, "attention": 30}
    workloads = {f"probe[{name}-{number}]": name for name, count in counts.items() for number in range(count)}
    scheduling = DeviceScheduling(1, lambda w: 0, lambda w: (), lambda w: w.is_primary, set(), workloads)
    workers = [FakeNode(0, is_primary=not number) for number in range(5)]
    for worker in workers:
        scheduling.add_node(worker)
        scheduling.add_node_collection(worker, [*workloads, *(f"more[{number}]" for number in range(1000))])
    scheduling.schedule()
    assert [len(worker.queue) for worker in workers] == [10, 9, 5, 4, 14]


def test_slow_tests_go_out_before_the_many_quick_ones_unless_one_worker_has_them_all():
    ids = [*(f"layers[{number}]" for number in range(100)), "probe[0]", "timed[0]"]
    for alone, first in ((ids[-1:], 100), ((), 0)):
        scheduling = DeviceScheduling(1, lambda w: 0, lambda w, alone=alone: alone, lambda w: True, set(), {})
        scheduling.add_node(worker := FakeNode(0, is_primary=True))
        scheduling.add_node_collection(worker, ids)
        scheduling.schedule()
        assert worker.queue[0] == first


@pytest.mark.parametrize(
    ("listing", "limit"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")]
)
def test_a_jobs_limit_on_memory_counts_wherever_above_the_process_it_is_set(monkeypatch, listing, limit):
    files = {"/proc/meminfo": "MemAvailable:  8 kB", "/proc/self/cgroup": f"5:cpu:/other\n{listing}\n"}
    files |= {"/sys/fs/cgroup/job/step/memory.max": "max"}
    monkeypatch.setattr(host, "_text", lambda path: files.get(str(path), ""))
    assert host.free_bytes() == 8192
    files[f"/sys/fs/cgroup/{limit}"] = "4096\n"
    assert host.free_bytes() == 4096
