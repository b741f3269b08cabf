"""`gpuconform profile decode`, on the CPU and on a fake GPU."""

import pytest
import torch

from gpuconform.core.outcomes import ExitCode, NotApplicable
from gpuconform.kernels.qgemm.linear import KERNELS
from gpuconform.measure import timer
from gpuconform.profile import decode as plan

ONE_MODEL = "--models=gpt2xl", "--switches=none"


@pytest.fixture
def decode(profile, in_process, monkeypatch):
    for name in ("CPU_TOKENS", "PROMPT_TOKENS", "GENERATED_TOKENS"):
        monkeypatch.setattr(plan, name, 4)
    return lambda *arguments: profile("decode", "--repeats=1", *arguments)


def test_the_tables_and_the_summary_agree(decode):
    result = decode("--models=vicuna7b,gpt2xl", "--kernels=auto", "--switches=graph,direct-cache")
    assert result.exit_code == 0, result.stdout
    assert "the models are shrunken" in result.stdout
    assert "Vicuna 7B, auto, batch 16, without graph: a CPU has no graphs" in result.stdout
    assert "timing 8 of 8: GPT2-XL, auto, batch 16" in result.stderr

    summary = {batch: f"{rate:.1f}" for batch, rate in result.document["summary"]["tokens_per_second"].items()}
    assert list(summary) == ["1", "16"]
    assert summary == {row["batch"]: row["decoding"] for row in result.csv["tokens"] if row["model"] == "vicuna7b"}
    assert summary == {row["batch"]: row["tokens/s with"] for row in result.csv["switches"]}
    for row in result.document["rows"]:
        assert row["tokens_per_second"] == pytest.approx(1e6 / row["step_us"])
        assert row["with_prompt"] == pytest.approx(4e6 / (row["prompt_us"] + 3 * row["step_us"]))
    transposed = {r["name"]: r for r in result.csv["kernels"] if (r["batch"], r["without"]) == ("16", "direct-cache")}
    assert (transposed["transpose"]["count"], transposed["norm"]["count"]) == ("2", "5")
    assert sum(float(row["share (%)"]) for row in transposed.values()) == pytest.approx(100, abs=0.6)


@pytest.mark.parametrize(
    ("error", "message"),
    [(NotApplicable("gemm: too old"), "too old"), (torch.OutOfMemoryError("no room"), "GPT2-XL does not fit")],
)
def test_a_setting_that_cannot_be_timed_says_why(error, message, decode, monkeypatch):
    def refuse(weights):
        raise error

    monkeypatch.setitem(KERNELS, "gemm", refuse)
    result = decode(*ONE_MODEL, "--kernels=gemm")
    assert result.exit_code == ExitCode.NOTHING_CHECKED
    assert f"GPT2-XL, gemm, batch 1; GPT2-XL, gemm, batch 16: {message}" in result.stdout


def test_an_interruption_keeps_what_was_timed(decode, monkeypatch):
    generate = plan.DecodePlan._generate

    def interrupted(self, network, setting, device):
        if setting.batch == 2:
            raise KeyboardInterrupt
        return generate(self, network, setting, device)

    monkeypatch.setattr(plan.DecodePlan, "_generate", interrupted)
    result = decode(*ONE_MODEL, "--kernels=auto", "--batches=1,2,3")
    assert result.exit_code == ExitCode.INTERRUPTED
    assert "GPT2-XL, auto, batch 2; GPT2-XL, auto, batch 3: the command ended first" in result.stdout
    assert [[row["run"]["batch"] for row in result.document[key]] for key in ("rows", "left_out")] == [[1], [2, 3]]


def test_on_a_gpu_a_throttled_setting_is_unfit_and_the_others_go_on(decode, fake_gpu, cpu, monkeypatch):
    slowdowns = iter(["too hot"] * (timer.MAX_DROPPED + 2))
    monkeypatch.setattr("gpuconform.device.nvml.slowdown", lambda uuid: next(slowdowns, None))
    monkeypatch.setattr(plan, "MODELS", {"gpt2xl": plan.MODELS["gpt2xl"].shrunken()})
    monkeypatch.setattr(plan, "time_calls", lambda calls, device: timer.time_calls(calls, cpu))
    result = decode("--models=gpt2xl", "--kernels=auto", "--batches=1,2", "--switches=graph")
    assert result.exit_code == ExitCode.UNFIT
    assert [(row["run"]["batch"], row["throttled"]) for row in result.document["left_out"]] == [(1, True)]
    assert [(row["optimization"], row["batch"]) for row in result.csv["switches"]] == [("graph", "2")]
    assert [bool(row["kernels"]) for row in result.document["rows"]] == [True, False, False]
