"""`gpuconform baseline accept`, on records built in memory."""

import math
import multiprocessing
import shutil
from dataclasses import replace

import pytest
from commands import run_command

from gpuconform.core.files import write_json
from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import ExitCode, Verdict
from gpuconform.device.discovery import Device, Hardware
from gpuconform.measure.readings import Timing
from gpuconform.results.baselines.gate import Gate
from gpuconform.results.baselines.storage import (
    Baseline,
    Entry,
    Provenance,
    expected_entries,
    file_name,
    merge_into,
    read_baseline,
)
from gpuconform.results.record import CheckRecord, HealthFinding, Measurement, RunRecord, exit_code_of

CARD = Device("cuda", Hardware("NVIDIA H100 80GB HBM3", None, 700), 0, "GPU-a")
SECOND = replace(CARD, index=1, uuid="GPU-b")
FFT, DIRECT = "conv/latency/fft-batch=8", "conv/latency/direct-batch=8"
REMARK = Finding("declined: no such size", remark=True)


def record(function, verdict, subject="fft", on="cuda0", **fields):
    name, parameters = f"tests/test_conv.py::{function}[{on}-{subject}-batch=8]", {"subject": subject}
    return CheckRecord(name, Verdict(verdict), on, "conv", parameters, **fields)


def numerics(verdict="conforms", subject="fft"):
    return record("test_error", verdict, subject, findings=(Finding("RMS bound", 0.5),))


def timed(us=130.0, verdict="failed", subject="fft", on="cuda0", check="baseline", **fields):
    comparisons = {"failed": "slower", "conforms": "same", "no-baseline": None, "not-applicable": None}
    comparison = comparisons.get(verdict, "inconclusive")
    against = (100.0, 12.0, comparison) if comparison else ()
    measurement = Measurement(f"conv/latency/{subject}-batch=8", "abc", "us", us, 0.12 * us, (us,), *against)
    finding = Finding(check, failure="slower" if verdict == "failed" else None)
    return record("test_latency", verdict, subject, on, findings=(finding,), measurement=replace(measurement, **fields))


def clocks(severity):
    return (HealthFinding("cuda0", "clocks", severity, "", ""),)


def run(*tests, checked=True, **fields):
    if checked:
        places = {(test.parameters["subject"], test.device) for test in tests if test.measurement}
        tests += tuple(record("test_exact", "conforms", *place, findings=(Finding("exact"),)) for place in places)
    code = exit_code_of(test.verdict for test in tests)
    return replace(RunRecord("1", "night", 1.0, "smoke", 0, (CARD, SECOND), {"cudnn": "9"}, "", code, tests), **fields)


@pytest.fixture
def path(tmp_path):
    entries = dict.fromkeys((FFT, DIRECT), Entry(100.0, 2.0, 13.4, "us", "abc", "first"))
    return merge_into(tmp_path / "baselines", Baseline(CARD.hardware, entries, {"first": Provenance("1", 3, (), {})}))


@pytest.fixture
def accept(tmp_path, path):
    def invoke(results, *options, reason="a new heuristic", name="results.json"):
        write_json(tmp_path / name, results)
        options = (f"--baselines={path.parent}", f"--reason={reason}", *options)
        return run_command("baseline", "accept", tmp_path / name, *options)

    return invoke


def values(path):
    return {key: entry.value for key, entry in read_baseline(path).entries.items()}


def test_a_slower_time_is_taken_in_with_its_reason_and_the_known_spread(accept, path):
    result = accept(run(numerics(), timed(), timed(subject="direct"), numerics("failed", "direct")), "-k", "fft")
    assert (result.exit_code, values(path)) == (0, {FFT: 130, DIRECT: 100})
    assert f"{FFT} 100.00 µs 130.00 µs +30.0%" in " ".join(result.output.split())
    stored = read_baseline(path)
    entry = stored.entries[FFT]
    assert stored.provenance[entry.provenance] == Provenance("1", 1, ("GPU-a",), {"cudnn": "9"}, "a new heuristic")
    assert (entry.spread, entry.tolerance) == pytest.approx((2.6, math.hypot(15.6, 3 * 2.6)), abs=1e-3)


def test_what_the_real_gate_failed_passes_it_once_accepted(accept, path):
    def judged(us, recording=False):
        gate = Gate("conv", "fft-batch=8", CARD, expected_entries([path.parent], CARD), "", recording)
        finding = gate.latency("case", lambda: Timing((us,) * 7))
        verdict = "failed" if finding.failure else "conforms"
        return record("test_latency", verdict, findings=(finding,), measurement=gate.measurement)

    assert accept(run(judged(100.0, recording=True)), "-k", "fft").exit_code == 0
    assert (slower := judged(150.0)).verdict == "failed"
    assert accept(run(slower), "-k", "fft").exit_code == 0
    assert [judged(us).verdict for us in (150.0, 190.0)] == ["conforms", "failed"]


@pytest.mark.parametrize(
    ("keyword", "taken"),
    [
        ("FFT and batch=8", {FFT}),
        ("not fft", {DIRECT}),
        ("test_latency[cuda0-direct-batch=8]", {DIRECT}),
        ("test_conv.py and gpu and (fft or direct)", {FFT, DIRECT}),
        (None, {FFT}),
    ],
)
def test_tests_are_selected_as_by_pytest(accept, path, keyword, taken):
    result = accept(run(timed(), timed(101.0, "conforms", "direct")), *(["-k", keyword] if keyword else []))
    assert (result.exit_code, {key for key, value in values(path).items() if value != 100}) == (0, taken)


@pytest.mark.parametrize(
    ("results", "keyword", "exit_code", "message"),
    [
        (run(timed(), numerics("failed")), "latency", 1, "test_error"),
        (run(timed(), numerics("not-run")), "latency", 6, "got no verdict"),
        (run(timed(), CheckRecord("crash", Verdict.FAILED, reason="\x1b[2J")), "latency", 1, "crash: \\x1b[2J"),
        (run(timed(), checked=False), "fft", 6, "values the run did not check"),
        (run(timed(), numerics(subject="direct"), checked=False), "fft", 6, "values the run did not check"),
        (run(timed(), numerics("not-applicable"), checked=False), "fft", 6, "values the run did not check"),
        (run(timed(), replace(numerics("known-fault"), findings=(REMARK,)), checked=False), "fft", 6, "did not check"),
        (run(timed(), replace(numerics(), id="tests/test_peaks.py::test"), checked=False), "fft", 6, "did not check"),
        (run(timed(verdict="not-applicable"), health=clocks("warning")), "fft", 7, "throttled"),
        (run(timed(), health=clocks("critical")), "fft", 7, "critical health"),
        (run(timed(check="shape")), "fft", 1, "failed"),
        (run(timed(comparison="same")), "fft", 1, "failed"),
        (run(timed(math.nan)), "fft", 1, "not a number"),
        (run(timed(0.0, "conforms")), "fft", 1, "not a number"),
        (run(timed(verdict="inconclusive")), "fft", 6, "got no verdict"),
        (run(timed(verdict="unfit")), "fft", 7, "throttled"),
        (run(timed(), timed(verdict="unfit", subject="direct")), "fft", 7, "throttled"),
        (run(timed(verdict="no-baseline", samples=(60, 130, 200))), "fft", 6, "too noisy"),
        (run(timed(), timed(260.0, on="cuda1")), "fft", 6, "disagree between cards"),
        (run(timed(case_hash="earlier")), "fft", 6, "changed since the run"),
        (run(timed(on="cuda7")), "fft", 4, "no device"),
        (run(timed(), exit_code=ExitCode.INTERRUPTED), "fft", 2, "cut short"),
        (run(timed()), "winograd", 5, "matches -k 'winograd'"),
        (run(timed(), numerics()), "error", 5, "no selected test measured"),
        (run(timed()), " ", 4, "-k is empty"),
        (run(timed()), "fft and", 4, "at column 8"),
    ],
)
def test_what_must_not_become_a_baseline_is_refused(accept, path, results, keyword, exit_code, message):
    before, result = path.read_bytes(), accept(results, "-k", keyword)
    assert (result.exit_code, message in result.output, path.read_bytes()) == (exit_code, True, before), result.output


@pytest.mark.parametrize("reason", ["", " \n", "\u200b", "caf\udce9"])
def test_a_reason_is_required(accept, path, reason):
    result = accept(run(timed()), reason=reason)
    assert (result.exit_code, "--reason is" in result.output, values(path)[FFT]) == (4, True, 100)


def test_the_times_of_a_card_that_had_no_baseline_are_taken_in(accept, path):
    assert accept(run(timed(7.0, "not-applicable", "new"))).exit_code == 0
    assert values(path)["conv/latency/new-batch=8"] == 7


def test_a_noisy_time_is_refused_and_the_others_are_taken_in(accept, path):
    result = accept(run(timed(), timed(verdict="no-baseline", subject="direct", samples=(60, 130, 200))))
    assert (result.exit_code, "direct" in result.output, values(path)) == (6, True, {FFT: 130, DIRECT: 100})


def test_the_spread_of_an_entry_that_gates_nothing_is_not_kept(accept, path):
    loose = {FFT: Entry(100.0, 60.0, 187.0, "us", "abc", "first")}
    merge_into(path.parent, replace(read_baseline(path), entries=loose))
    assert accept(run(timed(100.0, "no-baseline"))).exit_code == 0
    assert read_baseline(path).entries[FFT].tolerance == 12


def test_a_dry_run_writes_nothing(accept, path):
    result = accept(run(timed()), "--dry-run")
    assert (result.exit_code, "130.00 µs" in result.output, values(path)[FFT]) == (0, True, 100)


def test_a_changed_case_is_taken_in_and_cards_are_pooled(accept, path):
    tests = [timed(us, "no-baseline", on=on, case_hash="new") for us, on in ((50.0, "cuda0"), (52.0, "cuda1"))]
    assert accept(run(*tests)).exit_code == 0
    stored = read_baseline(path)
    entry = stored.entries[FFT]
    assert (entry.value, entry.case_hash, stored.provenance[entry.provenance].cards) == (51, "new", ("GPU-a", "GPU-b"))


def test_each_reason_for_one_run_is_kept_and_shown_as_text(accept, path):
    results = run(timed(), timed(subject="direct"))
    accept(results, "-k", "fft", reason="[red]one\x1b[2J")
    accept(results, "-k", "direct", reason="two")
    stored = read_baseline(path)
    reasons = {key: stored.provenance[entry.provenance].reason for key, entry in stored.entries.items()}
    assert reasons == {FFT: "[red]one\x1b[2J", DIRECT: "two"}
    assert "reason: [red]one\\x1b[2J" in run_command("baseline", "show", path).output


def test_the_shipped_entries_stay_as_they_are(accept, path, root):
    shipped = read_baseline(shutil.copy(root / "baselines" / file_name(CARD.hardware), path))
    assert accept(run(timed(verdict="no-baseline"))).exit_code == 0
    stored = read_baseline(path)
    assert stored.entries == shipped.entries | {FFT: stored.entries[FFT]}


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_accepts_and_refreshes_at_once_lose_nothing(accept, path):
    names, rounds = ("accept0", "accept1", "refresh0", "refresh1"), range(8)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(len(names))

    def write(name):
        for subject in (f"{name}.{number}" for number in rounds):
            barrier.wait(timeout=60)
            if name.startswith("accept"):
                assert accept(run(timed(1.0, "no-baseline", subject)), reason=subject, name=name).exit_code == 0
            else:
                entries = {f"conv/latency/{subject}-batch=8": Entry(1.0, 0.0, 0.1, "us", "abc", "night")}
                merge_into(path.parent, Baseline(CARD.hardware, entries, {"night": Provenance(subject, 3, (), {})}))

    processes = [context.Process(target=write, args=(name,)) for name in names]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * len(names)
    stored = read_baseline(path)
    for subject in (f"{name}.{number}" for name in names for number in rounds):
        source = stored.provenance[stored.entries[f"conv/latency/{subject}-batch=8"].provenance]
        assert subject in (source.reason, source.suite_version)
    assert len(stored.entries) == 2 + len(names) * len(rounds)
