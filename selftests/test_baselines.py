"""Baseline files, and making entries from runs."""

import json
import math
from dataclasses import replace

import pytest

from gpuconform.device.discovery import Hardware
from gpuconform.outcomes import ExitCode, Stop, Verdict
from gpuconform.results import files
from gpuconform.results.baseline import merge_into, read_baseline, stored_entries
from gpuconform.results.pooling import pool
from gpuconform.results.record import CheckRecord, Measurement, RunRecord, exit_code_of, read_run


@pytest.fixture
def run(h100):
    def make(times, *others, started="first"):
        measured = [
            CheckRecord(key, Verdict.CONFORMS, h100.id, measurement=Measurement(key, "abc", "us", us, 0.12 * us, (us,)))
            for key, us in times.items()
        ]
        tests = (*measured, *others)
        code = exit_code_of(test.verdict for test in tests)
        return RunRecord("0", started, 1.0, "standard", 0, (h100,), {"driver": "1"}, "refresh", code, tests)

    return make


@pytest.fixture
def path(tmp_path, run):
    return merge_into(tmp_path, *pool([run({"a": 10.0, "b": 20.0})] * 2))


def test_an_entry_is_the_median_with_floor_and_spread_in_quadrature(run):
    (baseline,) = pool([run({"a": us}) for us in (100.0, 98.0, 300.0)])
    entry = baseline.entries["a"]
    assert (entry.value, entry.spread) == (100, pytest.approx(2 * 1.4826, abs=1e-3))
    assert entry.tolerance == pytest.approx(math.hypot(12, 3 * entry.spread), abs=1e-2)


@pytest.mark.parametrize(
    ("times", "verdict", "problem", "exit_code"),
    [
        ({"a": 1.0}, Verdict.FAILED, "failed", 1),
        ({"a": 1.0}, Verdict.NOT_RUN, "no verdict", 6),
        ({"a": 1.0}, Verdict.UNFIT, "no verdict", 7),
        ({"a": math.nan}, Verdict.CONFORMS, "not a number", 1),
        ({"b": 1.0}, Verdict.CONFORMS, "not every process", 6),
        ({}, Verdict.CONFORMS, "no test that measures", 5),
    ],
)
def test_an_unsound_run_is_refused(run, times, verdict, problem, exit_code):
    with pytest.raises(Stop, match=problem) as stop:
        pool([run({"a": 1.0}), run(times, CheckRecord("other", verdict))])
    assert stop.value.exit_code == exit_code


def test_an_interrupted_run_is_refused(run):
    with pytest.raises(Stop, match="exit code 2"):
        pool([replace(run({"a": 1.0}), exit_code=ExitCode.INTERRUPTED)])


def test_a_nan_survives_the_results_file_so_that_it_can_be_refused(run, tmp_path):
    files.write_file(tmp_path / "results.json", run({"a": math.nan}))
    with pytest.raises(Stop, match="not a number"):
        pool([read_run(tmp_path / "results.json")])


def test_merging_keeps_other_entries_and_drops_unused_provenance(path, run):
    merge_into(path.parent, *pool([run({"a": 11.0, "c": 5.0}, started="second")]))
    assert {key: entry.value for key, entry in read_baseline(path).entries.items()} == {"a": 11, "b": 20, "c": 5}
    merge_into(path.parent, *pool([run({"b": 21.0}, started="third")]))
    assert list(read_baseline(path).provenance) == ["second", "third"]


def test_a_later_folder_takes_precedence_entry_by_entry(path, run, tmp_path, h100):
    merge_into(tmp_path / "mine", *pool([run({"a": 11.0})]))
    entries = stored_entries([path.parent, tmp_path / "mine"], h100.hardware)
    assert {key: entry.value for key, entry in entries.items()} == {"a": 11, "b": 20}


@pytest.mark.parametrize(
    "other", [Hardware("NVIDIA H100 80GB HBM3", None, 400), Hardware("NVIDIA H100 80GB HBM3", "1g.10gb", 700)]
)
def test_other_hardware_does_not_meet_these_figures(path, other):
    assert stored_entries([path.parent], other) == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(path, encoding):
    before = read_baseline(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_baseline(path) == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda text: text[: text.index('"unit"')],
            "truncated at line 8, column 4, after field entries > a > tolerance",
        ),
        (lambda text: "", "truncated at line 1"),
        (lambda text: "[" * 100_000, "corrupt"),
        (lambda text: "[]", "format_version is missing"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "format_version is 2"),
        (lambda text: text.replace("10.0", "NaN"), "entries > a > value"),
        (lambda text: text.replace("10.0", '"10"'), "entries > a > value"),
        (lambda text: text.replace("10.0", "-1"), "entries > a > value"),
        (lambda text: text.replace("1.2", "Infinity"), "entries > a > tolerance"),
        (lambda text: text.replace('"spread"', '"sprad"', 1), "entries > a > spr"),
        (lambda text: text.replace('"b"', '"a"'), "field a appears twice"),
        (lambda text: text.replace('"first"', '"other"', 1), "entries > a > provenance"),
        (lambda text: text.replace("700", "350"), "field hardware"),
    ],
)
def test_a_bad_file_is_named_with_its_field_and_never_overwritten(path, run, spoil, message):
    path.write_text(spoiled := spoil(path.read_text()))
    with pytest.raises(Stop, match=message) as stop:
        merge_into(path.parent, *pool([run({"a": 11.0})]))
    assert (str(stop.value).startswith(str(path)), stop.value.exit_code, path.read_text()) == (True, 4, spoiled)


def test_an_oversized_file_is_refused(path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE_BYTES", 100)
    with pytest.raises(Stop, match="larger than the limit"):
        read_baseline(path)


def test_a_failed_write_leaves_the_old_file(path, run, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_text()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(Stop, match="No space left"):
        merge_into(path.parent, *pool([run({"a": 11.0})]))
    assert (path.read_text(), list(path.parent.glob(".*"))) == (before, [])
    assert list(json.loads(before)) == sorted(json.loads(before))
