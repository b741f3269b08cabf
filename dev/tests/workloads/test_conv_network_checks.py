"""The whole networks: their shape, their seeded weights, sound subjects, and a fault for each check."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from gpuconform import Arithmetic
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import Inconclusive, NotApplicable
from gpuconform.kernels.conv.spatial import direct
from gpuconform.kernels.conv.transforms import winograd
from gpuconform.mutants.mutant import truncated
from gpuconform.numerics.checks import within_bounds
from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs, random_inputs
from gpuconform.operators.conv2d.reference import convolve, reference
from gpuconform.operators.subjects import Subject
from gpuconform.workloads.networks import judgement
from gpuconform.workloads.networks.architecture import ALEXNET, VGG19
from gpuconform.workloads.networks.bounds import for_trained_weights
from gpuconform.workloads.networks.cases import HOST, SHRUNK, NetworkCase, network_cases
from gpuconform.workloads.networks.forward import Model, reference_logits
from gpuconform.workloads.networks.judgement import check_forward_pass, supports_any_layer
from gpuconform.workloads.networks.weights_file import WeightsFile

DEEP, SHALLOW = map(NetworkCase, SHRUNK)


def subject_of(body, dtype=torch.float32, supports=None, **declared):
    def function(*arguments):
        return body(ConvInputs(*arguments)).to(dtype)

    return Subject("conv", "mine", function, dtype, ("cpu",), Arithmetic(**declared), supports)


def right(inputs, dtype=torch.float32):
    return inputs.add_bias(convolve(inputs.case, inputs.x.to(dtype), inputs.weight.to(dtype)))


def tf32(inputs):
    return right(inputs._replace(x=truncated(inputs.x, 11), weight=truncated(inputs.weight, 11)))


def spoils_its_operands(inputs):
    y = right(inputs)
    inputs.weight.zero_()
    inputs.x.zero_()
    return y


SOUND = {
    "truncating TF32": subject_of(tf32, operands="tf32"),
    "fp16": subject_of(right, torch.float16),
    "bf16, channels-last": subject_of(lambda i: right(i).contiguous(memory_format=torch.channels_last), torch.bfloat16),
    "fp16, late bias": subject_of(
        lambda i: i.add_bias(right(i._replace(bias=None)).half()), torch.float16, bias="after-rounding"
    ),
    "spoils its operands": subject_of(spoils_its_operands),
}


def failures(subject, case, cpu):
    return {
        finding.check: finding.failure for finding in check_forward_pass(subject, case, cpu, 0)[0] if finding.failure
    }


def with_weights(case, change):
    parameters = {key: change(key, tensor) for key, tensor in case.parameters(0).items()}
    return replace(case, file=WeightsFile(Path("mine.pth"), case.network, parameters))


@pytest.mark.parametrize(
    ("network", "indexes", "parameters"),
    [
        (VGG19, [0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34], 143_667_240),
        (ALEXNET, [0, 3, 6, 8, 10], 61_100_840),
    ],
    ids=["vgg19", "alexnet"],
)
def test_the_networks_have_the_published_parameters(network, indexes, parameters):
    assert [block.key for block in network.blocks] == [f"features.{index}" for index in indexes]
    assert sum(map(math.prod, network.shapes.values())) == parameters
    assert [block.out_side for block in network.blocks[:-1]] == [block.case.size[0] for block in network.blocks[1:]]


def test_the_reference_is_alexnet_as_torch_modules_compute_it():
    def conv(channels, filters, taps, stride=1, padding=1):
        return nn.Conv2d(channels, filters, taps, stride, padding), nn.ReLU()

    pool, drop = nn.MaxPool2d(3, 2), nn.Dropout()
    features = *conv(3, 8, 11, 4, 2), pool, *conv(8, 24, 5, 1, 2), pool, *conv(24, 48, 3), *conv(48, 32, 3)
    classifier = drop, nn.Linear(288, 512), nn.ReLU(), drop, nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1000)
    model = nn.Sequential()
    model.features = nn.Sequential(*features, *conv(32, 32, 3), pool)
    model.flatten, model.classifier = nn.Flatten(), nn.Sequential(*classifier)
    model.load_state_dict(SHALLOW.parameters(0))
    expected = model.double().eval()(SHALLOW.images(0).double())
    torch.testing.assert_close(reference_logits(SHALLOW, 0, torch.float32), expected, rtol=0, atol=1e-12)


def test_a_gpu_runs_seeded_networks_at_the_deep_level_and_a_file_at_any(h100, cpu):
    file = WeightsFile(Path("mine.pth"), ALEXNET, {})
    assert network_cases([], h100, Level.STANDARD) == network_cases([], cpu, Level.SMOKE) == []
    assert [case.network for case in network_cases([], h100, Level.DEEP)] == [VGG19, ALEXNET]
    assert [case.id for case in network_cases([file], h100, Level.SMOKE)] == ["alexnet-weights=file-batch=2"]


@pytest.mark.parametrize("case", [DEEP, SHALLOW], ids=lambda case: case.id)
def test_seeded_weights_keep_the_activations_alive(case):
    for y in Model(case, 0, torch.float32, HOST).plain_outputs(torch.float32):
        assert 0.2 < (y > 0).float().mean() < 0.8
        assert 0.25 < y.square().mean().sqrt() < 16


@pytest.mark.parametrize(
    ("change", "dtype", "why"),
    [
        (lambda key, t: t - 100 * (key == "features.6.bias"), torch.float32, "alexnet.conv3 are all zero"),
        (lambda key, t: t * 20, torch.float16, "overflow"),
        (lambda key, t: t / 100 if "weight" in key else t, torch.float16, "are the same for different images"),
    ],
    ids=["dead", "overflowing", "vanishing"],
)
def test_weights_that_test_nothing_are_no_pass(cpu, change, dtype, why):
    with pytest.raises(Inconclusive, match=why):
        check_forward_pass(subject_of(right, dtype), with_weights(SHALLOW, change), cpu, 0)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_subject_conforms(cpu, name):
    assert not failures(SOUND[name], DEEP, cpu)


def test_the_layers_that_plain_torch_did_are_named(cpu):
    def declines_when_called(inputs):
        if inputs.case.in_channels == 48:
            raise NotApplicable("too wide")
        return right(inputs)

    findings, remark = check_forward_pass(subject_of(declines_when_called, supports=winograd.why_not), SHALLOW, cpu, 0)
    assert remark == "plain torch did alexnet.conv1, alexnet.conv2, alexnet.conv4, which mine-fp32 does not take"
    assert remark in [finding.check for finding in findings]


def test_a_subject_that_takes_no_layer_is_not_judged(cpu):
    idle = subject_of(right, supports=lambda case: "never")
    assert supports_any_layer(subject_of(right, supports=winograd.why_not), SHALLOW)
    assert not supports_any_layer(idle, SHALLOW)
    with pytest.raises(NotApplicable, match="takes no layer of alexnet: mine-fp32: never"):
        check_forward_pass(idle, SHALLOW, cpu, 0)


@pytest.mark.parametrize(
    ("body", "check", "layer"),
    [
        # Normal operands hold no zero.
        (lambda i: right(i._replace(x=i.x.where(i.x != 0, 1e-3))), "element-wise bound", "conv2"),
        (lambda i: right(i) * (1 + 2.0**-18 * (i.case.in_channels == 48)), "RMS bound", "conv4"),
        (lambda i: right(i).where(torch.tensor(i.case.in_channels != 24), math.nan), "RMS bound", "conv3"),
        (lambda i: right(i)[:1], "shape", "conv1"),
        (tf32, "RMS bound", "conv1"),
    ],
    ids=["zeros misread", "one coarse layer", "NaN", "shape", "undeclared TF32"],
)
def test_a_fault_is_blamed_on_its_layer(cpu, body, check, layer):
    assert failures(subject_of(body), SHALLOW, cpu)[check].startswith(f"in alexnet.{layer}, mine-fp32 ")


def test_errors_of_one_sign_that_pass_every_layer_fail_the_logits(cpu):
    # The yardstick is torch's own error, which varies with the CPU's vector width. From SSE to AVX-512, this drift
    # takes 1.2 to 1.6 of the bound on the RMS error, and 0.7 to 0.9 of that on the largest.
    drifting = subject_of(lambda i: right(i, torch.float64) * (1 + 2.0**-24 * 0.7 * math.sqrt(i.case.terms)))
    assert list(failures(drifting, DEEP, cpu)) == ["RMS error of the logits"]


def test_one_wrong_logit_fails(cpu, monkeypatch):
    def run(subject, model, sound=judgement._run):
        result = sound(subject, model)
        result.logits[1, 7] += 0.1
        return result

    monkeypatch.setattr(judgement, "_run", run)
    ((check, failure),) = failures(SOUND["fp16"], SHALLOW, cpu).items()
    assert (check, "[sample=1, class=7]" in failure) == ("largest error of a logit", True)


def test_a_broken_plain_torch_gives_no_bound(cpu, monkeypatch):
    def linear(x, *parameters, sound=functional.linear):
        return sound(truncated(x, 11) if x.dtype == torch.float32 else x, *parameters)

    monkeypatch.setattr(functional, "linear", linear)
    assert list(failures(subject_of(right), SHALLOW, cpu)) == ["plain torch"]


def test_edge_filters_on_positive_inputs_need_the_bound_for_trained_weights():
    case = ConvCase(2, 256, 8, (10, 10), (3, 3), bias=False)
    inputs = random_inputs(case, torch.float32, RandomSource(0, case, HOST))
    edge = torch.tensor([1.0, 0, -1])[:, None]
    inputs = inputs._replace(x=4 + inputs.x.abs(), weight=edge / 48 + inputs.weight / 8)
    answer, subject, got = reference(inputs), subject_of(right), direct.on_cpu(inputs)
    trained = for_trained_weights(answer, inputs)
    assert not any(finding.failure for finding in within_bounds(got, trained, subject))
    assert any(finding.failure for finding in within_bounds(got, answer, subject))
    assert all(finding.failure for finding in within_bounds(tf32(inputs), trained, subject))
