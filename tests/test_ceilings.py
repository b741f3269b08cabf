"""The device's top rates. Exercises its memory, its link to the host, and the library's largest products.

The loads are short, so they cannot see a card that slows down only when it is hot.
"""

import pytest

from gpuconform.workloads.ceilings.cases import ceilings, gpu_memory_reads, products_and_transfers
from gpuconform.workloads.ceilings.judgement import check_bandwidth, exact_result
from gpuconform.workloads.ceilings.peaks import check_against_peak
from gpuconform.workloads.ceilings.work import Transfer

pytestmark = pytest.mark.workload("ceilings")


@pytest.mark.over(ceiling=ceilings)
def test_the_timed_work_gives_the_exact_answer(ceiling, device, seed, check):
    check(exact_result(ceiling, device, seed))


@pytest.mark.alone
@pytest.mark.over(ceiling=gpu_memory_reads)
def test_bandwidth_is_what_the_bus_implies(ceiling, device, ceiling_meter, check):
    check(check_bandwidth(ceiling, device, ceiling_meter.time))


@pytest.mark.over(ceiling=ceilings)
def test_latency_is_within_the_baseline(ceiling, ceiling_meter, gate, check):
    check(gate.latency(ceiling, lambda: ceiling_meter.time(ceiling), host_dependent=isinstance(ceiling, Transfer)))


@pytest.mark.alone
@pytest.mark.over(ceiling=products_and_transfers)
def test_rate_is_near_the_cards_own_peak(ceiling, device, ceiling_meter, check):
    check(check_against_peak(ceiling, device, ceiling_meter.load, ceiling_meter.note))
