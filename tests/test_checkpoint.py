"""Quantized and fp8 GEMM on the real layers of `--checkpoint`. Without that option there is no test here."""

import pytest

from gpuconform.core.outcomes import Inconclusive
from gpuconform.numerics.checks import within_bounds_with_digest
from gpuconform.operators.quantized_gemm.subjects import subjects
from gpuconform.workloads.checkpoint.cases import (
    layer_cases,
    same_format,
    sampled_layers,
    subjects_for,
    why_unsupported,
)
from gpuconform.workloads.checkpoint.fp8.problems import subjects_on

pytestmark = pytest.mark.workload("checkpoint")


def real_layers(device, level, checkpoint):
    return layer_cases(checkpoint, level) if checkpoint else []


def fp8_subjects(device, level):
    return subjects_on(device.kind, level)


def unsupported_layers(device, level, checkpoint):
    layers = sampled_layers(checkpoint, level) if checkpoint else []
    return [layer for layer in layers if why_unsupported(layer, subjects_for(checkpoint, device.kind, level), level)]


@pytest.mark.over(same_format, subject=subjects, case=real_layers)
def test_error_on_a_real_layer_is_within_the_derived_bound(subject, case, real_problem, check):
    got = subject.call(real_problem.weights)(real_problem.x)
    check(within_bounds_with_digest(got, real_problem.reference, subject))


@pytest.mark.over(same_format, subject=fp8_subjects, case=real_layers)
def test_a_real_fp8_layer_conforms(subject, case, fp8_probe, check_probe):
    check_probe(fp8_probe)


@pytest.mark.over(layer=unsupported_layers)
def test_no_layer_is_left_without_a_subject(layer, layer_subjects, checkpoint_level):
    """Only such layers are collected, so that this claim can never be the one that makes a run green."""
    why = why_unsupported(layer, layer_subjects, checkpoint_level)
    raise Inconclusive(f"no subject takes {layer.id}: {why}")
