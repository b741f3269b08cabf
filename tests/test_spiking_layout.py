"""The structures that host and device share. Exercises the offsets and strides that each compiler gives them."""

import pytest

from gpuconform.workloads.spiking.backends import engine_on
from gpuconform.workloads.spiking.checks.layout import round_trip, structures

pytestmark = [pytest.mark.workload("spiking"), pytest.mark.backends("cpu", "cuda", "vulkan")]


@pytest.mark.over(structures=structures)
def test_every_field_survives_a_round_trip(structures, device, check):
    check(round_trip(engine_on(device)))
