"""Single instructions. Exercises every multiprocessor's tensor cores and scalar units, and the atomic units.

The runs are short, so they cannot see faults that need heat or sustained load.
"""

import pytest

from gpuconform.workloads.hardware.atomics import loses_no_update
from gpuconform.workloads.hardware.cases import atomic_cases, scalar_cases, tensor_cases
from gpuconform.workloads.hardware.ieee import correctly_rounded
from gpuconform.workloads.hardware.tensor_cores import matches_the_model

pytestmark = pytest.mark.workload("hardware")


@pytest.mark.over(instruction=tensor_cases)
def test_tensor_cores_match_the_model_bit_for_bit(instruction, device, seed, check):
    check(matches_the_model(instruction, device.torch, seed))


@pytest.mark.over(operation=scalar_cases)
def test_result_is_correctly_rounded(operation, device, seed, check):
    check(correctly_rounded(operation, device.torch, seed))


@pytest.mark.over(atomic=atomic_cases)
def test_contended_atomics_lose_no_update(atomic, device, seed, check):
    check(loses_no_update(atomic, device.torch, seed))
