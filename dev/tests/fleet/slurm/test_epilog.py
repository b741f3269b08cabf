"""The manual's epilog on a real Slurm. The command that it calls is the real one, turned to a test on the CPU."""

import shlex
import sys
from dataclasses import replace

import pytest
import records
from manual import shown_file

from gpuconform.core.files import write_bytes, write_json

pytestmark = pytest.mark.slurm

COMMAND = """#!/bin/bash
[[ $1 == run ]] || {{ [[ ! -e results.json ]] || exec {python} -m gpuconform "$@"; exit 5; }}
echo "$* ${{CUDA_VISIBLE_DEVICES-all}}" >>../calls
rm -f results.json
{run}
"""
ON_THE_CPU = (
    '{python} -m gpuconform "${{@/--gpus=all/--device=cpu}}" -n0 -k "(direct or truncated) and alexnet.conv1" '
    "tests/test_conv.py::test_error_is_within_the_derived_bound"
)


class Node:
    """The node n1, which has two GPUs for Slurm."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.out = cluster, folder, folder / "out"
        self.python = shlex.join(["env", f"PYTHONPATH={':'.join(sys.path)}", "OMP_NUM_THREADS=1", sys.executable])
        script = shown_file("fleet/monitoring.md", "gpuconform-epilog")
        script = script.replace("/opt/gpuconform/bin", str(folder)).replace("/var/lib/gpuconform", str(self.out))
        cluster.set_epilog(script)
        (folder / "calls").touch()

    def set_run(self, run):
        write_bytes(self.folder / "gpuconform", COMMAND.format(python=self.python, run=run).encode(), mode=0o755)

    def submit(self, name, command, *options):
        fixed = ("--parsable", "--nodelist=n1", "--output=/dev/null", "--mem=10")
        return self.cluster.call("sbatch", *fixed, f"--job-name={name}", f"--wrap={command}", *options)

    def after_a_job(self, others=(), gpus=("--gres=gpu:1",)):
        """Returns the node's reason for being drained, and how often the suite has run."""
        assert self.submit("ends", "true", *gpus).isdecimal()
        self.cluster.wait_until(lambda: self.cluster.jobs() == list(others))
        return self.cluster.call("sinfo", "--noheader", "--nodes=n1", "--format=%E"), len(self.calls())

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def resume(self):
        self.cluster.call("scontrol", "update", "NodeName=n1", "State=RESUME")


@pytest.fixture
def node(cluster, tmp_path):
    yield (node := Node(cluster, tmp_path))
    node.resume()


def test_a_failing_run_drains_the_node_and_a_conforming_one_does_not(node):
    run = ON_THE_CPU.format(python=node.python)
    node.set_run(f"GPUCONFORM_MUTANT=conv/output-truncated {run} -p gpuconform.mutants.plugin")
    assert node.after_a_job() == (f"gpuconform: a GPU failed; see {node.out}", 1)
    assert "gpuconform_exit_code 1\n" in (node.out / "gpuconform.prom").read_text()
    node.resume()
    node.set_run(run)
    assert node.after_a_job() == ("none", 2)
    assert "gpuconform_exit_code 0\n" in (node.out / "gpuconform.prom").read_text()
    assert node.calls()[-1] == f"run --level=smoke --gpus=all --out={node.out} all"
    assert node.after_a_job() == ("none", 2)


def test_no_job_shares_the_node_with_the_run(node):
    started = node.folder / "started"
    node.set_run(f"touch ../running; sleep 1.5; ls {started} &>../seen; exit 6")
    assert node.after_a_job(gpus=()) == ("none", 0)
    other = node.submit("other", "sleep 120", "--gres=gpu:1")
    assert node.after_a_job(others=["RUNNING other"]) == ("none", 0)
    node.cluster.call("scancel", other)
    node.cluster.wait_until((node.folder / "running").exists)
    node.submit("next", f"touch {started}")
    node.cluster.wait_until(started.exists)
    assert "No such file" in (node.folder / "seen").read_text()


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ("exit 124", "no verdict"),
        ("exit 5", "missing or unfit"),
        ("exit 7", "missing or unfit"),
        ("echo torch 2.11.0 was built without CUDA; exit 7", "none"),
        ("exit 4", "none"),
        ("cp ../library.json results.json; exit 1", "none"),
    ],
)
def test_only_what_points_to_the_node_drains_it(node, run, reason):
    failed = replace(records.checked(verdict="failed"), suspect="library")
    write_json(node.folder / "library.json", replace(records.run([failed]), host="n1"))
    node.out.mkdir()
    (node.out / "drain.txt").write_text("n1\n")
    node.set_run(run)
    found, calls = node.after_a_job()
    assert (reason in found, calls, (node.out / "passed").exists()) == (True, 1, False), found
