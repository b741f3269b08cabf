"""A volley, in which every neuron fires at once and fills the spike list. Its sums are compared with int64's."""

import numpy as np
import numpy.typing as npt

from gpuconform.core.finding import Finding
from gpuconform.workloads.spiking.construction import initial_state, matrix
from gpuconform.workloads.spiking.engines import EngineFactory
from gpuconform.workloads.spiking.model.state import FIXED_ONE, HIDDEN, INPUT
from gpuconform.workloads.spiking.network import LayerSpec, Network, ProjectionSpec
from gpuconform.workloads.spiking.simulation import Simulation

SENDERS, RECEIVERS = 1024, 2048
FULL_FEEDBACK = np.float32(1)
"""A pool in which every neuron has spiked adds this to its inhibition."""

STRENGTH = 20
"""This scale brings each receiver's input to about 100, where 128 is the limit of a slot and of a pool's mean."""


def volley_network(senders: int, receivers: int) -> Network:
    layers = (LayerSpec("Input", INPUT, senders), LayerSpec("Hidden", HIDDEN, receivers))
    return Network("volley", layers, (ProjectionSpec("Input", "Hidden", absolute=STRENGTH, delay=0),))


def volley_sums(engine: EngineFactory, seed: int) -> list[Finding]:
    network = volley_network(SENDERS, RECEIVERS)
    state = initial_state(network, seed)
    state["neurons"]["s"] = 1
    unit, weights = state["projections"]["scale"][0] * np.float32(FIXED_ONE), matrix(network, state["w"], 0)
    slots = (unit * weights).astype(np.int64).sum(axis=0)
    arrived = slots.astype(np.float32) / np.float32(FIXED_ONE)
    pooled = (arrived * np.float32(FIXED_ONE / RECEIVERS)).astype(np.int64).sum()

    running = Simulation(network, engine, state=state).engine
    running.submit(("clear_volley", "list_spikes", "send_spike"))
    volley, spiking, rings = map(running.read, ("volley", "spiking", "rings"))
    running.submit(("tick", "gather_spikes"))
    pools = running.read("pools")
    running.run("lay_gi")
    fast = running.read("pools")["fs"][1]
    return [
        _equal("length of the spike list", volley["spikes"], np.array([network.neuron_count])),
        _equal("spike list, sorted", np.sort(spiking), np.arange(network.neuron_count)),
        _equal("ring slots", rings, slots),
        _equal("spikes of each pool", pools["spikes"], np.array([SENDERS, RECEIVERS])),
        _equal("excitation of each pool", pools["sum_e_raw"], np.array([0, pooled])),
        _equal("inhibition", np.array([fast]), np.array([np.float32(pooled) / np.float32(FIXED_ONE) + FULL_FEEDBACK])),
    ]


def _equal(check: str, got: npt.NDArray[np.generic], expected: npt.NDArray[np.generic]) -> Finding:
    wrong = np.flatnonzero(got != expected)
    if not len(wrong):
        return Finding(check)
    first = wrong[0]
    return Finding(check, failure=f"index {first}: got {got[first]}, in int64 {expected[first]}; {len(wrong):,} differ")
