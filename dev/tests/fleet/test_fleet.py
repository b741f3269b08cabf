"""Merging a fleet. The runs are made up, and no figure in them was measured. fleettests/ has the real Slurm."""

import json
import math
import os
import runpy
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest
from click.testing import CliRunner

from gpuconform.cli.main import main
from gpuconform.core.files import write_json
from gpuconform.core.finding import Finding
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.device import discovery
from gpuconform.device.discovery import Device, Hardware
from gpuconform.fleet import gathering, jobs, slurm, speed, summary
from gpuconform.fleet.merging import MergeOptions, merge
from gpuconform.fleet.request import Request
from gpuconform.results.record import CheckRecord, HealthFinding, Measurement, RunRecord, exit_code_of
from gpuconform.runner.collection import parametrize
from gpuconform.workloads.ceilings.cases import ceilings
from gpuconform.workloads.ceilings.work import Transfer

KEYS = [*(f"conv/latency/t{number}" for number in range(7)), "ceilings/latency/host-to-device"]
TIMES = len(KEYS)
RECORD = pydantic.TypeAdapter(RunRecord)


def records_on(device, ours=1, cudnn=2, slowdown=1.0, verdict="conforms", timed="conforms", case_hash="a", **last):
    def test(name, verdict="conforms", **more):
        return CheckRecord(f"tests/test_conv.py::test_it[{device.id}-{name}]", Verdict(verdict), device.id, **more)

    for subject, digest in (("direct", ours), ("cudnn", cudnn)):
        yield test(f"{subject}-fp32-layer", findings=(Finding("bound", 0.1, digest=f"{digest:016x}"),))
    for number, factor in enumerate(np.broadcast_to(slowdown, TIMES).tolist()):
        yield test(f"t{number}", timed, measurement=Measurement(KEYS[number], case_hash, "us", 100 * factor, 12))
    yield test("last", verdict, reason="the reason", **last)


def run_of(node, gpus=1, watts=700, odd=None, **fields):
    """`odd` is for its last GPU."""
    devices = [Device("cuda", Hardware("H100", None, watts), index, f"GPU-{node}-{index}") for index in range(gpus)]
    tests = tuple(test for d in devices for test in records_on(d, **(odd if odd and d is devices[-1] else {})))
    ending = exit_code_of(test.verdict for test in tests)
    run = RunRecord("0.1.0", "2030-01-02", 1.0, "standard", 0, tuple(devices), {"driver": "580"}, "", ending, tests)
    return replace(run, **{"host": node} | fields)


@pytest.fixture
def save(tmp_path):
    def save(*runs, folder=None):
        for run in runs:
            (place := tmp_path / (folder or run.host)).mkdir(parents=True, exist_ok=True)
            (place / "results.json").write_bytes(RECORD.dump_json(run))
        return place / "results.json"

    return save


@pytest.fixture
def merged(tmp_path):
    """The exit code, the nodes to drain, and each finding's node and topic."""

    def merged(*expected, **more):
        fleet = merge([tmp_path], MergeOptions(expected, **more))
        return fleet.exit_code, list(fleet.drain), sorted((f.node or "", f.topic) for f in fleet.findings)

    return merged


def command(*arguments):
    return CliRunner().invoke(main, ["fleet", *map(str, arguments)], catch_exceptions=False)


def health(severity):
    return {"health": (HealthFinding("cuda0", "ECC", severity, "errors.", "Reset it."),)}


ONE_SLOW = [1.3] + [1.0] * (TIMES - 1)
LIBRARY = {"verdict": "failed", "suspect": "library"}
KNOWN = {"verdict": "known-fault", "findings": (Finding("call", failure="wrong", known_fault="a-fault"),)}


def only(run, *places, selection=None):
    return replace(run, tests=tuple(run.tests[place] for place in places), selection=selection)


def on_the_cpu(node):
    cpu = Device("cpu", Hardware("EPYC"))
    return replace(run_of(node), devices=(cpu,), tests=tuple(records_on(cpu)))


@pytest.mark.parametrize(
    ("fields", "exit_code", "drained", "topics"),
    [
        ({}, 0, False, []),
        ({"odd": {"ours": 3}}, 1, True, ["bits"]),
        ({"odd": {"cudnn": 3}}, 6, False, ["bits"]),
        ({"odd": {"slowdown": ONE_SLOW}}, 1, True, ["speed"]),
        ({"odd": {"slowdown": 1.1}}, 1, True, ["speed"]),
        ({"odd": {"slowdown": 1.05}}, 0, False, []),
        ({"odd": {"slowdown": [1.11] + [1.0] * (TIMES - 1)}}, 0, False, []),
        ({"odd": {"slowdown": [1.0] * (TIMES - 1) + [1.26]}}, 0, False, []),
        ({"odd": {"slowdown": [1.0] * (TIMES - 1) + [2.0]}}, 1, True, ["speed"]),
        ({"odd": {"timed": "not-applicable"}}, 0, False, []),
        ({"odd": {"timed": "not-applicable", "slowdown": ONE_SLOW}}, 1, True, ["speed"]),
        ({"odd": {"timed": "not-applicable", "slowdown": 0.0}}, 1, True, ["run"]),
        ({"odd": LIBRARY}, 1, True, ["run"]),
        ({"odd": LIBRARY | {"suspect": "kernel"}}, 1, True, ["run"]),
        ({"odd": KNOWN}, 1, True, ["run"]),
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


@pytest.mark.parametrize("suspect", ["library", "kernel", "suite"])
@pytest.mark.parametrize("cards", [2, 5])
def test_a_failure_of_software_on_every_card_is_one_finding_and_drains_nobody(save, merged, suspect, cards):
    save(*(run_of(f"n{number}", odd=LIBRARY | {"suspect": suspect}) for number in range(cards)))
    assert merged() == (1, [], [("", "software")])
    save(run_of("n0", odd=LIBRARY | {"suspect": suspect}, **health("critical")))
    assert merged() == (1, ["n0"], [("", "software"), ("n0", "health")])


@pytest.mark.parametrize(
    ("suspect", "failing", "passing", "drained"),
    [("library", 1, 1, True), ("library", 2, 3, True), ("library", 4, 1, False), ("suite", 1, 3, False)],
)
def test_a_failure_of_software_is_a_cards_only_where_half_of_its_kind_pass(
    save, merged, tmp_path, suspect, failing, passing, drained
):
    bad = [f"bad{number}" for number in range(failing)]
    save(*(run_of(node, odd=LIBRARY | {"suspect": suspect}) for node in bad))
    save(*(run_of(f"good{number}") for number in range(passing)))
    assert merged()[:2] == (1, bad if drained else [])
    assert "bad0" in command("merge", tmp_path).output


@pytest.mark.parametrize("suspect", ["card", None])
def test_a_failure_that_points_to_the_card_drains_even_every_node(save, merged, suspect):
    save(*(run_of(node, odd=LIBRARY | {"suspect": suspect}) for node in "abc"))
    assert merged()[:2] == (1, list("abc"))


def test_only_a_card_of_its_kind_that_passed_the_test_turns_a_librarys_failure_on_a_card(save, merged):
    save(run_of("a", odd=LIBRARY))
    assert merged() == (1, [], [("", "software"), ("a", "peers")])
    save(run_of("b", odd={"verdict": "not-run"}), only(run_of("c"), 0), run_of("d", stack={"driver": "590"}))
    save(run_of("e", odd=KNOWN))
    assert merged()[:2] == (1, [])


def test_a_librarys_failure_hides_no_failure_of_the_card(save, merged):
    save(run_of("a", odd=LIBRARY), run_of("b", odd=LIBRARY), run_of("c", odd=LIBRARY | {"timed": "failed"}))
    assert merged() == (1, ["c"], [("", "software"), ("c", "run")])


def test_a_count_of_memory_never_points_to_the_card(root, h100, monkeypatch):
    """The host counts it, so one change in torch would otherwise drain every node."""
    # The self-tests' configuration would refuse the suite's markers.
    monkeypatch.setattr(pytest.mark, "_config", None)
    module, claims = runpy.run_path(str(root / "tests" / "test_peaks.py")), {}
    settings = SimpleNamespace(devices=[h100], level=Level.DEEP)
    for name in (name for name in module if name.startswith("test_")):
        marks, rows = {mark.name: mark for mark in module[name].pytestmark}, []
        definition = SimpleNamespace(get_closest_marker=marks.get, iter_markers=lambda key, of=marks: iter([of[key]]))
        parametrize(
            SimpleNamespace(definition=definition, parametrize=lambda _, new, to=rows: to.extend(new)), settings
        )
        claims[name] = {row.marks[0].args[0].suspect for row in rows}
    assert list(claims.values()) == [{"library"}] * 4


def test_known_faults_are_a_pass_only_where_all_cards_have_them(save, merged):
    save(*(run_of(node, odd=KNOWN) for node in "ab"))
    assert merged() == (0, [], [])
    save(run_of("c"))
    assert merged() == (6, [], [("c", "peers")])
    save(run_of("d"))
    assert merged() == (6, [], [("a", "run"), ("b", "run")])
    save(*map(run_of, "efgh"))
    assert merged() == (6, [], [("a", "run"), ("b", "run")])


def test_nodes_that_fell_back_to_the_cpu(save, merged):
    save(*map(on_the_cpu, "ab"))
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


@pytest.mark.parametrize("selection", [None, ("-k", "some")])
def test_runs_of_different_tests_are_no_pass(save, merged, selection):
    save(run_of("a"), *(only(run_of(node), 0, 1, 2, selection=selection) for node in "bc"))
    assert merged() == (6, [], [("b", "peers"), ("c", "peers")])
    save(*(only(run_of(node), place, selection=selection) for place, node in enumerate("abc")))
    assert merged() == (6, [], [(node, "peers") for node in "abc"])


def test_a_selection_is_shown_and_must_be_that_of_every_kind(save, merged, tmp_path):
    save(*(only(run_of(node), 0, selection=("-k", "a or b")) for node in "ab"))
    done = command("merge", tmp_path)
    assert (done.exit_code, "narrowed by: -k 'a or b'" in done.output) == (0, True)
    other = run_of("c", 2, selection=())
    save(replace(other, devices=tuple(replace(device, hardware=Hardware("A100")) for device in other.devices)))
    assert merged() == (6, [], [("", "peers")])


def test_times_of_different_work_are_no_pass(save, merged):
    save(run_of("a"), run_of("b", odd={"case_hash": "b", "slowdown": 5.0}))
    assert merged() == (6, [], [("a", "peers"), ("b", "peers")])


@pytest.mark.parametrize("share", [math.nan, math.inf])
def test_a_share_that_is_no_number_is_no_pass_whatever_the_verdict(save, merged, share):
    path = save(*map(run_of, "abc"))
    write_json(path, run_of("c", odd={"findings": (Finding("RMS bound", share),)}))
    assert merged() == (1, ["c"], [("c", "run")])


def test_an_old_result_counts_once_it_is_replaced_or_allowed(save, merged):
    save(run_of("a"), run_of("b", started="2029-12-01"))
    assert merged(max_age_days=40) == (0, [], [])
    save(run_of("b"), folder="again")
    assert merged() == (0, [], [("b", "peers")])


def test_a_summary_of_the_first_format_gives_way_to_its_results(save, merged):
    save(run_of("a"), run_of("b"))
    summary.write_summary(path := save(run_of("c", odd=KNOWN)))
    stored = json.loads(path.with_name(summary.FILE_NAME).read_text()) | {"format_version": 1}
    for name in ("passed", "other_tests", "software_failures", "known_faults"):
        del stored["run"]["devices"][0][name]
    path.with_name(summary.FILE_NAME).write_text(json.dumps(stored))
    assert merged() == (1, ["c"], [("c", "run")])


def test_the_transfers_that_depend_on_the_host_are_the_suites_own(h100):
    transfers = [case for case in ceilings(h100, Level.STANDARD) if isinstance(case, Transfer)]
    assert {f"ceilings/latency/{case.id} " for case in transfers} == set(speed.TRANSFERS)


def test_too_few_gpus_for_a_majority_are_no_pass_and_nobody_is_blamed(save, merged):
    save(run_of("a"))
    assert merged() == (6, [], [("a", "peers")])
    save(run_of("b"))
    assert merged() == (0, [], [])
    save(run_of("b", odd={"ours": 3}))
    assert merged() == (6, [], [("a", "bits"), ("b", "bits")])
    save(run_of("b", odd={"slowdown": 2.0}))
    assert merged() == (6, [], [("b", "speed")])


def test_a_slow_half_does_not_hide_itself(save, merged):
    save(*(run_of(node) for node in "abcd"), *(run_of(node, odd={"slowdown": 1.3}) for node in "efgh"))
    assert merged()[:2] == (1, list("efgh"))


@pytest.mark.parametrize(("gpus", "spread"), [(3, 0.015), (8, 0.015), (100, 0.015), (100, 0.08)])
def test_noise_is_no_outlier(save, merged, gpus, spread):
    """With the wide spread, many times are over the effect limit."""
    slowdowns = np.exp(np.random.default_rng(0).normal(0, spread, (gpus, TIMES)))
    save(*(run_of(f"n{number}", odd={"slowdown": slowdown}) for number, slowdown in enumerate(slowdowns)))
    assert merged() == (0, [], [])


def test_noise_among_few_gpus_blames_none(save, merged):
    slowdowns = np.exp(np.random.default_rng(0).normal(0, 0.15, (4, TIMES)))
    save(*(run_of(f"n{number}", odd={"slowdown": slowdown}) for number, slowdown in enumerate(slowdowns)))
    assert merged()[:2] == (6, [])


def test_many_whole_files_are_read_by_several_processes(save, tmp_path, monkeypatch):
    monkeypatch.setattr(gathering, "MIN_FILES_FOR_POOL", 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    whole, cut = save(run_of("a")), save(run_of("b"))
    cut.write_text("{")
    found = gathering.gather([tmp_path])
    assert found[whole] == summary.summarize(whole)
    assert "truncated" in found[cut]


def test_a_gpu_votes_once_and_its_earlier_runs_still_count(save, merged):
    save(run_of("a"), run_of("b"), run_of("c"))
    for copy in range(3):
        save(run_of("c", odd={"ours": 3}, started="2030-01-01"), folder=f"earlier{copy}")
    assert merged() == (1, ["c"], [("c", "bits")] * 3 + [("c", "peers")] * 3)


def test_a_copy_of_a_file_is_no_evidence_of_another_node(save, merged):
    save(run_of("a"), run_of("b"), run_of("b", host="c"))
    assert merged("a", "b", "c") == (6, [], [("c", "peers")])


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: b'{"tests": 3}',
        lambda content: b"\xff\xfe\x00",
        lambda content: b'{"x":' + b"[" * 100_000,
        lambda content: content.replace(b'"format_version":1', b'"format_version":2'),
        lambda content: content.replace(b"0000000000000001", b"not hexadecimal!"),
    ],
)
def test_a_file_that_does_not_read_is_named_and_missing(save, tmp_path, damage):
    path = save(*map(run_of, "abc"))
    summary.write_summary(path)
    path.write_bytes(damage(path.read_bytes()))
    for expected in ((), "abc"):
        fleet = merge([tmp_path], MergeOptions(expected))
        assert (fleet.exit_code, fleet.nodes, fleet.missing) == (6, ("a", "b"), 1)
        assert [str(path) in finding.message for finding in fleet.findings] == [True]


def test_a_summary_stands_only_for_the_file_that_it_was_made_of(save, tmp_path):
    write_json(path := save(run := run_of("a", 2)), run)
    summary.write_summary(path)
    copy = shutil.copytree(path.parent, tmp_path / "copy", copy_function=shutil.copyfile) / path.name
    os.utime(copy, (1, 1))
    assert summary.stored_summary(path) == summary.stored_summary(copy) == summary.summarize(path)
    copy.write_bytes(copy.read_bytes().replace(b"0000000000000001", b"0000000000000003"))
    os.utime(copy, (2, 2))
    assert summary.stored_summary(copy) is None
    stored = path.with_name(summary.FILE_NAME)
    stored.write_bytes(stored.read_bytes().replace(b'"names":"e', b'"names":"A'))
    assert summary.stored_summary(path) is None


def test_links_pipes_and_overlapping_folders(save, tmp_path):
    save(run_of("a"), run_of("b"))
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "results.json")
    found = gathering.gather([tmp_path, tmp_path / "a", tmp_path / "b" / "results.json"])
    assert [run if isinstance(run, str) else run.header.host for run in found.values()] == [
        *"ab",
        f"{tmp_path}/results.json: not a regular file",
    ]


def test_nodes_are_named_by_host_or_else_by_folder(save, merged):
    save(run_of("a.example.org"))
    save(run_of("b", host=None), folder="b")
    assert merged("a", "b", "c") == (6, ["c"], [("c", "missing")])
    save(run_of("x"), folder="c")
    assert merged("a.example.org", "b", "c", by_folder=True) == (0, [], [])


@pytest.mark.parametrize("hosts", ["gpu{}", "GPU{}", "gpu{}.example.org", "gpu{}.example"])
@pytest.mark.parametrize("listed", ["gpu{}", "Gpu{}", "gpu{}.EXAMPLE.org", "gpu{}.example.org."])
def test_a_domain_or_letter_case_makes_no_other_node(save, merged, hosts, listed):
    save(*(run_of(hosts.format(number)) for number in (1, 2)))
    assert merged(*map(listed.format, (1, 2)), "GPU1") == (0, [], [])
    assert merged(*map(listed.format, (1, 2, 3))) == (6, [listed.format(3)], [(listed.format(3), "missing")])


def test_other_domains_are_other_nodes(save, merged):
    save(run_of("n1.east"), run_of("n2.east"))
    assert merged("n1.east", "n2.east", "n1.west")[:2] == (6, ["n1.west"])
    save(run_of("n1"))
    with pytest.raises(FatalError, match=r"could be n1\.east or n1\.west"):
        merged("n1.east", "n1.west")


def test_what_is_hardly_a_node_is_missing_but_not_drained(save, merged):
    save(run_of("gpu1"), run_of("gpu2"))
    assert merged("Cluster", "gpu1", "gpu2") == (6, [], [("Cluster", "missing")])
    assert merged("10.0.0.1", "10.0.0.2")[:2] == (6, [])


def test_a_job_that_ends_worse_than_its_results_is_no_pass(save, merged):
    save(run_of("a"), run_of("b"))
    assert merged(exit_codes={"a": 0, "b": 4}) == (6, [], [("b", "run")])


@pytest.mark.parametrize(
    ("state", "code", "log", "drained"),
    [
        ("FAILED", 5, str(discovery.no_gpu_error()), True),
        ("FAILED", 5, "116 deselected", False),
        ("FAILED", 7, "it cannot be used: CUDA lists no device", True),
        ("FAILED", 7, f"it cannot be used: torch 2.13 {discovery.WRONG_TORCH}", False),
        ("TIMEOUT", 0, "", False),
    ],
)
def test_a_job_with_no_results_drains_only_for_a_fault_of_its_node(state, code, log, drained, tmp_path, monkeypatch):
    def submit(options, script):
        Path(options[-1].removeprefix("--output=")).write_text(log)
        return "7"

    monkeypatch.setattr(slurm, "submit", submit)
    monkeypatch.setattr(slurm, "job_states", lambda name: {"7": (state, "")})
    monkeypatch.setattr(slurm, "exit_of", lambda job: (code, 0))
    monkeypatch.setattr(jobs, "MIN_POLL_S", 0)
    screening = jobs.Screening(Request(tmp_path, 60, 60), id)
    screening.run([slurm.Node(name, "p", "idle", 8) for name in "ab"])
    assert [(f.exit_code, f.drain) for f in screening.findings] == [(7 if drained else 6, drained)] * 2


def test_a_node_with_fewer_gpus_than_slurm_lists(save, merged):
    save(run_of("a", 2), run_of("b", 1), run_of("c", 2))
    assert merged(gpus={"a": 2, "b": 1, "c": 4}) == (7, ["c"], [("c", "gpus")])


def test_the_command_writes_its_files_and_hostile_names_stay_text(save, tmp_path):
    save(*map(run_of, "abc"), run_of("d", odd={"ours": 3}))
    for number, name in enumerate(("a\nb", "x; reboot", "\x1b[2J[bold]", "-all")):
        save(run_of(name, odd={"verdict": "failed"}), folder=f"hostile\udcff{number}")
    (tmp_path / "nodes").write_text("a,b  # rack 1\nc d\ne[08-09]\n")
    done = command("merge", tmp_path, f"--expect={tmp_path / 'nodes'}", f"--out={tmp_path / 'out'}")
    assert done.exit_code == json.loads((tmp_path / "out" / "fleet.json").read_text())["exit_code"] == 1
    assert (tmp_path / "out" / "drain.txt").read_text() == "d\ne08\ne09\n"
    assert "\x1b" not in done.output
    for expected in ("\\x1b[2J[bold]", "left off the list", "bits of cuda0", "on which 7 of 8 agree", "Missing: 2"):
        assert expected in done.output


def test_nothing_found_and_bad_input(tmp_path, monkeypatch):
    assert command("merge", tmp_path, "--expect=a", f"--out={tmp_path}").exit_code == 5
    assert (tmp_path / "drain.txt").read_text() == ""
    assert command("merge", tmp_path / "absent", f"--out={tmp_path}").exit_code == 4
    assert not (tmp_path / "fleet.json").exists()
    monkeypatch.setenv("PATH", str(tmp_path))
    for arguments, expected in (
        (["--nodes=a"], "needs Slurm"),
        ([], "--nodes or --partition"),
        (["--nodes=a", "--time-limit=30"], "with a unit"),
        (["--nodes=a", "--sbatch=script.sh"], "one long option"),
        (["--nodes=a", "--sbatch=--job=x"], "decides that itself"),
        (["--nodes=a", "--", "--out", "x"], "chosen for it"),
    ):
        done = command("run", f"--out={tmp_path}", *arguments)
        assert (done.exit_code, expected in done.output) == (4, True)


def test_a_job_asks_for_every_gpu_and_quotes_its_arguments():
    assert [slurm.gpus_in(gres) for gres in ("(null)", "gpu:h100:6(S:0,1),gpu:a100:2,shard:32")] == [0, 8]
    request = Request(Path("/o"), 61, 1, ["--mem-per-gpu=1G"], ["-k", "a; `b` '\n$c"])
    options = request.options(slurm.Node("n", "p", "idle", 8), "job", Path("/o"))
    assert {"--exclusive", "--gres=gpu:8", "--time=2"} <= set(options)
    assert "--mem=0" not in options
    assert shlex.split(request.script(Path("/o")))[-4:] == ["--out=/o", "--gpus=all", *request.arguments]


def test_a_controller_that_stops_answering_is_no_hang(tmp_path, monkeypatch):
    def call(program, *arguments, script=""):
        if program != "sbatch":
            raise slurm.SlurmError(f"{program} failed")
        return "7\n"

    monkeypatch.setattr(slurm, "_call", call)
    screening = jobs.Screening(Request(tmp_path, 0.01, 0.01), (said := []).append)
    screening.run([slurm.Node("n", "p", "idle", 0)])
    assert [(f.message, f.drain) for f in screening.findings] == [("job 7 was given up: squeue failed", False)]
    assert f"scancel --name={screening.name}" in said[-1]
