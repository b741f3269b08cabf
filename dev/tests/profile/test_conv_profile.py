"""`gpuconform profile conv`, on the CPU."""

import csv
import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from torch.nn import functional

from gpuconform import Arithmetic
from gpuconform.cli.main import main
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import BusyOrThrottled, NotApplicable, Verdict
from gpuconform.kernels.conv.algorithm import Algorithm
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.measure import timer
from gpuconform.operators import subjects
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.profile.conv import peers
from gpuconform.profile.conv import plan as profile
from gpuconform.profile.conv import timing as profile_timing
from gpuconform.profile.conv import worker as profile_worker
from gpuconform.profile.conv.conclusions import conclusions
from gpuconform.profile.conv.figures import Contender, Figures, Profile
from gpuconform.report.html import conv_exhibit, profile_plot
from gpuconform.runner.kernels import load_subjects

CASE = ConvCase(2, 4, 4, (8, 8), (3, 3), bias=False, name="toy.conv")
KERNELS = """
import os, torch, gpuconform
from torch.nn.functional import conv2d
def register(name, function):
    gpuconform.conv2d(name, dtypes=[torch.float32], devices=["cpu"])(function)
register("wrong", lambda x, *rest: conv2d(x, *rest) * (1.001 if x.shape[1] == 3 else 1))
register("raises", lambda *arguments: 1 / 0)
register("crashes", lambda *arguments: os._exit(9))
register("sound", lambda *arguments: conv2d(*arguments))
"""


def toy(function, name="toy", dtype=torch.float32):
    return subjects.Subject("conv", name, function, dtype, ("cpu", "cuda"), Arithmetic())


def slowly(seconds):
    return lambda *arguments: (time.sleep(seconds), functional.conv2d(*arguments))[1]


@pytest.fixture(autouse=True)
def quick(monkeypatch, cpu):
    monkeypatch.setattr(timer, "CPU_SAMPLE_US", 1)
    monkeypatch.setattr(timer, "SAMPLES", 3)
    # Importing registers the built-in subjects, once only, so that must come before the registry is swapped.
    load_subjects([], cpu, Level.STANDARD)
    monkeypatch.setattr(subjects, "_registry", dict(subjects._registry))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Without images, which are slow to draw."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(profile_plot, "png", lambda plot: plot.title.encode())
    return lambda *arguments: CliRunner().invoke(main, ["profile", "conv", "--device=cpu", "--out=.", *arguments])


@pytest.fixture
def in_process(monkeypatch, cpu):
    asked = []

    def ask(worker, contender, case):
        asked.append((contender, case))
        return profile_worker.attempt(contender, case, cpu, 1)

    monkeypatch.setattr(profile_worker.Worker, "_ask", ask)
    return asked


def test_the_headline_is_the_ratio_of_sums_over_all_layers(command, in_process, tmp_path):
    result = command("--algorithms=winograd-fp32", "--batches=8")
    assert result.exit_code == 0, result.output
    document = json.loads((tmp_path / "profile.json").read_text())
    ours, peer = (
        [row["device_us"] for row in document["rows"] if (row["net"], row["subject"]) == ("vgg19", name)]
        for name in ("winograd-fp32", "torch.conv2d-fp32")
    )
    assert len(ours) == 16
    assert document["summary"]["over_cudnn"] == {"winograd-fp32": pytest.approx(sum(ours) / sum(peer))}
    assert document["summary"]["by_net"]["alexnet"]["8"]["over_cudnn"] == {}
    assert len(in_process) == len(set(in_process)) < len(document["rows"])
    assert not any(case.bias for _, case in in_process)

    layers, nets = (list(csv.DictReader((tmp_path / name).open())) for name in ("layers.csv", "nets.csv"))
    assert (layers[0]["subject"], layers[0]["overhead_us"]) == ("torch.conv2d-fp32", "unknown")
    assert [nets[-1][key] for key in ("net", "layers_timed", "device_us", "over_cudnn")] == ["alexnet", "3", "", ""]
    assert "winograd-fp32: not applicable on 2 cases, first on alexnet.conv1" in result.output
    assert (tmp_path / "vgg19-layers-batch8.png").read_text().startswith("vgg19 by layer at batch 8")


def test_subjects_that_fail_are_not_ranked_and_do_not_lose_the_rest(command, tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    result = command("--kernels=mine.py", "--algorithms=wrong,raises,crashes,sound", "--nets=alexnet", "--batches=1")
    assert result.exit_code == 1, result.output
    document = json.loads((tmp_path / "profile.json").read_text())
    assert list(document["summary"]["by_net"]["alexnet"]["1"]["over_cudnn"]) == ["sound-fp32"]
    rows = {(row["subject"], row["layer"]): row for row in document["rows"]}
    assert [rows["wrong-fp32", layer]["verdict"] for layer in ("conv1", "conv2")] == ["failed", "conforms"]
    assert [rows["crashes-fp32", layer]["verdict"] for layer in ("conv1", "conv2")] == ["failed", "not-run"]
    assert rows["sound-fp32", "conv1"]["convolution_us"] is None
    for words in ("× the bound", "ZeroDivisionError", "ended with status 9"):
        assert words in result.output


def test_a_throttled_device_is_unfit_and_no_failure(command, in_process, monkeypatch):
    def throttled(calls, device):
        raise BusyOrThrottled("throttled")

    monkeypatch.setattr(profile_timing, "time_calls", throttled)
    assert command("--algorithms=im2col-fp32", "--nets=alexnet", "--batches=1").exit_code == 7


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--nets=resnet", "'resnet' is not one of vgg19, alexnet"),
        ("--algorithms=cudnn", "'cudnn' is not one of direct"),
        ("--batches=1,33", "33 is not in the range"),
        ("--runs=0", "0 is not in the range"),
        ("--kernels=absent.py", "no such Python file"),
    ],
)
def test_bad_usage_says_what_was_wrong(command, argument, words):
    result = command(argument)
    assert (result.exit_code, words in result.output) == (4, True), result.output


def test_each_stage_gets_its_own_time_and_the_workspace_leaves_out_the_output(cpu):
    def on_cpu(inputs):
        scratch = overhead(lambda: (time.sleep(0.02), torch.empty(1000))[1])
        y = convolution(slowly(0.002), inputs.x.view_as(inputs.x), *inputs[1:])
        del scratch
        return y

    forms = SimpleNamespace(on_cpu=on_cpu, workspace_bytes=lambda case: 0)
    figures = profile_timing.Stopwatch(cpu, 1).figures(toy(Algorithm(forms)), CASE)
    assert 2000 <= figures.convolution_us < 20_000 <= figures.overhead_us
    assert min(figures.device_us, figures.total_us) >= 22_000
    assert figures.workspace_bytes == 4000


def test_16_bit_subjects_get_the_layout_of_their_peer(cpu):
    layouts = set()

    def noting(x, weight, *rest):
        layouts.add(all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in (x, weight)))
        return functional.conv2d(x.float(), weight.float(), *rest).to(x.dtype)

    subject = toy(noting, dtype=torch.bfloat16)
    for contender in (subject, peers.peer_of(subject, cpu)):
        assert profile_timing.Stopwatch(cpu, 1).figures(contender, CASE).timed
    assert layouts == {True}


def test_the_fastest_forced_algorithm_is_named(cpu):
    def declining(*arguments):
        raise NotApplicable("no")

    stopwatch = profile_timing.Stopwatch(cpu, 1)
    entrants = [toy(slowly(0.01), "slow"), toy(declining, "unable"), toy(functional.conv2d, "quick")]
    assert stopwatch.fastest(entrants, CASE).algorithm == "quick"
    with pytest.raises(NotApplicable):
        stopwatch.fastest(entrants[1:2], CASE)


def test_on_a_gpu_each_precision_has_its_own_peers(h100):
    mine = toy(functional.conv2d)
    chosen = [mine, replace(mine, dtype=torch.bfloat16), replace(mine, arithmetic=Arithmetic("tf32"))]
    planned = profile.planned(chosen, ["vgg19"], [8], h100)
    assert [(subject.peer, subject.forced) for subject in planned.subjects] == [
        ("cudnn.autotuned-fp32", peers.FORCED),
        ("cudnn.autotuned-bf16", None),
        ("cudnn.autotuned-tf32", None),
    ]
    assert len(set(planned.nets["vgg19"].values())) == 9
    assert "winograd_nonfused" in [subject.name for subject in peers.forced_algorithms()]


def made_up(**changed):
    """One layer at batch 1 and 8. A family has its device times and its overheads, or None if it declines."""
    times = {
        "direct": ((30, 300), (0, 0)),
        "im2col": ((12, 120), (2, 20)),
        "fft": ((60, 400), (50, 60)),
        "winograd": ((90, 900), (5, 50)),
    } | changed
    contenders = [Contender("peer", "fp32"), *(Contender(name, "fp32", name, "peer") for name in times)]
    result = Profile(contenders, {"net": {"layer": "layer"}}, [1, 8])
    for index, batch in enumerate(result.batches):
        result.figures["net", "layer", batch, "peer"] = Figures(Verdict.CONFORMS, device_us=(10, 100)[index])
        for name, own in times.items():
            result.figures["net", "layer", batch, name] = (
                Figures(Verdict.CONFORMS, device_us=own[0][index], overhead_us=own[1][index])
                if own
                else Figures(Verdict.NOT_APPLICABLE)
            )
    return result


@pytest.mark.parametrize(
    ("changed", "answers"),
    [
        ({}, "+++++"),
        ({"direct": ((30, 110), (0, 0))}, "-++++"),
        ({"im2col": ((16, 120), (2, 20))}, "+-+++"),
        ({"winograd": ((90, 900), (5, 61))}, "++-++"),
        ({"fft": ((60, 400), (50, 76))}, "+++-+"),
        ({"fft": ((91, 400), (50, 60))}, "++++-"),
        ({"winograd": None}, "++++?"),
        ({"fft": ((60, 400), (None, None))}, "++??+"),
    ],
)
def test_each_conclusion_follows_its_criterion(changed, answers):
    signs = {"holds": "+", "does not hold": "-", "cannot tell": "?"}
    assert "".join(signs[conclusion.answer] for conclusion in conclusions(made_up(**changed))) == answers


def test_a_family_that_was_not_timed_leaves_the_rankings_open():
    whole = made_up()
    judged = conclusions(replace(whole, contenders=[c for c in whole.contenders if c.id != "direct"]))
    assert [c.figure for c in judged if c.answer == "cannot tell"] == ["direct was not timed in fp32"] * 3


def test_a_plot_names_what_is_unknown_or_zero_and_draws_neither():
    figure = profile_plot._figure(conv_exhibit.plots(made_up(), "nowhere")["net-batches"])
    overheads = figure.axes[1]
    assert overheads.get_yscale() == "log"
    assert [list(line.get_ydata()) for line in overheads.lines] == [[2, 20], [50, 60], [5, 50]]
    assert overheads.get_xlabel().splitlines()[1:] == ["Unknown: peer", "Zero, so off a log scale: direct"]
