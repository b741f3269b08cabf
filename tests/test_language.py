"""The operators of language models, on the shapes of current models and of `--model`. test_probes.py has the rest."""

import pytest

from gpuconform.operators.timing import time_case
from gpuconform.runner.settings import SETTINGS
from gpuconform.workloads.language.cases import ModelProbe, belongs, judged_cases, subjects, timed_cases, timed_subjects

pytestmark = pytest.mark.workload(None)


@pytest.mark.over(belongs, subject=subjects, case=judged_cases)
def test_a_models_shape_conforms(subject, case, pytestconfig, check_probe, model_note):
    check_probe(ModelProbe(case.of(subject), pytestconfig.stash[SETTINGS].level))


@pytest.mark.over(belongs, subject=timed_subjects, case=timed_cases)
def test_latency_is_within_the_baseline(subject, case, device, gate, check, model_note):
    timed = case.of(subject)
    check(gate.latency(timed, lambda: time_case(subject, timed, device), subject.built_in))
