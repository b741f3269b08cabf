"""Whether the results cover every GPU and every test, and are recent."""

from dataclasses import replace

import pytest
from fleet_runs import command, records_of, run_of, with_tests

from gpuconform.device.discovery import Device, Hardware


def cpu_run(node):
    cpu = Device("cpu", Hardware("EPYC"))
    return replace(run_of(node), devices=(cpu,), tests=tuple(records_of(cpu)))


def test_nodes_that_fell_back_to_the_cpu(save, merged):
    save(*map(cpu_run, "ab"))
    assert merged() == (0, [], [])
    assert merged(gpus={"a": 8}) == (7, ["a"], [("a", "gpus")])
    save(run_of("c", 2))
    assert merged() == (6, [], [("a", "gpus"), ("b", "gpus")])
    save(*(run_of(node, 2) for node in "def"))
    assert merged() == (7, ["a", "b"], [("a", "gpus"), ("b", "gpus")])


def test_a_node_with_mig_is_not_drained_for_instances_without_results(save, merged):
    def with_mig(node, instances):
        run = run_of(node, instances)
        return replace(run, devices=tuple(replace(d, hardware=Hardware("H100", "1g.10gb")) for d in run.devices))

    save(with_mig("a", 7), with_mig("b", 7))
    assert merged(gpus={"a": 7, "b": 7}) == (0, [], [])
    save(with_mig("c", 1))
    assert merged() == merged(gpus={"c": 7}) == (6, [], [("c", "gpus")])


def test_a_node_with_fewer_gpus_than_slurm_lists(save, merged):
    save(run_of("a", 2), run_of("b", 1), run_of("c", 2))
    assert merged(gpus={"a": 2, "b": 1, "c": 4}) == (7, ["c"], [("c", "gpus")])


@pytest.mark.parametrize("selection", [None, ("-k", "some")])
def test_runs_of_different_tests_are_no_pass(save, merged, selection):
    save(run_of("a"), *(with_tests(run_of(node), 0, 1, 2, selection=selection) for node in "bc"))
    assert merged() == (6, [], [("b", "peers"), ("c", "peers")])
    save(*(with_tests(run_of(node), place, selection=selection) for place, node in enumerate("abc")))
    assert merged() == (6, [], [(node, "peers") for node in "abc"])


def test_a_selection_is_shown_and_must_be_that_of_every_kind(save, merged, tmp_path):
    save(*(with_tests(run_of(node), 0, selection=("-k", "a or b")) for node in "ab"))
    done = command("merge", tmp_path)
    assert (done.exit_code, "narrowed by: -k 'a or b'" in done.output) == (0, True)
    other = run_of("c", 2, selection=())
    save(replace(other, devices=tuple(replace(device, hardware=Hardware("A100")) for device in other.devices)))
    assert merged() == (6, [], [("", "peers")])


def test_times_of_different_work_are_no_pass(save, merged):
    save(run_of("a"), run_of("b", odd={"case_hash": "b", "slowdown": 5.0}))
    assert merged() == (6, [], [("a", "peers"), ("b", "peers")])


def test_an_old_result_counts_once_it_is_replaced_or_allowed(save, merged):
    save(run_of("a"), run_of("b", started="2029-12-01"))
    assert merged(max_age_days=40) == (0, [], [])
    save(run_of("b"), folder="again")
    assert merged() == (0, [], [("b", "peers")])
