"""The fused FFT convolution: its kernels on the emulator, its CPU implementation, and its plans."""

import math
from dataclasses import replace

import emulator
import pytest
import torch

from gpuconform.built_in import our_convolutions
from gpuconform.core.levels import Level
from gpuconform.kernels.conv import stages
from gpuconform.kernels.conv.transforms import fused_fft
from gpuconform.kernels.conv.transforms.fused_fft import PLANES_PER_BLOCK, FftPlan
from gpuconform.numerics.checks import within_bounds
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.conv2d.layers import LAYERS
from gpuconform.operators.conv2d.probe_cases import ALIGNED, GENERAL, RAGGED
from gpuconform.operators.conv2d.problems import problem

CASES = {
    "aligned": replace(ALIGNED, in_channels=3, out_channels=4, size=(34, 34)),
    "ragged": RAGGED,
    "general": GENERAL,
    "wide": ConvCase(1, 2, 3, (9, 41), (6, 5), bias=False),
    "phases": ConvCase(2, 3, 2, (35, 37), (11, 7), stride=(4, 6), padding=(2, 9), dilation=(1, 4)),
    "far apart": ConvCase(1, 2, 2, (3, 5), (1, 3), stride=(70_001, 1), padding=(0, 6), dilation=(70_003, 7)),
}


def emulated(inputs, plan=None):
    with emulator.emulated():
        return fused_fft.on_cuda(inputs, plan)


@pytest.fixture
def subject(cpu):
    return next(subject for subject in our_convolutions(cpu, Level.DEEP) if subject.name == "fft.fused")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("side", PLANES_PER_BLOCK)
@pytest.mark.parametrize("convolve", [emulated, fused_fft.on_cpu], ids=["cuda", "cpu"])
def test_every_tile_conforms(cpu, subject, convolve, side, name):
    inputs, answer = problem(subject, CASES[name], cpu, seed=0)
    assert not any(finding.failure for finding in within_bounds(convolve(inputs, FftPlan(side)), answer, subject))


def test_a_nan_stays_in_its_sample_and_its_filter(cpu, subject):
    inputs, _ = problem(subject, RAGGED, cpu, seed=0)
    clean = emulated(inputs)
    inputs.x[1], inputs.weight[4, 0, 0, 0] = math.nan, math.nan
    clean[1], clean[:, 4] = math.nan, math.nan
    torch.testing.assert_close(emulated(inputs), clean, rtol=0, atol=0, equal_nan=True)


def test_the_workspace_is_the_operands_and_result_of_one_product(cpu, subject):
    with stages.recording() as steps:
        emulated(problem(subject, GENERAL, cpu, seed=0)[0])
    _, product, _ = steps
    assert product.stage is stages.ConvStage.CONVOLUTION
    assert sum(t.nbytes for t in (*product.repeat.args, product.repeat())) == fused_fft.workspace_bytes(GENERAL)


@pytest.mark.parametrize(
    "case",
    [ConvCase(1, 2, 2, (4, 40), (2, 26)), ConvCase(1, 12, 2, (14, 14), (7, 7), stride=(7, 7))],
    ids=["taps", "phases"],
)
def test_what_no_tile_suits_goes_to_the_plain_fft(cpu, subject, case):
    inputs, answer = problem(subject, case, cpu, seed=0)
    assert fused_fft.plans(case) == [FftPlan(None)]
    assert not any(finding.failure for finding in within_bounds(subject.function(*inputs), answer, subject))


def test_tiles_shrink_as_the_filters_outweigh_the_input():
    vgg19 = [layer for layer in LAYERS if layer.name.startswith("vgg19")]
    alone, batched = ([fused_fft.plans(replace(layer, batch=n))[0].side for layer in vgg19] for n in (1, 8))
    assert alone == sorted(alone, reverse=True)
    assert all(small <= large for small, large in zip(alone, batched, strict=True))
    assert alone[-1] < batched[-1] < batched[0]
