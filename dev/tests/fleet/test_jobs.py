"""The jobs of `fleet run`, on a mock of Slurm. The folder slurm/ has a real one."""

import shlex
from pathlib import Path

import pytest
from fleet_runs import run_of

from gpuconform.device import discovery
from gpuconform.fleet import jobs, slurm
from gpuconform.fleet.request import Request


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
