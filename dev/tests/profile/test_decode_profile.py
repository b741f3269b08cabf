"""`gpuconform profile decode`, on the CPU."""

import csv
import json

import pytest
import torch
from click.testing import CliRunner

from gpuconform.cli.main import main
from gpuconform.core.outcomes import BusyOrThrottled, ExitCode, NotApplicable
from gpuconform.kernels.qgemm.linear import KERNELS
from gpuconform.measure import timer
from gpuconform.profile.decode import plan as profile


@pytest.fixture
def decode(monkeypatch):
    monkeypatch.setattr(timer, "CPU_SAMPLE_US", 1)
    monkeypatch.setattr(profile, "CPU_TOKENS", 4)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield lambda *arguments: CliRunner().invoke(main, ["profile", "decode", "--device=cpu", "--repeats=1", *arguments])
    torch.set_num_threads(threads)


def test_the_tables_and_the_summary_agree(decode, tmp_path):
    result = decode("--models=vicuna7b,gpt2xl", "--kernels=auto", "--switches=graph,direct-cache", f"--out={tmp_path}")
    assert result.exit_code == 0, result.output
    assert "the models are shrunken" in result.stdout
    assert "Not timed: Vicuna 7B, auto, batch 16, without graph: a CPU has no graphs" in result.stdout
    assert "Timing 8 of 8: GPT2-XL, auto, batch 16" in result.stderr

    document = json.loads((tmp_path / "profile.json").read_text())
    rates, worth, kernels = (
        list(csv.DictReader((tmp_path / f"{name}.csv").read_text(encoding="utf-8").splitlines()))
        for name in ("tokens", "switches", "kernels")
    )
    summary = {batch: f"{rate:.1f}" for batch, rate in document["summary"]["tokens_per_second"].items()}
    assert list(summary) == ["1", "16"]
    assert summary == {row["batch"]: row["decoding"] for row in rates if row["model"] == "vicuna7b"}
    assert summary == {row["batch"]: row["tokens/s with"] for row in worth}
    for row in document["rows"]:
        assert row["tokens_per_second"] == pytest.approx(1e6 / row["step_us"])
        assert row["with_prompt"] == pytest.approx(4e6 / (row["prompt_us"] + 3 * row["step_us"]))
    transposed = {row["name"]: row for row in kernels if (row["batch"], row["without"]) == ("16", "direct-cache")}
    assert (transposed["transpose"]["count"], transposed["norm"]["count"]) == ("2", "5")
    assert sum(float(row["share (%)"]) for row in transposed.values()) == pytest.approx(100, abs=0.6)


@pytest.mark.parametrize(
    ("error", "message"),
    [(NotApplicable("gemm: too old"), "gemm: too old"), (torch.OutOfMemoryError("no room"), "GPT2-XL does not fit")],
)
def test_a_run_that_cannot_be_timed_says_why(error, message, decode, monkeypatch):
    def refuse(weights):
        raise error

    monkeypatch.setitem(KERNELS, "gemm", refuse)
    result = decode("--models=gpt2xl", "--kernels=gemm", "--switches=none")
    assert result.exit_code == ExitCode.NOTHING_CHECKED
    assert f"Not timed: GPT2-XL, gemm, batch 1: {message}" in result.stdout


@pytest.mark.parametrize(
    ("error", "code", "timed"),
    [(KeyboardInterrupt(), ExitCode.INTERRUPTED, [1]), (BusyOrThrottled("too hot"), ExitCode.UNFIT, [1, 3])],
)
def test_an_interruption_or_throttling_keeps_what_was_timed(error, code, timed, decode, monkeypatch, tmp_path):
    real = profile._time

    def disturbed(network, run, *arguments, **keywords):
        if run.batch == 2:
            raise error
        return real(network, run, *arguments, **keywords)

    monkeypatch.setattr(profile, "_time", disturbed)
    result = decode("--models=gpt2xl", "--kernels=auto", "--switches=none", "--batches=1,2,3", f"--out={tmp_path}")
    assert result.exit_code == code
    assert "Not timed: GPT2-XL, auto, batch 2" in result.stdout
    document = json.loads((tmp_path / "profile.json").read_text())
    assert [row["run"]["batch"] for row in document["rows"]] == timed
    assert len(document["left_out"]) == 3 - len(timed)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--models=vicuna7b,llama", "'llama' is not one of vicuna7b, vicuna13b"),
        ("--kernels=", "'' is not one of auto"),
        ("--switches=graphs", "'graphs' is not one of combined, graph"),
        ("--batches=1,0", "0 is not in the range"),
        ("--batches=many", "'many' is not a valid integer"),
    ],
)
def test_a_bad_selection_is_named(option, message, decode):
    result = decode(option)
    assert result.exit_code == ExitCode.BAD_INPUT
    assert f"{option.partition('=')[0]}: {message}" in result.stderr
