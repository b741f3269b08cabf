"""The shapes that a subject brings with it, for any operator: their values, and their time."""

import functools

import pytest

from gpuconform.operators.catalogue import all_subjects
from gpuconform.operators.own_cases import is_judged, is_timed, judged_names, timed_case, timed_names
from gpuconform.operators.timing import time_case
from gpuconform.probes import shapes

pytestmark = pytest.mark.workload(None)


@pytest.mark.over(is_judged, subject=all_subjects, case=judged_names)
def test_own_case_conforms(case, probe_runner, subject, check):
    check(probe_runner.run(functools.partial(shapes.own_case, fields=subject.cases[case])))


@pytest.mark.over(is_timed, subject=all_subjects, case=timed_names)
def test_latency_is_within_the_baseline(subject, case, device, gate, check):
    timed = timed_case(subject, case)
    check(gate.latency(timed, lambda: time_case(subject, timed, device), subject.built_in))
