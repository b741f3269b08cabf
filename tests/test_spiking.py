"""A learning spiking network. Exercises IEEE fp32 with subnormals, and integer atomics under contention.

The dynamics are chaotic, so one wrong last bit anywhere soon changes the spikes.
"""

import pytest

from gpuconform.measure.timer import time_calls
from gpuconform.spiking.cases import compared_networks, experiments, learning_trial, reference_engine, timed_networks
from gpuconform.spiking.engines import engine_on
from gpuconform.spiking.lockstep import bit_identical
from gpuconform.spiking.published import reproduce_trace
from gpuconform.spiking.volley import volley_sums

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


@pytest.mark.over(network=timed_networks)
def test_latency_is_within_the_baseline(network, device, gate, check):
    check(gate.latency(network, lambda: time_calls([learning_trial(network, device)], device)))
