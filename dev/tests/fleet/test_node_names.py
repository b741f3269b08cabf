"""Matching the names of nodes with those that were expected."""

import pytest
from fleet_runs import run_of

from gpuconform.core.outcomes import FatalError


def test_nodes_are_named_by_host_or_else_by_folder(save, merged):
    save(run_of("a.example.org"))
    save(run_of("b", host=None), folder="b")
    assert merged("a", "b", "c") == (6, ["c"], [("c", "missing")])
    save(run_of("x"), folder="c")
    assert merged("a.example.org", "b", "c", by_folder=True) == (0, [], [])


@pytest.mark.parametrize("hosts", ["gpu{}", "GPU{}", "gpu{}.example.org", "gpu{}.example"])
@pytest.mark.parametrize("listed", ["gpu{}", "Gpu{}", "gpu{}.EXAMPLE.org", "gpu{}.example.org."])
def test_a_domain_or_letter_case_makes_no_other_node(save, merged, hosts, listed):
    save(*(run_of(hosts.format(number)) for number in (1, 2)))
    assert merged(*map(listed.format, (1, 2)), "GPU1") == (0, [], [])
    assert merged(*map(listed.format, (1, 2, 3))) == (6, [listed.format(3)], [(listed.format(3), "missing")])


def test_other_domains_are_other_nodes(save, merged):
    save(run_of("n1.east"), run_of("n2.east"))
    assert merged("n1.east", "n2.east", "n1.west")[:2] == (6, ["n1.west"])
    save(run_of("n1"))
    with pytest.raises(FatalError, match=r"could be n1\.east or n1\.west"):
        merged("n1.east", "n1.west")


def test_what_is_hardly_a_node_is_missing_but_not_drained(save, merged):
    save(run_of("gpu1"), run_of("gpu2"))
    assert merged("Cluster", "gpu1", "gpu2") == (6, [], [("Cluster", "missing")])
    assert merged("10.0.0.1", "10.0.0.2")[:2] == (6, [])
