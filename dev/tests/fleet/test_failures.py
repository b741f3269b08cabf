"""Whether a failure or a known fault points to a card or to software."""

import runpy
from types import SimpleNamespace

import pytest
from fleet_runs import KNOWN_FAULT, LIBRARY_FAILURE, command, health, run_of, with_tests

from gpuconform.core.levels import Level
from gpuconform.runner.collection import parametrize


@pytest.mark.parametrize("suspect", ["library", "kernel", "suite"])
@pytest.mark.parametrize("cards", [2, 5])
def test_a_failure_of_software_on_every_card_is_one_finding_and_drains_nobody(save, merged, suspect, cards):
    save(*(run_of(f"n{number}", odd=LIBRARY_FAILURE | {"suspect": suspect}) for number in range(cards)))
    assert merged() == (1, [], [("", "software")])
    save(run_of("n0", odd=LIBRARY_FAILURE | {"suspect": suspect}, **health("critical")))
    assert merged() == (1, ["n0"], [("", "software"), ("n0", "health")])


@pytest.mark.parametrize(
    ("suspect", "failing", "passing", "drained"),
    [("library", 1, 1, True), ("library", 2, 3, True), ("library", 4, 1, False), ("suite", 1, 3, False)],
)
def test_a_failure_of_software_is_a_cards_only_where_half_of_its_kind_pass(
    save, merged, tmp_path, suspect, failing, passing, drained
):
    bad = [f"bad{number}" for number in range(failing)]
    save(*(run_of(node, odd=LIBRARY_FAILURE | {"suspect": suspect}) for node in bad))
    save(*(run_of(f"good{number}") for number in range(passing)))
    assert merged()[:2] == (1, bad if drained else [])
    assert "bad0" in command("merge", tmp_path).output


@pytest.mark.parametrize("suspect", ["card", None])
def test_a_failure_that_points_to_the_card_drains_even_every_node(save, merged, suspect):
    save(*(run_of(node, odd=LIBRARY_FAILURE | {"suspect": suspect}) for node in "abc"))
    assert merged()[:2] == (1, list("abc"))


def test_only_a_card_of_its_kind_that_passed_the_test_turns_a_librarys_failure_on_a_card(save, merged):
    save(run_of("a", odd=LIBRARY_FAILURE))
    assert merged() == (1, [], [("", "software"), ("a", "peers")])
    save(run_of("b", odd={"verdict": "not-run"}), with_tests(run_of("c"), 0), run_of("d", stack={"driver": "590"}))
    save(run_of("e", odd=KNOWN_FAULT))
    assert merged()[:2] == (1, [])


def test_a_librarys_failure_hides_no_failure_of_the_card(save, merged):
    save(
        run_of("a", odd=LIBRARY_FAILURE),
        run_of("b", odd=LIBRARY_FAILURE),
        run_of("c", odd=LIBRARY_FAILURE | {"timed": "failed"}),
    )
    assert merged() == (1, ["c"], [("", "software"), ("c", "run")])


def test_a_count_of_memory_never_points_to_the_card(root, h100, monkeypatch):
    """The host counts it, so one change in torch would otherwise drain every node."""
    # These tests' configuration would refuse the suite's markers.
    monkeypatch.setattr(pytest.mark, "_config", None)
    module, claims = runpy.run_path(str(root / "tests" / "test_peaks.py")), {}
    settings = SimpleNamespace(devices=[h100], level=Level.DEEP, inputs={})
    for name in (name for name in module if name.startswith("test_")):
        marks, rows = {mark.name: mark for mark in module[name].pytestmark}, []
        definition = SimpleNamespace(get_closest_marker=marks.get, iter_markers=lambda key, of=marks: iter([of[key]]))
        parametrize(
            SimpleNamespace(definition=definition, parametrize=lambda _, new, to=rows: to.extend(new)), settings
        )
        claims[name] = {row.marks[0].args[0].suspect for row in rows}
    assert list(claims.values()) == [{"library"}] * 4


def test_known_faults_are_a_pass_only_where_all_cards_have_them(save, merged):
    save(*(run_of(node, odd=KNOWN_FAULT) for node in "ab"))
    assert merged() == (0, [], [])
    save(run_of("c"))
    assert merged() == (6, [], [("c", "peers")])
    save(run_of("d"))
    assert merged() == (6, [], [("a", "run"), ("b", "run")])
    save(*map(run_of, "efgh"))
    assert merged() == (6, [], [("a", "run"), ("b", "run")])
