"""The spiking network on Vulkan, which need not give the CPU's bits. Exercises f32 arithmetic, atomics and barriers.

Cannot see an error that WGSL's accuracy rules allow.
"""

import pytest

from gpuconform.workloads.spiking.backends import engine_on
from gpuconform.workloads.spiking.checks.invariances import batches_agree
from gpuconform.workloads.spiking.intervals.cases import (
    free_running_networks,
    rounding_insensitive_experiments,
    sampled_networks,
    submission_equals_its_launches,
    volley_conforms,
    volleys,
)
from gpuconform.workloads.spiking.intervals.lockstep import check_in_lockstep

pytestmark = [pytest.mark.workload("spiking"), pytest.mark.backends("vulkan")]


@pytest.mark.over(case=sampled_networks)
def test_each_launch_in_lock_step_is_within_wgsls_bounds(case, device, seed, progress, check):
    progress(f"two learning trials of {case.network.synapse_count:,} synapses, on {device.id} in lock step")
    check(check_in_lockstep(case.network, engine_on(device), seed, case.every))


@pytest.mark.over(network=volleys)
def test_sums_of_a_volley_are_within_wgsls_bounds(network, device, seed, check):
    check(volley_conforms(network, engine_on(device), seed))


@pytest.mark.over(network=free_running_networks)
def test_a_submission_gives_the_bits_of_its_launches(network, device, seed, check):
    check(submission_equals_its_launches(network, engine_on(device), seed))


@pytest.mark.over(network=free_running_networks)
def test_a_free_run_fires_and_learns_alike_in_batches_of_1_10_and_200(network, device, seed, check):
    check(batches_agree(network, engine_on(device), seed))


@pytest.mark.over(experiment=rounding_insensitive_experiments)
def test_published_values_that_rounding_cannot_move_are_reproduced(experiment, device, check):
    check(experiment.reproduce(engine_on(device)))
