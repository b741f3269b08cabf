"""Weight-only GEMM on language models' projections. Exercises memory bandwidth, the FMA path and tensor cores."""

import pytest

from gpuconform.built_in import our_quantized_gemms, qgemm_entry_point
from gpuconform.numerics.checks import exact_answer, within_bounds_with_digest
from gpuconform.operators.quantized_gemm.problems import fused_problem, problem
from gpuconform.operators.quantized_gemm.projections import checked_cases, fused_cases, timed_cases, timed_projections
from gpuconform.operators.quantized_gemm.subjects import subjects, timed_subjects
from gpuconform.operators.quantized_gemm.timing import time_cold

pytestmark = pytest.mark.workload("qgemm")


@pytest.mark.over(subject=subjects, case=checked_cases)
def test_error_is_within_the_derived_bound(subject, case, device, seed, check):
    x, weights, reference = problem(subject, case, device, seed)
    output = subject.call(weights)(x)
    check(within_bounds_with_digest(output, reference, subject))


@pytest.mark.over(subject=subjects, case=checked_cases)
def test_whole_numbers_give_the_exact_answer(subject, case, device, seed, check):
    x, weights, reference = problem(subject, case, device, seed, exact=True)
    output = subject.call(weights)(x)
    check(exact_answer(output, reference, subject))


@pytest.mark.over(subject=our_quantized_gemms, case=fused_cases)
def test_bias_and_residual_are_added_before_the_rounding(subject, case, device, seed, check):
    for names in ("bias", "residual", "bias+residual"):
        x, weights, addends, reference = fused_problem(subject, case, device, seed, names)
        check(exact_answer(subject.call(weights)(x, **addends), reference, subject))


@pytest.mark.over(subject=timed_subjects, case=timed_cases)
def test_latency_is_within_the_baseline(subject, case, device, gate, check):
    check(latency(subject, case, device, gate))


@pytest.mark.over(subject=qgemm_entry_point, case=timed_projections)
def test_latency_of_every_projection_is_within_the_baseline(subject, case, device, gate, check):
    check(latency(subject, case, device, gate))


def latency(subject, case, device, gate):
    case = case.for_subject(subject)
    subject.require_support(case)

    def timing():
        with subject.running():
            return time_cold(subject.function, case, subject.dtype, device)

    return gate.latency(case, timing, subject.built_in)
