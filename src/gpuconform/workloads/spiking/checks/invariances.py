"""Ways of running a network that must change no bit: in batches, beside others, and in two sittings."""

from pathlib import Path

from gpuconform.core.finding import Finding
from gpuconform.workloads.spiking.adaptation import TRIALS_BETWEEN_ADAPTATIONS
from gpuconform.workloads.spiking.checks.lockstep import SYNAPSE_BUFFERS, TRIALS, alive, difference, first_unequal
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.copies import SideBySide
from gpuconform.workloads.spiking.engines import EngineFactory
from gpuconform.workloads.spiking.network import Network
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES
from gpuconform.workloads.spiking.simulation import Simulation
from gpuconform.workloads.spiking.snapshot import resume, save

SMALL_BATCHES = (1, 10)
BY_COPY = ("raster", "neurons", "g_syn", "rings", *SYNAPSE_BUFFERS)
"""Buffers that hold one network after the other. Pools do not, but every neuron's inhibition shows its pool's."""


def batches_agree(network: Network, engine: EngineFactory, seed: int) -> list[Finding]:
    """It takes two trials, since CUDA makes a graph of a submission only when it comes again."""
    state = initial_state(network, seed)

    def run(cycles: int) -> Simulation:
        return _trained(Simulation(network, engine, seed, state), seed, cycles)

    whole = run(TRIAL_CYCLES)
    findings = [Finding(f"in batches of {n}", failure=difference(run(n), whole, state)) for n in SMALL_BATCHES]
    return [*findings, alive(whole, state)]


def copies_agree(network: SideBySide, engine: EngineFactory, seed: int) -> list[Finding]:
    state = initial_state(network, seed)
    together = _trained(Simulation(network, engine, seed, state), seed)
    parts = {name: together.engine.read(name).reshape(network.copies, -1) for name in BY_COPY}
    failure = None
    for copy in range(network.copies):
        alone = _trained(Simulation(network.one, engine, seed + copy), seed + copy)
        expected = alone.engine.read_many(BY_COPY)
        own_places = state["neurons"].reshape(network.copies, -1)[copy]
        expected["neurons"]["layer"], expected["neurons"]["pool"] = own_places["layer"], own_places["pool"]
        if found := next(
            filter(None, (first_unequal(name, parts[name][copy], expected[name]) for name in BY_COPY)), None
        ):
            failure = f"network {copy} of {network.copies}: {found}"
            break
    return [Finding("side by side as alone", failure=failure), alive(together, state)]


def resuming_agrees(network: Network, engine: EngineFactory, seed: int, path: Path) -> list[Finding]:
    """Stop after each of four trials. Their count starts late, so that a slow adaptation follows the second."""
    state = initial_state(network, seed)
    whole, pieced = (Simulation(network, engine, seed, state) for _ in range(2))
    whole.learning_trials = pieced.learning_trials = TRIALS_BETWEEN_ADAPTATIONS - 2
    for pattern in network.random_patterns(4, seed):
        whole.trial(pattern)
        pieced.trial(pattern)
        save(pieced, path)
        pieced = resume(path, network, engine)
    adapted = (whole.engine.read("plasticity")["sw"] != state["plasticity"]["sw"]).any()
    return [
        Finding("resumed as whole", failure=difference(pieced, whole, state)),
        Finding("adapts", failure=None if adapted else "no structural weight changed"),
        alive(whole, state),
    ]


def _trained(simulation: Simulation, seed: int, cycles_per_submission: int = TRIAL_CYCLES) -> Simulation:
    for pattern in simulation.network.random_patterns(TRIALS, seed):
        simulation.trial(pattern, cycles_per_submission=cycles_per_submission)
    return simulation
