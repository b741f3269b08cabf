"""`gpuconform fleet run` on a real Slurm, with the CPU device."""

import json
import signal
from functools import partial

import pytest

pytestmark = pytest.mark.slurm

ONE_TEST = (
    "tests/test_conv.py::test_error_is_within_the_derived_bound",
    *("--device=cpu", "--level=smoke", "-n0", "-k", "direct and alexnet.conv1"),
)
FAILING_NODES = ("--out=out", "--", "-p", "node_failure")


@pytest.fixture
def start(cluster, forking_commands, tmp_path):
    """Start the command and its jobs as forks. A test of how a process ends calls `cluster.start` itself."""
    return partial(cluster.start, cwd=tmp_path, python=forking_commands / "python")


def wait_for_report(process, out):
    try:
        printed, _ = process.communicate(timeout=150)
    finally:
        process.kill()
    assert (out / "fleet.json").exists(), printed
    fleet = json.loads((out / "fleet.json").read_text())
    assert fleet["exit_code"] == process.returncode
    assert (out / "drain.txt").read_text().split() == fleet["drain"]
    return fleet, {finding["node"]: finding["message"] for finding in fleet["findings"]}


def test_a_healthy_pair_conforms_and_its_results_never_pass_for_a_later_run(cluster, start, tmp_path):
    out = tmp_path / "100%j 'of' $(touch ran)"
    comment = "--sbatch=--comment=a; touch ran"
    fleet, messages = wait_for_report(start("--nodes=n[1-2]", f"--out={out}", comment, "--", *ONE_TEST), out)
    assert (fleet["exit_code"], fleet["nodes"], fleet["drain"], messages) == (0, ["n1", "n2"], [], {})
    assert [(kind["devices"], kind["outputs"]) for kind in fleet["kinds"]] == [(2, 1)]
    assert list(tmp_path.iterdir()) == [out]
    for node in ("n1", "n2"):
        (folder,) = out.glob(f"*/{node}")
        assert "CONFORMS" in (folder / "slurm.log").read_text()
        assert (folder / "results.summary.json").exists()
    jobs = cluster.call("scontrol", "show", "jobs")
    assert (jobs.count("Comment=a; touch ran"), jobs.count("gpu:2")) == (2, 1)

    cluster.call("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    fleet, messages = wait_for_report(start("--partition=screen", f"--out={out}", "--", "--seed=x"), out)
    cluster.call("scontrol", "update", "NodeName=n2", "State=RESUME")
    assert (fleet["exit_code"], fleet["nodes"], fleet["missing"], fleet["drain"]) == (7, [], 2, ["n2"])
    assert "exit code 4" in messages["n1"]
    assert "--seed" in messages["n1"]
    assert "Slurm has the node as down" in messages["n2"]


def test_a_selection_of_no_tests_drains_no_node_with_gpus(start, tmp_path):
    arguments = ("--nodes=N1.example.org", "--out=out", "--", *ONE_TEST, "-k", "no_such_test")
    fleet, _ = wait_for_report(start(*arguments), tmp_path / "out")
    assert (fleet["exit_code"], fleet["nodes"], fleet["drain"]) == (6, ["n1"], [])
    assert "no test was judged" in [finding["message"] for finding in fleet["findings"]]


def test_a_job_that_is_killed_or_times_out_is_a_finding(cluster, tmp_path):
    process = cluster.start("--partition=screen", "--time-limit=8s", *FAILING_NODES, cwd=tmp_path, KILLED_NODE="n1")
    fleet, messages = wait_for_report(process, tmp_path / "out")
    assert (fleet["exit_code"], fleet["drain"]) == (7, ["n1", "n2"])
    assert "killed by signal 9" in messages["n1"]
    assert "timed out" in messages["n2"]
    cluster.wait_until(lambda: not cluster.jobs())


def test_a_node_that_dies_is_drained_and_one_that_is_busy_is_not(cluster, tmp_path):
    cluster.call("sbatch", "--job-name=theirs", "--nodelist=n1", "--output=/dev/null", "--wrap=sleep 120")
    cluster.wait_until(lambda: cluster.jobs() == ["RUNNING theirs"])
    process = cluster.start("--nodes=n1,n2", "--queue-limit=4s", *FAILING_NODES, cwd=tmp_path)
    cluster.wait_until(lambda: any(tmp_path.glob("out/*/n2/slurm.log")))
    cluster.call("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    fleet, messages = wait_for_report(process, tmp_path / "out")
    cluster.call("scontrol", "update", "NodeName=n2", "State=RESUME")
    assert (fleet["exit_code"], fleet["missing"], fleet["drain"]) == (7, 2, ["n2"])
    assert "did not start within 4 s" in messages["n1"]
    assert "NODE_FAIL" in messages["n2"]
    cluster.wait_until(lambda: cluster.jobs() == ["RUNNING theirs"])


def test_an_interruption_cancels_our_jobs_and_no_others(cluster, tmp_path):
    cluster.call("sbatch", "--job-name=theirs", "--nodelist=n1", "--output=/dev/null", "--wrap=sleep 120")
    cluster.wait_until(lambda: cluster.jobs() == ["RUNNING theirs"])
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "fleet.json").write_text("of an earlier run")
    process = cluster.start("--nodes=n1,n2", *FAILING_NODES, cwd=tmp_path)
    cluster.wait_until(lambda: len(cluster.jobs()) == 3)
    # Handled as Ctrl-C is, which a shell's background jobs inherit as ignored.
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    assert process.returncode == 2
    assert not (tmp_path / "out" / "fleet.json").exists()
    cluster.wait_until(lambda: cluster.jobs() == ["RUNNING theirs"])


def test_what_slurm_refuses_is_bad_input(start):
    for arguments, expected in (
        (["--nodes=n[1-3]"], "Slurm lists no node n3"),
        (["--nodes=n1", "--sbatch=--no-such-option"], "no-such-option"),
    ):
        process = start(*arguments, "--out=out")
        assert expected in process.communicate(timeout=60)[0]
        assert process.returncode == 4
