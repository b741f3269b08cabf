"""A learning spiking network. Exercises IEEE fp32 with subnormals, and integer atomics under contention.

The dynamics are chaotic, so one wrong last bit anywhere soon changes the spikes.
"""

import pytest

from gpuconform.measure.timer import time_calls
from gpuconform.workloads.spiking.backends import engine_on
from gpuconform.workloads.spiking.checks.bit_identity import bit_identical
from gpuconform.workloads.spiking.checks.cases import (
    compared_networks,
    copied_networks,
    experiments,
    invariance_networks,
    learning_trial,
    oversubscribe,
    oversubscribed_networks,
    reference_engine,
    timed_networks,
)
from gpuconform.workloads.spiking.checks.gather import scatter_equals_gather
from gpuconform.workloads.spiking.checks.invariances import batches_agree, copies_agree, resuming_agrees
from gpuconform.workloads.spiking.checks.published import reproduce_trace
from gpuconform.workloads.spiking.checks.volley import volley_sums

pytestmark = pytest.mark.workload("spiking")


def test_recorded_trace_is_reproduced_bit_for_bit(device, progress, check):
    progress(f"compiling the spiking model for {device.id}")
    check(reproduce_trace(engine_on(device)))


@pytest.mark.over(experiment=experiments)
def test_published_values_are_reproduced(experiment, device, check):
    check(experiment.reproduce(engine_on(device)))


def test_sums_of_a_volley_do_not_wrap(device, seed, check):
    check(volley_sums(engine_on(device), seed))


@pytest.mark.over(network=compared_networks)
def test_learning_is_bit_identical_to_the_cpu(network, device, seed, progress, check):
    progress(f"two learning trials of {network.synapse_count:,} synapses, on {device.id} and on the CPU")
    check(bit_identical(network, engine_on(device), reference_engine(device), seed))


@pytest.mark.over(network=invariance_networks)
def test_1_10_and_200_cycles_a_submission_give_the_same_bits(network, device, seed, check):
    check(batches_agree(network, engine_on(device), seed))


@pytest.mark.over(network=invariance_networks)
def test_the_senders_scatter_equals_the_receivers_gather(network, device, seed, check):
    check(scatter_equals_gather(network, engine_on(device), seed))


@pytest.mark.over(network=copied_networks)
def test_networks_side_by_side_equal_the_same_alone(network, device, seed, check):
    check(copies_agree(network, engine_on(device), seed))


@pytest.mark.over(network=invariance_networks)
def test_a_saved_and_resumed_run_equals_a_whole_one(network, device, seed, tmp_path, check):
    check(resuming_agrees(network, engine_on(device), seed, tmp_path / "snapshot.zip"))


@pytest.mark.over(network=oversubscribed_networks)
def test_more_neurons_than_resident_threads_are_bit_identical_to_the_cpu(network, device, seed, progress, check):
    copies = oversubscribe(network, device.torch)
    progress(f"two learning trials of {copies.neuron_count:,} neurons, on {device.id} and on the CPU")
    check(bit_identical(copies, engine_on(device), reference_engine(device), seed))


@pytest.mark.over(network=timed_networks)
def test_latency_is_within_the_baseline(network, device, gate, check):
    check(gate.latency(network, lambda: time_calls([learning_trial(network, device)], device)))
