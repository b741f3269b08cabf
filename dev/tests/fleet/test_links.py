"""The tests of a node's links, whose records are its first GPU's, in a merge and among baselines."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from fleet_runs import run_of

from gpuconform.core.outcomes import Verdict
from gpuconform.results.baselines.pooling import MeasuringTest, orphaned_entries
from gpuconform.results.record import CheckRecord, Measurement, exit_code_of


def linked(node, verdict="conforms", suspect=None, time_us=1000.0, slots="aaaaaa", case_hash="a", alone=False):
    run, file = run_of(node, 2), "tests/test_collectives.py"
    measured = Measurement(f"collectives/latency/copy-2ranks-{slots}", case_hash, "us", time_us, 120)
    tests = (
        *(() if alone else run.tests),
        CheckRecord(f"{file}::test_exact[cuda0-copy-2ranks]", Verdict(verdict), "cuda0", suspect=suspect),
        CheckRecord(f"{file}::test_latency[cuda0-copy-2ranks-{slots}]", Verdict.NOT_APPLICABLE, "cuda0"),
    )
    tests = (*tests[:-1], replace(tests[-1], measurement=measured))
    return replace(run, tests=tests, exit_code=exit_code_of(test.verdict for test in tests))


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        (linked("d"), (0, [], [])),
        (linked("d", time_us=1300), (0, [], [])),
        (linked("d", time_us=5000, slots="bbbbbb"), (0, [], [])),
        (linked("d", time_us=2000), (1, ["d"], [("d", "speed")])),
        (linked("d", "failed", "card"), (1, ["d"], [("d", "run")])),
        (linked("d", "failed", "library"), (1, ["d"], [("d", "run")])),
        (linked("d", time_us=5000, case_hash="b"), (6, [], [("d", "peers")])),
        (run_of("d", 2), (6, [], [("d", "peers")])),
    ],
    ids=["alike", "other host", "other server", "slow", "broken", "raises", "no bridge", "links not tested"],
)
def test_a_node_among_three_with_sound_links(odd, expected, save, merged):
    save(*map(linked, "abc"), odd)
    assert merged() == expected


def test_a_library_that_raises_on_every_node_drains_none(save, merged):
    save(*(linked(node, "failed", "library") for node in "abc"))
    assert merged() == (1, [], [("", "software")])


def test_runs_of_the_links_alone_have_judged_every_gpu(save, merged):
    save(*(linked(node, alone=True) for node in "abc"))
    assert merged() == (0, [], [])


def test_a_refresh_of_one_gpu_does_not_prune_the_times_of_eight():
    entry, keys = SimpleNamespace(provenance="p"), ["collectives/latency/copy-8ranks-aaaaaa", "conv/latency/gone"]
    stored = SimpleNamespace(entries=dict.fromkeys(keys, entry), provenance={"p": SimpleNamespace(built_in_only=True)})
    orphaned, kept = orphaned_entries(stored, [MeasuringTest("cuda0", "collectives", "copy-1ranks")])
    assert [*kept, *orphaned] == keys
