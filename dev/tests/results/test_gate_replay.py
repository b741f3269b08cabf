"""The gate, replayed on the raw samples that dev/benchmarks/gate.py took on one H100."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from gpuconform.measure.readings import Timing
from gpuconform.results.baselines.gate import Gate
from gpuconform.results.baselines.storage import Expected, read_baseline


@pytest.fixture(scope="module")
def replay(root, h100):
    """List the cases that fail in each run of a kind. Asking for a measurement that was never taken raises."""
    folder = root / "dev/benchmarks/gate-h100"
    baseline = read_baseline(*folder.glob("*.json"))
    (source,) = baseline.provenance.values()
    runs = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]

    def fails(key, attempts, tests):
        workload, _, case = key.split("/")
        recorder = Gate(workload, case, h100, {}, "", recording=True)
        recorder.latency(case, lambda: Timing((1.0,)))
        entry = replace(baseline.entries[key], case_hash=recorder.measurement.case_hash)
        measure = iter([Timing(tuple(samples)) for samples in attempts]).__next__
        expected = {key: Expected(entry, source, pinned=True)}
        return Gate(workload, case, h100, expected, "", False, [measure] * 2, tests).latency(case, measure).failure

    def failures(kind):
        chosen = [run for run in runs if run["kind"] == kind]
        assert all(len(run["us"]) == len(baseline.entries) >= 20 for run in chosen)
        return [[key for key, attempts in run["us"].items() if fails(key, attempts, run["tests"])] for run in chosen]

    return failures


def test_twenty_unchanged_runs_raise_no_alarm(replay):
    assert replay("unchanged") == [[]] * 20


def test_planted_slowdowns_are_caught_and_nothing_else(replay):
    runs = replay("planted")
    caught = Counter(key.split("/")[2].partition("-")[0] for keys in runs for key in keys)
    assert (len(runs), caught) == (10, {"delayed5": 10, "delayed3": 10, "delayed2.5": 10, "delayed2": 5})
