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
from gpuconform.mutants.operators import truncated
from gpuconform.numerics.checks import within_bounds
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs, random_inputs
from gpuconform.operators.conv2d.reference import convolve, reference
from gpuconform.operators.subjects import Subject
from gpuconform.workloads.networks.architecture import ALEXNET, VGG19
from gpuconform.workloads.networks.bounds import for_trained_weights
from gpuconform.workloads.networks.cases import SHRUNK, NetworkCase, network_cases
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


def seen_by_a_subject(case, cpu):
    """Return the output of each layer of a forward pass."""
    outputs = []

    def recording(inputs):
        outputs.append(right(inputs))
        return outputs[-1]

    assert not failures(subject_of(recording), case, cpu)
    return outputs


def test_the_pass_is_alexnet_as_torch_modules_compute_it(cpu):
    def conv(channels, filters, taps, stride=1, padding=1):
        return nn.Conv2d(channels, filters, taps, stride, padding), nn.ReLU()

    pool, model = nn.MaxPool2d(3, 2), nn.Sequential()
    first_two = *conv(3, 8, 11, 4, 2), pool, *conv(8, 24, 5, 1, 2), pool
    model.features = nn.Sequential(*first_two, *conv(24, 48, 3), *conv(48, 32, 3), *conv(32, 32, 3))
    model.load_state_dict(SHALLOW.parameters(0))
    torch.testing.assert_close(seen_by_a_subject(SHALLOW, cpu)[-1].relu(), model(SHALLOW.images(0)), rtol=0, atol=1e-4)


def test_a_gpu_runs_seeded_networks_at_the_deep_level_and_a_file_at_any(h100, cpu):
    file = WeightsFile(Path("mine.pth"), ALEXNET, {})
    assert network_cases([], h100, Level.STANDARD) == network_cases([], cpu, Level.SMOKE) == []
    assert [case.network for case in network_cases([], h100, Level.DEEP)] == [VGG19, ALEXNET]
    assert [case.id for case in network_cases([file], h100, Level.SMOKE)] == ["alexnet-weights=file-batch=2"]


@pytest.mark.parametrize("case", [DEEP, SHALLOW], ids=lambda case: case.id)
def test_seeded_weights_keep_the_activations_alive(case, cpu):
    for y in seen_by_a_subject(case, cpu):
        assert 0.2 < (y > 0).float().mean() < 0.8
        assert 0.25 < y.square().mean().sqrt() < 16


@pytest.mark.parametrize(
    ("change", "dtype", "why"),
    [
        (lambda key, t: t - 100 * (key == "features.6.bias"), torch.float32, "alexnet.conv3 are all zero"),
        (lambda key, t: t * 20, torch.float16, "activations of .* overflow"),
        (lambda key, t: t * 1e7, torch.float16, "parameters of alexnet.conv1 overflow"),
        (lambda key, t: t / 100 if "weight" in key else t, torch.float16, "are the same for different images"),
    ],
    ids=["dead", "overflowing", "unrepresentable", "vanishing"],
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


def test_sums_that_round_toward_zero_fail(cpu):
    """The errors of a truncating accumulator share a sign, and add up from layer to layer."""

    def truncating(inputs):
        case, total = inputs.case, 0
        columns = functional.unfold(inputs.x.double(), case.filter_size, 1, case.padding, case.stride)
        for weights, rows in zip(inputs.weight.double().flatten(1).split(4, 1), columns.split(4, 1), strict=True):
            total = ((total + weights @ rows).view(torch.int64) & -(1 << 29)).view(torch.float64)
        return inputs.add_bias(total.view(case.out_shape))

    assert list(failures(subject_of(truncating), SHALLOW, cpu)) == ["RMS bound"]


def test_a_pool_that_gives_zeros_on_the_device_is_no_pass(cpu, monkeypatch):
    monkeypatch.setattr(functional, "max_pool2d", lambda *arguments, sound=functional.max_pool2d: sound(*arguments) * 0)
    with pytest.raises(Inconclusive, match="conv2 are the same for different images"):
        check_forward_pass(subject_of(right), SHALLOW, cpu, 0)


def test_edge_filters_on_positive_inputs_need_the_bound_for_trained_weights():
    case = ConvCase(2, 32, 8, (18, 18), (11, 11), bias=False)
    inputs = random_inputs(case, torch.float32, RandomSource(0, case, HOST))
    edge = torch.arange(5.0, -6, -1).sign()[:, None]
    inputs = inputs._replace(x=4 + inputs.x.abs(), weight=edge / 48 + inputs.weight / 8)
    answer, subject, got = reference(inputs), subject_of(right), direct.on_cpu(inputs)
    trained = for_trained_weights(answer, inputs)
    assert not any(finding.failure for finding in within_bounds(got, trained, subject))
    assert any(finding.failure for finding in within_bounds(got, answer, subject))
    assert all(finding.failure for finding in within_bounds(tf32(inputs), trained, subject))
