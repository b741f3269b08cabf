"""Sustained load, with `--soak` only. Exercises the tensor cores and most of the memory, hot and on all GPUs at once.

It cannot see faults of the fp32, fp64 and special-function units, or in memory that it could not allocate.
"""

import pytest

from gpuconform.workloads.soak.case import soak_cases

pytestmark = [pytest.mark.workload("soak"), pytest.mark.alone]


def cases(device, level, soak_s):
    return soak_cases(device, level) if soak_s else []


@pytest.mark.over(case=cases)
def test_every_word_and_every_output_stays_right(case, run_soak, check):
    check(run_soak(case))
