"""What each level judges on Vulkan, and the checks that stand beside the lock step."""

from dataclasses import dataclass

from gpuconform.core.finding import Finding
from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.workloads.spiking.checks.lockstep import TRIALS, difference
from gpuconform.workloads.spiking.checks.published import EXPERIMENTS, Experiment
from gpuconform.workloads.spiking.checks.volley import STRENGTH
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.engines import EngineFactory, HostEngine
from gpuconform.workloads.spiking.intervals.judge import Judge
from gpuconform.workloads.spiking.lvis import lvis
from gpuconform.workloads.spiking.model.state import HIDDEN, INPUT
from gpuconform.workloads.spiking.network import LayerSpec, Network, ProjectionSpec, bench, pooled
from gpuconform.workloads.spiking.schedule import submissions
from gpuconform.workloads.spiking.simulation import Simulation

ROBUST_EXPERIMENTS = ("weights", "delays")
"""The others follow hundreds of cycles to within 1e-6, which WGSL does not promise."""

VOLLEY = ("clear_volley", "list_spikes", "send_spike", "tick", "gather_spikes", "lay_gi")
VOLLEY_SENDERS, VOLLEY_RECEIVERS = 256, 384


@dataclass(frozen=True)
class Sampled:
    """A network, and one of how many cycles is judged. A prime meets every slot of the rings."""

    network: Network
    every: int

    @property
    def id(self) -> str:
        return f"{self.network.id}-every={self.every}"


def sampled_networks(device: Device, level: Level) -> list[Sampled]:
    """None at the smoke level, which would otherwise wait for Numba's compiler."""
    networks = [Sampled(pooled(72), 17)] if level > Level.SMOKE else []
    if level == Level.DEEP:
        networks += [Sampled(pooled(256), 23), Sampled(bench(25), 1), Sampled(bench(400), 41)]
        networks += [Sampled(lvis(shrink=8), 41)]
    return networks


def free_running_networks(device: Device, level: Level) -> list[Network]:
    """Those that run freely."""
    larger = [bench(1024), lvis(shrink=8)] if level == Level.DEEP or (device.is_gpu and level > Level.SMOKE) else []
    return [pooled(72), *larger]


def volleys(device: Device, level: Level) -> list[Network]:
    layers = (LayerSpec("Input", INPUT, VOLLEY_SENDERS), LayerSpec("Hidden", HIDDEN, VOLLEY_RECEIVERS))
    projections = (ProjectionSpec("Input", "Hidden", absolute=STRENGTH, delay=0),)
    return [Network("volley", layers, projections)] if level > Level.SMOKE else []


def robust_experiments(device: Device, level: Level) -> list[Experiment]:
    return [experiment for experiment in EXPERIMENTS if experiment.id in ROBUST_EXPERIMENTS]


def volley_conforms(network: Network, subject: EngineFactory, seed: int) -> Finding:
    """Every neuron fires at once, which fills the list of spikes and brings the sums near int32's end."""
    state = initial_state(network, seed)
    state["neurons"]["s"] = 1
    engine = Simulation(network, HostEngine, seed, state).engine
    judge = Judge(subject, engine, state)
    for stage in VOLLEY:
        judge.launch(stage, state, "in a volley")
        engine.run(stage)
        state = state | engine.read_many(engine.program.buffers_written_by(stage))
    return judge.finding()


def submission_equals_its_launches(network: Network, engine: EngineFactory, seed: int) -> Finding:
    """The lock step judges launches one at a time. This carries its verdict over to a whole trial at once."""
    state = initial_state(network, seed)
    whole, single = (Simulation(network, engine, seed, state) for _ in range(2))
    for pattern, learn in zip(network.random_patterns(TRIALS, seed), (True, False), strict=True):
        whole.trial(pattern, learn)
        single.engine.write("pattern", pattern)
        for launch in submissions(learn)[0]:
            single.engine.run(launch)
    return Finding("submitted as launched singly", failure=difference(whole, single, state))
