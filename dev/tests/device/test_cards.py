"""Baselines that are pinned to one card, or pooled over several."""

from dataclasses import replace

import pytest
from commands import run_command

from gpuconform.core.files import write_json
from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.device import driver
from gpuconform.measure.readings import Timing
from gpuconform.results.baselines.gate import Gate
from gpuconform.results.baselines.storage import expected_entries, file_name, stored_baseline
from gpuconform.results.comparison.changes import compare_runs
from gpuconform.results.record import CheckRecord, RunRecord, exit_code_of
from gpuconform.runner import refresh as runner

KEY = "conv/latency/fft"


@pytest.fixture
def cards(h100):
    return [replace(h100, index=index, uuid=f"GPU-{name}") for index, name in enumerate("abc")]


@pytest.fixture
def run(tmp_path):
    """Return the real gate's record of one time on each card, against what is stored."""

    def on(times_us, recording=False, kernels=("fft",), cudnn="9.19", host_dependent=False):
        tests = []
        for card, us in times_us.items():
            gate = Gate("conv", "fft", card, expected_entries([tmp_path], card), "", recording)
            finding = gate.latency(
                "case", lambda us=us: Timing((us,) * 7, 0, kernels, 900.0), host_dependent=host_dependent
            )
            verdict = Verdict.FAILED if finding.failure else Verdict.CONFORMS
            about = {"findings": (finding,), "measurement": gate.measurement}
            tests.append(CheckRecord(f"t.py::test_latency[{card.id}]", verdict, card.id, "conv", **about))
            tests.append(
                CheckRecord(
                    f"t.py::test_error[{card.id}]", Verdict.CONFORMS, card.id, "conv", findings=(Finding("exact"),)
                )
            )
        code = exit_code_of(test.verdict for test in tests)
        return RunRecord("1", "now", 1.0, "smoke", 0, tuple(times_us), {"cudnn": cudnn}, "", code, tuple(tests))

    return on


@pytest.fixture
def refresh(tmp_path, run, monkeypatch):
    def invoke(times_us, *options, **more):
        runs = [
            run(dict(zip(times_us, each, strict=True)), True, **more) for each in zip(*times_us.values(), strict=True)
        ]
        monkeypatch.setattr(driver, "visible_uuids", lambda: [card.uuid for card in times_us])
        monkeypatch.setattr(runner, "measure", lambda *_: runs)
        monkeypatch.setattr(runner, "list_measuring_tests", lambda _: [])
        return run_command("baseline", "refresh", f"--baselines={tmp_path}", *options)

    return invoke


def test_a_pinned_time_is_tighter_and_binds_only_its_card(cards, refresh, run):
    a, b, _ = cards
    refresh({a: [100, 100]})
    refresh({a: [100, 100.1, 99.9]}, "--pin")
    assert [test.verdict for test in run({a: 103, b: 103}).tests[::2]] == ["failed", "conforms"]
    assert run({a: 101.5}).exit_code == 0
    assert "1 times stay pinned to GPU-a" in refresh({a: [103, 103]}).output


def test_a_second_mode_between_processes_widens_a_pinned_tolerance_and_one_outlier_does_not(cards, refresh, run):
    a, b, _ = cards
    refresh({a: [100] * 6 + [103] * 2, b: [100] * 7 + [150]}, "--pin")
    assert [test.verdict for test in run({a: 103, b: 103}).tests[::2]] == ["conforms", "failed"]


def test_an_accepted_time_stays_pinned(cards, refresh, run, tmp_path):
    a = cards[0]
    refresh({a: [100, 100]}, "--pin")
    write_json(tmp_path / "run", run({a: 105}, kernels=("gemm",)))
    run_command("baseline", "accept", tmp_path / "run", f"--baselines={tmp_path}", "--reason=new")
    entry = stored_baseline(tmp_path, a.hardware, a.uuid).entries[KEY]
    assert (entry.value, entry.tolerance, entry.kernels) == (105, 2.1, ("gemm",))
    assert not stored_baseline(tmp_path, a.hardware).entries


def test_a_comparison_is_as_tight_as_a_pin_only_on_one_card_and_names_other_kernels(cards, refresh, run):
    a, b, _ = cards
    refresh({a: [100, 100], b: [104, 104]}, "--pin")
    assert compare_runs(run({a: 100}), run({b: 104})).exit_code == 0
    (slower,) = compare_runs(run({a: 99}), run({a: 101.5}, kernels=("gemm",))).changes
    assert "other kernels ran: now gemm; no longer fft" in slower.detail
    held = compare_runs(run({a: 100}), run({a: 100}, kernels=("gemm",)))
    assert (held.exit_code, [change.topic for change in held.changes]) == (0, ["kernels"])


def test_cards_are_pooled_at_once_or_one_after_the_other(cards, refresh, tmp_path):
    a, b, c = cards
    refresh({a: [100, 100], b: [104, 104]})
    entry = stored_baseline(tmp_path, a.hardware).entries[KEY]
    assert (entry.value, entry.spread, entry.first_call_us) == (102, 0, 900)
    refresh({a: [100, 100]})
    for card, us in ((b, 110), (c, 101), (b, 104)):
        assert refresh({card: [us, us]}, "--pool").exit_code == 0
    stored = stored_baseline(tmp_path, a.hardware)
    entry = stored.entries[KEY]
    assert (entry.value, entry.cards) == (101, {"GPU-a": 100, "GPU-b": 104, "GPU-c": 101})
    assert stored.provenance[entry.provenance].cards == ("GPU-a", "GPU-b", "GPU-c")


@pytest.mark.parametrize(
    ("us", "options", "more", "exit_code", "message"),
    [
        (130, [], {}, 1, "a card that is off"),
        (100, [], {"cudnn": "9.20"}, 4, "another version of cudnn"),
        (100, ["--pin"], {}, 4, "contradicts"),
        (100, ["--device=cpu"], {}, 4, "needs a GPU"),
    ],
)
def test_what_must_not_be_pooled_is_refused(cards, refresh, tmp_path, us, options, more, exit_code, message):
    refresh({cards[0]: [100, 100]})
    before = stored_baseline(tmp_path, cards[0].hardware)
    result = refresh({cards[1]: [us, us]}, "--pool", *options, **more)
    assert (result.exit_code, message in result.output) == (exit_code, True)
    assert stored_baseline(tmp_path, cards[0].hardware) == before


def test_one_cards_file_is_not_taken_for_anothers(cards, refresh, tmp_path):
    a, b, _ = cards
    refresh({a: [100, 100]}, "--pin")
    (tmp_path / file_name(a.hardware, a.uuid)).rename(tmp_path / file_name(b.hardware, b.uuid))
    with pytest.raises(FatalError, match="field card says 'GPU-a'") as stop:
        expected_entries([tmp_path], b)
    assert stop.value.exit_code is ExitCode.BAD_INPUT


def test_a_card_that_is_slow_already_is_not_pinned_without_a_reason(cards, refresh, tmp_path):
    a, b, _ = cards
    refresh({a: [100, 100]})
    assert refresh({b: [150, 150]}, "--pin").exit_code == 1
    assert not stored_baseline(tmp_path, b.hardware, b.uuid).entries


def test_a_slow_card_does_not_move_the_value_of_those_measured_with_it(cards, refresh):
    a, b, _ = cards
    result = refresh({a: [100, 100], b: [200, 200]})
    assert (result.exit_code, "far above the fastest" in result.output) == (6, True)


def test_transfers_may_differ_between_hosts_but_not_get_worse_on_one(cards, refresh, tmp_path):
    a, b, c = cards
    assert refresh({a: [100, 100]}, host_dependent=True).exit_code == 0
    assert refresh({b: [200, 200]}, "--pool", host_dependent=True).exit_code == 0
    assert stored_baseline(tmp_path, a.hardware).entries[KEY].cards == {"GPU-a": 100, "GPU-b": 200}
    assert refresh({a: [140, 140]}, "--pool", host_dependent=True).exit_code == 1
    assert refresh({c: [300, 300]}, host_dependent=True).exit_code == 0
