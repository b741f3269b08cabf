"""Every plan that cuDNN's heuristics offer. Cannot see engines or knob settings that they do not list."""

import pytest

from gpuconform.core.finding import Finding
from gpuconform.operators.conv2d.vendors.cudnn_plans import (
    plan_within_bounds,
    planned_cases,
    plans,
    storages,
    stored_problem,
)

pytestmark = pytest.mark.workload("conv", suspect="library")


@pytest.mark.over(case=planned_cases, storage=storages)
def test_every_plan_is_within_the_bound_of_its_notes(case, storage, device, seed, check):
    inputs, reference = stored_problem(case, storage, device, seed)
    findings = [plan_within_bounds(plan, inputs, reference) for plan in plans(inputs)]
    check(findings or [Finding("plans", failure=f"cuDNN built no plan for {case.id} in {storage.id}")])
