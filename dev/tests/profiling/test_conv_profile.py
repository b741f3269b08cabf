"""`gpuconform profile conv`, on the CPU and on a fake GPU whose times are made up."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from gpuconform import Arithmetic
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import BusyOrThrottled, NotApplicable, Verdict
from gpuconform.device.processes import Worker
from gpuconform.kernels.conv.algorithm import ConvAlgorithm
from gpuconform.kernels.conv.stages import convolution, overhead
from gpuconform.operators import subjects
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.profile.conv import peers, plan, timing
from gpuconform.profile.conv.conclusions import conclusions
from gpuconform.profile.conv.figures import BEST, FORCED, Contender, ConvResults, Figures, LayerStep
from gpuconform.profile.conv.presentation import profile_of
from gpuconform.profile.conv.timing import LayerTimer
from gpuconform.profile.plan import Row
from gpuconform.report.images import figure_of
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
def own_registry(in_process, monkeypatch, cpu):
    # Importing registers the built-in subjects, once only, so that must come before the registry is swapped.
    load_subjects([], cpu, Level.STANDARD)
    monkeypatch.setattr(subjects, "_registry", dict(subjects._registry))


def test_the_headline_is_the_ratio_of_sums_over_all_layers(profile, monkeypatch, tmp_path):
    asked, figures = [], LayerTimer.figures
    monkeypatch.setattr(LayerTimer, "figures", lambda _, s, case: (asked.append((s.id, case)), figures(_, s, case))[1])
    result = profile("conv", "--algorithms=winograd-fp32", "--batches=8")
    assert result.exit_code == 0, result.stdout
    rows, summary = result.document["rows"], result.document["summary"]
    ours, peer = (
        [row["device_us"] for row in rows if (row["net"], row["subject"]) == ("vgg19", name)]
        for name in ("winograd-fp32", "torch.conv2d-fp32")
    )
    assert len(ours) == 16
    assert summary["over_best"] == summary["over_cudnn"] == {"winograd-fp32": pytest.approx(sum(ours) / sum(peer))}
    assert summary["by_net"]["alexnet"]["8"]["over_cudnn"] == {}
    assert len(asked) == len(set(asked)) < len(rows)
    assert not any(case.bias for _, case in asked)

    layers, nets = result.csv["layers"], result.csv["nets"]
    assert (layers[0]["subject"], layers[0]["overhead_us"]) == ("torch.conv2d-fp32", "unknown")
    assert [nets[-1][key] for key in ("net", "layers_timed", "device_us", "over_cudnn")] == ["alexnet", "3", "", ""]
    assert "(not applicable): winograd-fp32 on alexnet.conv1-batch=8: F(" in result.stdout
    assert (tmp_path / "vgg19-layers-batch8.png").read_text().startswith("vgg19 by layer at batch 8")


def test_subjects_that_fail_are_not_ranked_and_do_not_lose_the_rest(profile, monkeypatch, tmp_path, forking_commands):
    monkeypatch.setattr("sys.executable", str(forking_commands / "python"))
    monkeypatch.setattr("gpuconform.profile.runner.Worker", Worker)
    (tmp_path / "mine.py").write_text(KERNELS)
    result = profile(
        "conv", "--kernels=mine.py", "--algorithms=wrong,raises,crashes,sound", "--nets=alexnet", "--batches=1"
    )
    assert result.exit_code == 1, result.stdout
    assert list(result.document["summary"]["by_net"]["alexnet"]["1"]["over_cudnn"]) == ["sound-fp32"]
    rows = {(row["subject"], row["layer"]): row for row in result.document["rows"]}
    assert [rows["wrong-fp32", layer]["verdict"] for layer in ("conv1", "conv2")] == ["failed", "conforms"]
    assert [rows["crashes-fp32", layer]["verdict"] for layer in ("conv1", "conv2")] == ["failed", "not-run"]
    assert rows["sound-fp32", "conv1"]["convolution_us"] is None
    for words in ("× the bound", "ZeroDivisionError", "ended with status 9"):
        assert words in result.stdout


def test_a_throttled_device_is_unfit_and_no_failure(profile, monkeypatch):
    def throttled(calls, device):
        raise BusyOrThrottled("throttled")

    monkeypatch.setattr(timing, "time_calls", throttled)
    assert profile("conv", "--algorithms=im2col-fp32", "--nets=alexnet", "--batches=1").exit_code == 7


@pytest.mark.parametrize(
    ("error", "code", "best_us"), [(None, 0, 15 * 10 + 20), (NotApplicable("no"), 0, 16 * 20), (ValueError(), 1, None)]
)
def test_on_a_gpu_the_best_of_cudnn_on_each_layer_leads(profile, fake_gpu, monkeypatch, error, code, best_us):
    """The forced algorithm beats the autotuned one on every layer but the first."""

    def fastest(timer, subjects, case):
        if error:
            raise error
        return Figures(device_us=40 if case.name.endswith("conv1_1") else 10, algorithm=subjects[0].name)

    monkeypatch.setattr(LayerTimer, "fastest", fastest)
    monkeypatch.setattr(LayerTimer, "figures", lambda _, s, case: Figures(device_us=20 if "cudnn" in s.id else 5))
    result = profile("conv", "--nets=vgg19", "--batches=8", "--algorithms=winograd4,implicit-fp16")
    summary = result.document["summary"]
    assert (result.exit_code, summary["over_cudnn"]) == (code, {"winograd4-fp32": 0.25, "implicit-fp16": 0.25})
    assert summary["over_best"] == {"implicit-fp16": 0.25} | ({"winograd4-fp32": 80 / best_us} if best_us else {})
    assert [row[1] for row in result.section.tables[-1].rows][:3] == [BEST, "cudnn.autotuned-fp32", FORCED]
    if not error:
        assert summary["over_forced"] == {"winograd4-fp32": 80 / 190}
        assert (
            "for each layer: winograd4-fp32 0.47\nvgg19 at batch 8, device time over cudnn.autotuned" in result.stdout
        )
        assert "implicit_gemm" in result.stdout


def test_each_stage_gets_its_own_time_and_the_workspace_leaves_out_the_output(cpu):
    def on_cpu(inputs):
        scratch = overhead(lambda: (time.sleep(0.1), torch.empty(1000))[1])
        y = convolution(slowly(0.002), inputs.x.view_as(inputs.x), *inputs[1:])
        del scratch
        return y

    forms = SimpleNamespace(on_cpu=on_cpu, workspace_bytes=lambda case: 0)
    figures = LayerTimer(cpu, 1).figures(toy(ConvAlgorithm(forms)), CASE)
    assert 2000 <= figures.convolution_us < 100_000 <= figures.overhead_us
    assert min(figures.device_us, figures.total_us) >= 102_000
    assert figures.workspace_bytes == 4000


def test_16_bit_subjects_get_the_layout_of_their_peer(cpu):
    layouts = set()

    def noting(x, weight, *rest):
        layouts.add(all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in (x, weight)))
        return functional.conv2d(x.float(), weight.float(), *rest).to(x.dtype)

    subject = toy(noting, dtype=torch.bfloat16)
    for contender in (subject, peers.peer_of(subject, cpu)):
        assert LayerTimer(cpu, 1).figures(contender, CASE).device_us
    assert layouts == {True}


def test_the_fastest_forced_algorithm_is_named(cpu):
    def declining(*arguments):
        raise NotApplicable("no")

    timer = LayerTimer(cpu, 1)
    entrants = [toy(slowly(0.01), "slow"), toy(declining, "unable"), toy(functional.conv2d, "quick")]
    assert timer.fastest(entrants, CASE).algorithm == "quick"
    with pytest.raises(NotApplicable):
        timer.fastest(entrants[1:2], CASE)


def test_on_a_gpu_each_precision_has_its_own_peers(h100):
    mine = toy(functional.conv2d)
    chosen = [mine, replace(mine, dtype=torch.bfloat16), replace(mine, arithmetic=Arithmetic("tf32"))]
    planned = plan.ConvPlan(h100, chosen, ["vgg19"], [8], 1, print)
    assert [list(contender.peers.values()) for contender in planned.contenders if contender.peers] == [
        [BEST, "cudnn.autotuned-fp32", FORCED],
        ["cudnn.autotuned-bf16"] * 2,
        ["cudnn.autotuned-tf32"] * 2,
    ]
    assert len({step.layer for step in planned.steps(h100)}) == 9
    assert "winograd_nonfused" in [subject.name for subject in peers.forced_algorithms()]


def made_up(**changed):
    """One layer at batch 1 and 8. A family has its device times and its overheads, or None if it declines."""
    times = {
        "direct": ((30, 300), (0, 0)),
        "im2col": ((12, 120), (2, 20)),
        "fft": ((60, 400), (50, 60)),
        "winograd": ((90, 900), (5, 50)),
    } | changed
    contenders = [Contender("peer", "fp32"), *(Contender(name, "fp32", name, {"over_cudnn": "peer"}) for name in times)]
    rows = {}
    for index, batch in enumerate((1, 8)):
        rows[LayerStep("net", "layer", batch, "peer")] = Row(Figures(device_us=(10, 100)[index]))
        for name, own in times.items():
            figures = own and Figures(device_us=own[0][index], overhead_us=own[1][index])
            rows[LayerStep("net", "layer", batch, name)] = Row(figures) if own else Row(None, Verdict.NOT_APPLICABLE)
    return ConvResults(contenders, {"net": {"layer": "layer"}}, [1, 8], rows)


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
    results = made_up()
    judged = conclusions(replace(results, contenders=[c for c in results.contenders if c.id != "direct"]))
    assert [c.figure for c in judged if c.answer == "cannot tell"] == ["direct was not timed in fp32"] * 3


def test_a_plot_names_what_is_unknown_or_zero_and_draws_neither(cpu):
    figure = figure_of(profile_of(made_up(), cpu, 1).images["net-batches"])
    overheads = figure.axes[1]
    assert overheads.get_yscale() == "log"
    assert [list(line.get_ydata()) for line in overheads.lines] == [[2, 20], [50, 60], [5, 50]]
    assert overheads.get_xlabel().splitlines()[1:] == ["Unknown: peer", "Zero, so off a log scale: direct"]
