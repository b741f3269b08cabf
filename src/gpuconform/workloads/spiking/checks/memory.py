"""Checking an engine's memory against the size of its network's state."""

from gpuconform.core.finding import Finding
from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.measure.allocations import track_allocations
from gpuconform.measure.usage import usage_of
from gpuconform.workloads.spiking.backends import engine_on
from gpuconform.workloads.spiking.checks.bit_identity import SYNAPSE_BUFFERS
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.lvis import lvis
from gpuconform.workloads.spiking.network import Network, bench, pooled
from gpuconform.workloads.spiking.schedule import submissions
from gpuconform.workloads.spiking.simulation import Simulation

BYTES_PER_SYNAPSE = 40
"""What SYNAPSE_BUFFERS may take together. It is written out, so that a synapse that grows fails the check."""


def metered_networks(device: Device, level: Level) -> list[Network]:
    if level == Level.SMOKE:
        return []
    if not device.is_gpu:
        return [bench(25), pooled(72)]
    return [bench(1024), pooled(256), lvis() if level == Level.DEEP else lvis(shrink=8)]


def holds_only_its_state(network: Network, device: Device) -> list[Finding]:
    """Check that an engine holds exactly its buffers, and that a learning trial allocates nothing."""
    state, (launches,) = initial_state(network, 0), submissions(learn=True)
    other_bytes = sum(buffer.nbytes for name, buffer in state.items() if name not in SYNAPSE_BUFFERS)
    state_bytes = BYTES_PER_SYNAPSE * network.synapse_count + other_bytes
    with track_allocations(device) as tracker:
        engine, construction = usage_of(lambda: Simulation(network, engine_on(device), state=state).engine, tracker)
        engine.write("pattern", network.random_patterns(1, seed=0)[0])
        _, trial = usage_of(lambda: engine.submit(launches), tracker)
    # The CPU's meter also sees the arrays that the buffers are copied from.
    loading = [construction.peaks_within("loading", state_bytes)] if device.is_cuda else []
    return [construction.keeps("state", state_bytes), *loading, trial.peaks_within("learning trial", 0)]
