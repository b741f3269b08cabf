"""What each level runs on Vulkan, and the checks that complement the lockstep comparison."""

from dataclasses import dataclass

from gpuconform.core.finding import Finding
from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.workloads.spiking.checks.bit_identity import TRIALS, state_difference
from gpuconform.workloads.spiking.checks.published import EXPERIMENTS, Experiment
from gpuconform.workloads.spiking.checks.volley import volley_network
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.engines import EngineFactory, HostEngine
from gpuconform.workloads.spiking.intervals.lockstep import LockstepChecker
from gpuconform.workloads.spiking.lvis import lvis
from gpuconform.workloads.spiking.network import Network, bench, pooled
from gpuconform.workloads.spiking.schedule import submissions
from gpuconform.workloads.spiking.simulation import Simulation

ROUNDING_INSENSITIVE = ("weights", "delays")
"""The other experiments follow hundreds of cycles to within 1e-6, which WGSL does not promise."""

VOLLEY_STAGES = ("clear_volley", "list_spikes", "send_spike", "tick", "gather_spikes", "lay_gi")
VOLLEY_SENDERS, VOLLEY_RECEIVERS = 256, 384


@dataclass(frozen=True)
class SampledNetwork:
    """A network of which one cycle in `every` is checked. With a prime, the sample meets every slot of the rings."""

    network: Network
    every: int

    @property
    def id(self) -> str:
        return f"{self.network.id}-every={self.every}"


def sampled_networks(device: Device, level: Level) -> list[SampledNetwork]:
    """List the lockstep cases. The smoke level has none, as it would wait for the CPU's compiler."""
    networks = [SampledNetwork(pooled(72), 17)] if level > Level.SMOKE else []
    if level == Level.DEEP:
        networks += [SampledNetwork(pooled(256), 23), SampledNetwork(bench(25), 1), SampledNetwork(bench(400), 41)]
        networks += [SampledNetwork(lvis(shrink=8), 41)]
    return networks


def free_running_networks(device: Device, level: Level) -> list[Network]:
    """List the networks that run whole trials on the device, with no reset to the CPU's state."""
    larger = [bench(1024), lvis(shrink=8)] if level == Level.DEEP or (device.is_gpu and level > Level.SMOKE) else []
    return [pooled(72), *larger]


def volleys(device: Device, level: Level) -> list[Network]:
    return [volley_network(VOLLEY_SENDERS, VOLLEY_RECEIVERS)] if level > Level.SMOKE else []


def rounding_insensitive_experiments(device: Device, level: Level) -> list[Experiment]:
    return [experiment for experiment in EXPERIMENTS if experiment.id in ROUNDING_INSENSITIVE]


def volley_conforms(network: Network, subject: EngineFactory, seed: int) -> Finding:
    """Every neuron fires at once, which fills the list of spikes and brings the sums near int32's end."""
    state = initial_state(network, seed)
    state["neurons"]["s"] = 1
    engine = Simulation(network, HostEngine, seed, state).engine
    checker = LockstepChecker(subject, engine, state)
    for stage in VOLLEY_STAGES:
        checker.launch(stage, state, "in a volley")
        engine.run(stage)
        state = state | engine.read_many(engine.program.buffers_written_by(stage))
    return checker.finding()


def submission_equals_its_launches(network: Network, engine: EngineFactory, seed: int) -> Finding:
    """Check that a trial in one submission equals its single launches, which are what the lockstep check judges."""
    state = initial_state(network, seed)
    submitted, single = (Simulation(network, engine, seed, state) for _ in range(2))
    for pattern, learn in zip(network.random_patterns(TRIALS, seed), (True, False), strict=True):
        submitted.trial(pattern, learn)
        single.engine.write("pattern", pattern)
        for launch in submissions(learn)[0]:
            single.engine.run(launch)
    return Finding("submitted as launched singly", failure=state_difference(submitted, single, state))
