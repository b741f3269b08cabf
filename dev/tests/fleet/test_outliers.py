"""Finding the odd node out among its peers."""

import math

import numpy as np
import pytest
from fleet_runs import KNOWN_FAULT, LIBRARY_FAILURE, TIMES, health, run_of

from gpuconform.core.files import write_json
from gpuconform.core.finding import Finding
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode
from gpuconform.fleet import gathering, speed
from gpuconform.workloads.ceilings.cases import ceilings
from gpuconform.workloads.ceilings.work import Transfer

ONE_SLOW = [1.3] + [1.0] * (TIMES - 1)


@pytest.mark.parametrize(
    ("fields", "exit_code", "drained", "topics"),
    [
        ({}, 0, False, []),
        ({"odd": {"our_digest": 3}}, 1, True, ["bits"]),
        ({"odd": {"cudnn_digest": 3}}, 6, False, ["bits"]),
        ({"odd": {"slowdown": ONE_SLOW}}, 1, True, ["speed"]),
        ({"odd": {"slowdown": 1.1}}, 1, True, ["speed"]),
        ({"odd": {"slowdown": 1.05}}, 0, False, []),
        ({"odd": {"slowdown": [1.11] + [1.0] * (TIMES - 1)}}, 0, False, []),
        ({"odd": {"slowdown": [1.0] * (TIMES - 1) + [1.26]}}, 0, False, []),
        ({"odd": {"slowdown": [1.0] * (TIMES - 1) + [2.0]}}, 1, True, ["speed"]),
        ({"odd": {"timed": "not-applicable"}}, 0, False, []),
        ({"odd": {"timed": "not-applicable", "slowdown": ONE_SLOW}}, 1, True, ["speed"]),
        ({"odd": {"timed": "not-applicable", "slowdown": 0.0}}, 1, True, ["run"]),
        ({"odd": LIBRARY_FAILURE}, 1, True, ["run"]),
        ({"odd": LIBRARY_FAILURE | {"suspect": "kernel"}}, 1, True, ["run"]),
        ({"odd": KNOWN_FAULT}, 1, True, ["run"]),
        ({"odd": {"verdict": "known-fault"}}, 1, True, ["run"]),
        ({"odd": {"findings": (Finding("fixed", known_fault="a-fault"),)}}, 0, False, []),
        ({"started": "2028-01-02T00:00:00.000Z"}, 6, False, ["peers"]),
        ({"started": "2029-12-28T00:00:00.000Z"}, 0, False, []),
        ({"started": "yesterday"}, 6, False, ["peers"]),
        ({"odd": {"slowdown": 0.7}}, 0, False, ["speed"]),
        ({"odd": {"slowdown": -1.0}}, 1, True, ["run"]),
        ({"odd": {"verdict": "failed"}}, 1, True, ["run"]),
        ({"odd": {"verdict": "failed"}, "exit_code": ExitCode.CONFORMS}, 1, True, ["run"]),
        ({"odd": {"verdict": "unfit"}}, 7, True, ["run"]),
        ({"odd": {"verdict": "no-baseline"}}, 6, False, ["run"]),
        ({"odd": {"verdict": "not-applicable"}}, 6, False, ["peers"]),
        ({"exit_code": ExitCode.INTERRUPTED}, 6, False, ["run"]),
        ({"exit_code": ExitCode.FAILED}, 1, True, ["run"]),
        (health("critical"), 7, True, ["health"]),
        (health("warning"), 0, False, ["health"]),
        ({"gpus": 3}, 7, True, ["gpus"]),
        ({"stack": {"driver": "570"}}, 6, False, ["stack"]),
        ({"stack": {"driver": "580", "vulkan": "580", "wgpu": "0.33.0"}}, 0, False, []),
        ({"watts": 500}, 6, False, ["stack"]),
        ({"seed": 1}, 6, False, ["stack"]),
    ],
)
def test_one_odd_node_among_healthy_ones(save, merged, fields, exit_code, drained, topics):
    save(*(run_of(node, 4) for node in "abc"), run_of("odd", **{"gpus": 4} | fields))
    assert merged("a", "b", "c", "odd") == (exit_code, ["odd"] * drained, [("odd", topic) for topic in topics])


def test_the_transfers_that_depend_on_the_host_are_the_suites_own(h100):
    transfers = [case for case in ceilings(h100, Level.STANDARD) if isinstance(case, Transfer)]
    assert {f"ceilings/latency/{case.id} " for case in transfers} == set(speed.TRANSFERS)


def test_too_few_gpus_for_a_majority_are_no_pass_and_nobody_is_blamed(save, merged):
    save(run_of("a"))
    assert merged() == (6, [], [("a", "peers")])
    save(run_of("b"))
    assert merged() == (0, [], [])
    save(run_of("b", odd={"our_digest": 3}))
    assert merged() == (6, [], [("a", "bits"), ("b", "bits")])
    save(run_of("b", odd={"slowdown": 2.0}))
    assert merged() == (6, [], [("b", "speed")])


def test_a_slow_half_does_not_hide_itself(save, merged):
    save(*(run_of(node) for node in "abcd"), *(run_of(node, odd={"slowdown": 1.3}) for node in "efgh"))
    assert merged()[:2] == (1, list("efgh"))


@pytest.mark.parametrize(("gpus", "spread"), [(3, 0.015), (8, 0.015), (100, 0.015), (100, 0.08)])
def test_noise_is_no_outlier(save, merged, gpus, spread, monkeypatch):
    """With the wide spread, many times are over the effect limit."""
    monkeypatch.setattr(gathering, "MIN_FILES_FOR_POOL", math.inf)
    slowdowns = np.exp(np.random.default_rng(0).normal(0, spread, (gpus, TIMES)))
    save(*(run_of(f"n{number}", odd={"slowdown": slowdown}) for number, slowdown in enumerate(slowdowns)))
    assert merged() == (0, [], [])


def test_noise_among_few_gpus_blames_none(save, merged):
    slowdowns = np.exp(np.random.default_rng(0).normal(0, 0.15, (4, TIMES)))
    save(*(run_of(f"n{number}", odd={"slowdown": slowdown}) for number, slowdown in enumerate(slowdowns)))
    assert merged()[:2] == (6, [])


@pytest.mark.parametrize("share", [math.nan, math.inf])
def test_a_share_that_is_no_number_is_no_pass_whatever_the_verdict(save, merged, share):
    path = save(*map(run_of, "abc"))
    write_json(path, run_of("c", odd={"findings": (Finding("RMS bound", share),)}))
    assert merged() == (1, ["c"], [("c", "run")])


def test_a_gpu_votes_once_and_its_earlier_runs_still_count(save, merged):
    save(run_of("a"), run_of("b"), run_of("c"))
    for copy in range(3):
        save(run_of("c", odd={"our_digest": 3}, started="2030-01-01"), folder=f"earlier{copy}")
    assert merged() == (1, ["c"], [("c", "bits")] * 3 + [("c", "peers")] * 3)


def test_a_copy_of_a_file_is_no_evidence_of_another_node(save, merged):
    save(run_of("a"), run_of("b"), run_of("b", host="c"))
    assert merged("a", "b", "c") == (6, [], [("c", "peers")])
