"""The shapes that a subject brings with it, for any operator: their values, and their time."""

import functools

import pytest

from gpuconform.operators.catalogue import all_subjects
from gpuconform.operators.own_cases import case_names, is_judged, is_timed, timed_case
from gpuconform.operators.timing import time_case
from gpuconform.probes import shapes

pytestmark = pytest.mark.workload(None)


@pytest.mark.over(is_judged, subject=all_subjects, case=case_names)
def test_own_case_conforms(case, subject, check_probe):
    if case in subject.cases:
        check_probe(functools.partial(shapes.own_case, fields=subject.cases[case]))
    else:
        timed = timed_case(subject, case)
        check_probe(lambda runner: runner.check(runner.random(timed).forward_only()))


@pytest.mark.over(is_timed, subject=all_subjects, case=case_names)
def test_latency_is_within_the_baseline(subject, case, device, gate, check):
    timed = timed_case(subject, case)
    check(gate.latency(timed, lambda: time_case(subject, timed, device), subject.built_in))
