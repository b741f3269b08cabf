"""The convolution cases, the reference, and the CPU form of each algorithm."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from gpuconform.built_in import our_convolutions
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.discovery import cpu_device
from gpuconform.numerics.audit import audited
from gpuconform.numerics.checks import exact_answer, within_bounds
from gpuconform.numerics.reference import WrongReference
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.conv2d.layers import LAYERS, checked_cases
from gpuconform.operators.conv2d.problems import problem
from gpuconform.operators.conv2d.reference import host_terms, reference
from gpuconform.operators.conv2d.subjects import subjects

DIRECT, _, _, WINOGRAD = our_convolutions(cpu_device(), Level.SMOKE)


@st.composite
def cases(draw):
    def pair(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * 2))

    batch, groups, channels, filters = (draw(st.integers(1, 3)) for _ in range(4))
    shape = (
        (pair(1, 5), pair(1, 3), pair(0, 3), pair(1, 2))
        if draw(st.booleans())
        else ((3, 3), (1, 1), pair(0, 3), (1, 1))
    )
    return ConvCase(batch, groups * channels, groups * filters, pair(9, 20), *shape, groups, draw(st.booleans()))


def test_a_gpu_gets_every_layer_at_four_batch_sizes_from_seven_subjects(h100):
    assert len({case.id for case in checked_cases(h100, Level.STANDARD)}) == 21 * 4
    assert [subject.id for subject in subjects(h100, Level.STANDARD)][:7] == [
        *("direct-fp32", "im2col-fp32", "fft-fp32", "winograd-fp32"),
        *("cudnn-fp32", "cudnn-tf32", "cudnn-fp16"),
    ]


@given(case=cases())
def test_the_reference_agrees_with_torch_and_with_plain_indexing(cpu, case):
    inputs, answer = problem(DIRECT, case, cpu, seed=0)
    wide = [tensor if tensor is None else tensor.double() for tensor in inputs[:3]]
    torch.testing.assert_close(answer.value, functional.conv2d(*wide, *inputs[3:]), rtol=0, atol=1e-13)
    audited(answer, host_terms(inputs))


@pytest.mark.parametrize("field", ["value", "norm"])
def test_the_audit_catches_a_reference_of_single_precision(cpu, field):
    inputs, _ = problem(DIRECT, ConvCase(1, 4, 4, (9, 9), (3, 3)), cpu, seed=0)
    answer = reference(inputs)
    with pytest.raises(WrongReference, match="float64 on cpu is wrong"):
        audited(replace(answer, **{field: getattr(answer, field).float().double()}), host_terms(inputs))


@given(case=cases(), seed=st.integers(0, 99))
def test_the_cpu_forms_conform_on_any_geometry(cpu, case, seed):
    for subject in subjects(cpu, Level.STANDARD):
        if not (subject.supports and subject.supports(case)):
            for exact, judge in ((False, within_bounds), (True, exact_answer)):
                inputs, answer = problem(subject, case, cpu, seed, exact)
                assert not any(finding.failure for finding in judge(subject.function(*inputs), answer, subject))


def test_winograd_says_why_it_does_not_apply(cpu):
    with pytest.raises(NotApplicable, match="needs a 3×3 filter, not 11×11"):
        problem(WINOGRAD, LAYERS[16], cpu, seed=0)
