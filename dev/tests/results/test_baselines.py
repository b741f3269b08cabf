"""Reading and merging baseline files, and `gpuconform baseline refresh`."""

import json
import math
import re
from dataclasses import replace

import pytest
from commands import run_command

from gpuconform.core import files, reading
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.device.discovery import Hardware
from gpuconform.operators.conv2d import layers
from gpuconform.operators.quantized_gemm import projections
from gpuconform.results.baselines.pooling import MeasuringTest, pool
from gpuconform.results.baselines.storage import merge_into, read_baseline, stored_entries
from gpuconform.results.record import CheckRecord, Measurement, RunRecord, exit_code_of, read_run
from gpuconform.runner import refresh as runner
from gpuconform.workloads.spiking.checks.cases import timed_networks
from gpuconform.workloads.vram.phi.case import models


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
def test_a_bad_run_is_refused(run, times, verdict, problem, exit_code):
    with pytest.raises(FatalError, match=problem) as raised:
        pool([run({"a": 1.0}), run(times, CheckRecord("other", verdict))])
    assert raised.value.exit_code == exit_code


def test_memory_may_come_from_the_first_process_alone(run, h100):
    memory = CheckRecord("m", Verdict.CONFORMS, h100.id, measurement=Measurement("m", "abc", "bytes", 5, 1, (5,)))
    (baseline,) = pool([run({"a": 1.0}, memory), run({"a": 1.0})])
    assert baseline.entries["m"].value == 5
    with pytest.raises(FatalError, match="not every process"):
        pool([run({"a": 1.0}), run({"a": 1.0}, memory)])
    with pytest.raises(FatalError, match="not every process"):
        pool([run({"a": 1.0}, memory), run({"a": 1.0}, CheckRecord("m", Verdict.NOT_APPLICABLE, h100.id))])


def test_an_interrupted_run_is_refused(run):
    with pytest.raises(FatalError, match="exit code 2"):
        pool([replace(run({"a": 1.0}), exit_code=ExitCode.INTERRUPTED)])


def test_a_nan_survives_the_results_file_so_that_it_can_be_refused(run, tmp_path):
    files.write_json(tmp_path / "results.json", run({"a": math.nan}))
    with pytest.raises(FatalError, match="not a number"):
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
    ("corrupt", "message"),
    [
        (
            lambda text: text[: text.index('"unit"')],
            "truncated at line 13, column 4, after field entries > a > tolerance",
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
def test_a_bad_file_is_named_with_its_field_and_never_overwritten(path, run, corrupt, message):
    path.write_text(corrupted := corrupt(path.read_text()))
    with pytest.raises(FatalError, match=message) as raised:
        merge_into(path.parent, *pool([run({"a": 11.0})]))
    assert (str(raised.value).startswith(str(path)), raised.value.exit_code, path.read_text()) == (True, 4, corrupted)


def test_an_oversized_file_is_refused(path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 100)
    with pytest.raises(FatalError, match="larger than the limit"):
        read_baseline(path)


def test_a_failed_write_leaves_the_old_file(path, run, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_text()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(FatalError, match="No space left"):
        merge_into(path.parent, *pool([run({"a": 11.0})]))
    assert (path.read_text(), list(path.parent.glob(".*"))) == (before, [])
    assert list(json.loads(before)) == sorted(json.loads(before))


LIVE = [
    MeasuringTest("cuda0", "conv", "fft-fp32-small", "fft-fp32"),
    MeasuringTest("cuda0", "conv", "fft-fp32-large", "fft-fp32"),
    MeasuringTest("cuda0", "vram", "phi"),
]
SMALL, LARGE = "conv/latency/fft-fp32-small", "conv/latency/fft-fp32-large"
ORPHANS = {"conv/latency/retired-fp32-small", "conv/latency/fft-fp32-retired", "vram/memory/retired"}
USERS = {"conv/latency/mine-fp32-small", "conv/latency/fft-fp32-tuned-fp32-small"}


@pytest.fixture
def refresh(tmp_path, run, monkeypatch):
    """Refresh one test, in a file that also has the entries of another, of retired ones, and of a user's."""
    retired = "conv/latency/retired-fp32-small"
    merge_into(tmp_path, *pool([run(dict.fromkeys((SMALL, LARGE, retired), 1.0))], built_in_only=True))
    path = merge_into(tmp_path, *pool([run(dict.fromkeys(USERS | ORPHANS - {retired}, 1.0), started="second")]))
    monkeypatch.setattr(runner, "measure", lambda *_: [run({SMALL: 0.5}, started="third")])
    monkeypatch.setattr(runner, "list_measuring_tests", lambda _: LIVE)

    def invoke(*options):
        result = run_command("baseline", "refresh", f"--baselines={tmp_path}", "-k", "small", "--level=smoke", *options)
        return result, read_baseline(path)

    return invoke


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ([], ORPHANS | USERS),
        (["--prune", "--dry-run"], ORPHANS | USERS),
        (["--prune"], USERS),
        (["--prune-unloaded"], set()),
    ],
)
def test_orphans_are_listed_and_only_they_are_pruned(refresh, options, left):
    result, stored = refresh(*options)
    assert (result.exit_code, set(stored.entries)) == (0, {SMALL, LARGE} | left)
    orphaned, unloaded = result.output.partition("Orphaned")[2].split("not loaded")
    assert [set(re.findall(r"^\w+/\S+", text, re.MULTILINE)) for text in (orphaned, unloaded)] == [ORPHANS, USERS]


@pytest.mark.parametrize(
    ("options", "listed", "built_in_only"),
    [([], LIVE, True), (["--kernels=mine"], LIVE, False), ([], [*LIVE, replace(LIVE[0], built_in=False)], False)],
)
def test_a_refresh_records_whether_a_users_subjects_were_loaded(refresh, monkeypatch, options, listed, built_in_only):
    monkeypatch.setattr(runner, "list_measuring_tests", lambda _: listed)
    assert refresh(*options)[1].provenance["third"].built_in_only is built_in_only


@pytest.mark.parametrize(("options", "exit_code"), [([], 0), (["--prune"], 3)])
def test_without_a_listing_nothing_is_pruned_and_the_figures_are_kept(refresh, monkeypatch, options, exit_code):
    def broken(arguments):
        raise FatalError("no listing", ExitCode.INTERNAL_ERROR)

    monkeypatch.setattr(runner, "list_measuring_tests", broken)
    result, stored = refresh(*options)
    assert (result.exit_code, "no listing" in result.output) == (exit_code, True)
    assert (stored.entries[SMALL].value, set(stored.entries)) == (0.5, {SMALL, LARGE} | ORPHANS | USERS)


@pytest.fixture
def refresh_with(path, monkeypatch):
    """Refresh from the given runs, over the entries a = 10 and b = 20."""

    def invoke(runs, *options):
        monkeypatch.setattr(runner, "measure", lambda *_: runs)
        monkeypatch.setattr(runner, "list_measuring_tests", lambda _: [])
        result = run_command("baseline", "refresh", f"--baselines={path.parent}", *options)
        return result, {key: entry.value for key, entry in read_baseline(path).entries.items()}

    return invoke


@pytest.mark.parametrize(
    ("times", "written"),
    [
        ((4, 7, 10), False),
        ((3, 9, 9), False),
        ((9, 9, 30), True),
        ((8, 9.28, 9.28), True),
        ((8.7, 9, 9.3), True),
    ],
)
def test_noise_is_refused_entry_by_entry(refresh_with, run, times, written):
    result, values = refresh_with([run({"a": us, "b": 19.0}, started="second") for us in times], "--reason=any")
    assert (result.exit_code, values) == ((0, {"a": times[1], "b": 19}) if written else (6, {"a": 10, "b": 19}))
    assert ("too noisy to gate" in result.output) != written


@pytest.mark.parametrize(
    "measurements",
    [
        [Measurement("c", "abc", "us", 9.0, 1.08, (3.0, 6.0, 9.0, 12.0, 15.0))] * 3,
        [Measurement("c", "abc", "bytes", mib * 2**20, 20 * 2**20) for mib in (500, 600, 700)],
    ],
)
def test_scattered_samples_and_unsteady_memory_are_refused(refresh_with, run, h100, measurements):
    runs = [run({"a": 9.0}, CheckRecord("c", Verdict.CONFORMS, h100.id, measurement=m)) for m in measurements]
    result, values = refresh_with(runs)
    assert (result.exit_code, values) == (6, {"a": 9, "b": 20})


def test_a_worse_value_needs_a_reason_and_the_old_file_is_kept(refresh_with, run, path):
    before, runs = path.read_bytes(), [run({"a": 84.3, "b": 19.0}, started="second")] * 3
    for options, exit_code in (([], 1), (["--dry-run"], 0)):
        result, _ = refresh_with(runs, *options)
        assert (result.exit_code, "(+743.0%)" in result.output, path.read_bytes()) == (exit_code, True, before)
    assert refresh_with(runs, "--reason= ")[0].exit_code == 4
    result, values = refresh_with(runs, "--reason=a safer kernel")
    assert (result.exit_code, values) == (0, {"a": 84.3, "b": 19})
    assert read_baseline(path).provenance["second"].reason == "a safer kernel"
    assert refresh_with([run({"a": 90.0}, started="third")] * 3)[0].exit_code == 0
    oldest, _ = sorted(path.parent.glob(f"previous/*/{path.name}"))
    assert oldest.read_bytes() == before


def test_an_entry_of_a_changed_case_is_shown_and_replaced_with_no_reason(refresh_with, run, path):
    path.write_text(path.read_text().replace('"abc"', '"outdated"'))
    result, values = refresh_with([run({"a": 50.0}, started="second")] * 3)
    assert (result.exit_code, values["a"], read_baseline(path).entries["a"].case_hash) == (0, 50, "abc")
    assert re.search(r"a +10.00 µs +50.00 µs", result.output)


def test_a_dry_run_makes_no_folder(refresh_with, run, tmp_path):
    result, _ = refresh_with([run({"a": 9.0})] * 3, "--dry-run", f"--baselines={tmp_path / 'new'}")
    assert (result.exit_code, (tmp_path / "new").exists()) == (0, False)


def test_shipping_marks_the_steady_entries(tmp_path, run):
    path = merge_into(tmp_path, *pool([run({"a": 10.0, "b": us}) for us in (9.7, 10.0, 10.3)]))
    assert run_command("baseline", "ship", path).exit_code == 0
    stored = read_baseline(path)
    assert (list(stored.entries), stored.provenance["first"].shipped) == (["a"], True)


def test_an_entry_that_was_recorded_anew_meanwhile_is_not_pruned(path, run):
    seen = read_baseline(path).entries
    merge_into(path.parent, *pool([run({"a": 11.0}, started="second")]))
    merge_into(path.parent, *pool([run({"c": 5.0}, started="third")]), prune=seen)
    assert set(read_baseline(path).entries) == {"a", "c"}


def test_the_real_suite_lists_every_measuring_test_whatever_the_environment_selects(
    root, monkeypatch, forking_commands
):
    monkeypatch.setattr(runner, "RUN", (str(forking_commands / "gpuconform"), "run"))
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k nothing")
    listed = runner.list_measuring_tests(["--device=cpu", f"--kernels={root / 'examples' / 'unfolded.py'}"])
    assert {test.workload for test in listed} >= {"conv", "qgemm", "spiking", "vram"}
    assert MeasuringTest("cpu", "conv", "fft-fp32-vgg19.conv4_1-batch=8", "fft-fp32") in listed
    assert {test.subject.partition("-")[0] for test in listed if not test.built_in} == {"unfolded"}


@pytest.mark.parametrize("cases", [layers.timed_cases, projections.timed_cases, timed_networks, models])
def test_the_deepest_level_measures_all_that_any_does_so_that_no_live_entry_looks_orphaned(cases, cpu, h100):
    for device in (cpu, h100):
        anywhere = {case.id for level in Level for case in cases(device, level)}
        assert anywhere == {case.id for case in cases(device, max(Level))}
