"""Comparing what senders scatter with atomic adds against what each receiver gathers in int64 on the host."""

import numpy as np
import numpy.typing as npt

from gpuconform.core.finding import Finding
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.engines import EngineFactory, State
from gpuconform.workloads.spiking.index_lists import pairs_of
from gpuconform.workloads.spiking.model.state import FIXED_ONE
from gpuconform.workloads.spiking.network import Network
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES, submissions
from gpuconform.workloads.spiking.simulation import Simulation

CHECK = "scatter equals gather"


def scatter_equals_gather(network: Network, engine: EngineFactory, seed: int) -> list[Finding]:
    """Check every projection's sums in every cycle of a learning trial. The weights change only after the last."""
    state = initial_state(network, seed)
    simulation, after_each_cycle = Simulation(network, engine, seed, state), []
    simulation.engine.write("pattern", network.random_patterns(1, seed)[0])
    for launches in submissions(learn=True, cycles=1):
        simulation.engine.submit(launches)
        after_each_cycle.append(simulation.engine.read("rings"))
    rings, spikes, cycles = np.stack(after_each_cycle), simulation.spikes(), np.arange(TRIAL_CYCLES)

    for position, (p, placed) in enumerate(zip(network.projections, state["projections"], strict=True)):
        slots = placed["first_slot"] + cycles[:, None] % placed["slots"] * placed["receivers"]
        got = np.take_along_axis(rings, slots + np.arange(placed["receivers"]), axis=1)
        expected = _gathered(network, state, position, spikes[:, network.neurons(p.sender)])
        if len(wrong := np.argwhere(got != expected)):
            cycle, unit = wrong[0]
            sums = f"scattered {got[cycle, unit]}, gathered {expected[cycle, unit]}; {len(wrong):,} sums differ"
            return [Finding(CHECK, failure=f"{p.sender} to {p.receiver}, cycle {cycle}, receiver {unit}: {sums}")]
        if not expected.any():
            return [Finding(CHECK, failure=f"{p.sender} is silent, so nothing was sent to {p.receiver}")]
    return [Finding(CHECK)]


def _gathered(network: Network, state: State, position: int, spikes: npt.NDArray[np.bool_]) -> npt.NDArray[np.int64]:
    """Return the sums as [cycles, receivers], without reading the index lists that the engine uses."""
    pairs = pairs_of(network, network.projections[position])
    unit = state["projections"]["scale"][position] * np.float32(FIXED_ONE)
    amounts, by_sender = (unit * state["w"][network.synapses(position)]).astype(np.int64), spikes.T.copy()
    ends = np.bincount(pairs.receiver, minlength=pairs.receivers).cumsum()
    incoming = np.split(np.argsort(pairs.receiver), ends[:-1])
    return np.stack([amounts[synapses] @ by_sender[pairs.sender[synapses]] for synapses in incoming], axis=1)
