"""The links between the chosen GPUs. Exercises NVLink, its switches and PCIe through NCCL, or gloo on the CPU.

It cannot see the network between nodes, or one slow link among the many of a GPU, which only the health findings show.
"""

import pytest

from gpuconform.workloads.collectives.cases import compared_sizes, operations, swept_sizes, timed_sizes

pytestmark = [pytest.mark.workload("collectives"), pytest.mark.all_devices]


@pytest.mark.over(operation=operations, sizes=swept_sizes)
def test_every_word_arrives_exactly(operation, sizes, links, check):
    check(links.exact_answers(operation, sizes))


@pytest.mark.over(sizes=compared_sizes)
def test_no_pair_is_slow_among_its_peers(sizes, links, check):
    check(links.pairs_among_peers(sizes))


@pytest.mark.over(operation=operations, sizes=timed_sizes)
def test_latency_is_within_the_baseline(operation, sizes, links, gate, check):
    check(gate.latency(links.timed_case(operation, sizes), lambda: links.time(operation, sizes), host_dependent=True))
