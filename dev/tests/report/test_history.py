"""Which figures of several runs are held against each other."""

import pytest
from records import checked, gpu, measured, run, saved

from gpuconform.report.html.history import read_history, results_files
from gpuconform.report.html.trend import FailureOnset, Trends


@pytest.fixture
def trends(tmp_path):
    return lambda runs: Trends(read_history(results_files(saved(tmp_path, runs)))[1])


@pytest.mark.parametrize(
    ("later", "card"),
    [
        ({"case_hash": "b"}, gpu()),
        ({"verdict": "unfit"}, gpu()),
        ({"verdict": "inconclusive"}, gpu()),
        ({}, gpu(watts=350)),
        ({}, gpu(uuid="GPU-other")),
    ],
    ids=["case", "throttled", "noisy", "power limit", "card"],
)
def test_figures_that_cannot_be_compared_make_no_step(trends, later, card):
    before = [run([measured(100)], night) for night in range(6)]
    assert trends(before + [run([measured(150, **later)], night, [card]) for night in range(6, 12)]).steps == []


def test_a_card_is_followed_to_another_index(trends):
    before = [run([measured(100)], night, [gpu(0, "GPU-a")]) for night in range(6)]
    after = [run([measured(105, device="cuda3")], night, [gpu(3, "GPU-a")]) for night in range(6, 12)]
    assert [(step.night, step.before, step.after) for step in trends(before + after).steps] == [(6, 100, 105)]


def test_a_change_that_was_undone_does_not_last(trends):
    found = trends(run([measured(value)], night) for night, value in enumerate([100] * 9 + [108] * 5 + [100] * 9))
    assert [(step.night, step.worse, step.lasts) for step in found.steps] == [(9, True, False), (14, False, True)]


def test_a_night_without_a_verdict_does_not_end_a_row_of_failures(trends):
    verdicts = ("failed", "conforms", "not-run", "failed", "unfit", "failed")
    found = trends(run([checked(verdict=verdict)], night) for night, verdict in enumerate(verdicts))
    name = checked().id.replace("cuda0-", "")
    assert found.onsets([gpu().uuid], name) == {FailureOnset(first=3, passed=1): ["cuda0"]}


def test_a_card_that_the_newest_run_lacks_is_named(trends):
    found = trends([run([checked(verdict="failed")], 0, [gpu(uuid="GPU-gone")]), run([checked()], 1)])
    assert [(night.exit_code, cards) for night, cards in found.absent()] == [(1, ["GPU-gone"])]
