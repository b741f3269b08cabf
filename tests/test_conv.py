"""Convolution on VGG-19 and AlexNet. Exercises the FMA and tensor-core paths, cuBLAS, cuFFT and cuDNN."""

import pytest

from gpuconform.numerics.checks import exact_answer, within_bounds_with_digest
from gpuconform.operators.conv2d.layers import checked_cases, timed_cases
from gpuconform.operators.conv2d.problems import problem, time_warm
from gpuconform.operators.conv2d.subjects import subjects, timed_subjects

pytestmark = pytest.mark.workload("conv")


@pytest.mark.over(subject=subjects, case=checked_cases)
def test_error_is_within_the_derived_bound(subject, case, device, seed, check):
    inputs, reference = problem(subject, case, device, seed)
    output = subject.call(*inputs)
    check(within_bounds_with_digest(output, reference, subject))


@pytest.mark.over(subject=subjects, case=checked_cases)
def test_whole_numbers_give_the_exact_answer(subject, case, device, seed, check):
    inputs, reference = problem(subject, case, device, seed, exact=True)
    output = subject.call(*inputs)
    check(exact_answer(output, reference, subject))


@pytest.mark.over(subject=timed_subjects, case=timed_cases)
def test_latency_is_within_the_baseline(subject, case, device, gate, check):
    subject.require_support(case)
    check(gate.latency(case, lambda: time_warm(subject, case, device), subject.built_in))
