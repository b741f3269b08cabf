"""Ways of running a network that must change no bit: in batches, beside other networks, and saved and resumed."""

from pathlib import Path

from gpuconform.core.finding import Finding
from gpuconform.workloads.spiking.adaptation import TRIALS_BETWEEN_ADAPTATIONS
from gpuconform.workloads.spiking.checks.bit_identity import (
    SYNAPSE_BUFFERS,
    TRIALS,
    buffer_difference,
    fires_and_learns,
    state_difference,
)
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.copies import SideBySide
from gpuconform.workloads.spiking.engines import EngineFactory
from gpuconform.workloads.spiking.network import Network
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES
from gpuconform.workloads.spiking.simulation import Simulation
from gpuconform.workloads.spiking.snapshot import resume, save

SMALL_BATCHES = (1, 10)
PER_COPY_BUFFERS = ("raster", "neurons", "g_syn", "rings", *SYNAPSE_BUFFERS)
"""These buffers hold one copy after the other. `pools` does not, but each neuron's inhibition shows its pool's."""


def batches_agree(network: Network, engine: EngineFactory, seed: int) -> list[Finding]:
    """Compare small submissions with whole trials. It runs two trials, since CUDA uses a graph only from the second."""
    state = initial_state(network, seed)

    def run(cycles: int) -> Simulation:
        return _run_trials(Simulation(network, engine, seed, state), seed, cycles)

    unbatched = run(TRIAL_CYCLES)
    findings = [
        Finding(f"in batches of {n}", failure=state_difference(run(n), unbatched, state)) for n in SMALL_BATCHES
    ]
    return [*findings, fires_and_learns(unbatched, state)]


def copies_agree(network: SideBySide, engine: EngineFactory, seed: int) -> list[Finding]:
    """Compare each copy in a `SideBySide` with the same network run alone."""
    state = initial_state(network, seed)
    together = _run_trials(Simulation(network, engine, seed, state), seed)
    parts = {name: together.engine.read(name).reshape(network.copies, -1) for name in PER_COPY_BUFFERS}
    # One engine runs them all, since a new one would launch and record its trials anew.
    alone, failure = Simulation(network.one, engine, seed), None
    for copy in range(network.copies):
        for name, values in initial_state(network.one, seed + copy).items():
            alone.engine.write(name, values)
        alone.learning_trials = 0
        expected = _run_trials(alone, seed + copy).engine.read_many(PER_COPY_BUFFERS)
        indexes = state["neurons"].reshape(network.copies, -1)[copy]
        expected["neurons"]["layer"], expected["neurons"]["pool"] = indexes["layer"], indexes["pool"]
        differences = (buffer_difference(name, parts[name][copy], expected[name]) for name in PER_COPY_BUFFERS)
        if found := next(filter(None, differences), None):
            failure = f"network {copy} of {network.copies}: {found}"
            break
    return [Finding("side by side as alone", failure=failure), fires_and_learns(together, state)]


def resuming_agrees(network: Network, engine: EngineFactory, seed: int, path: Path) -> list[Finding]:
    """Save and resume after each of four trials. Their count starts late, so a slow adaptation follows the second."""
    state = initial_state(network, seed)
    uninterrupted, resumed = (Simulation(network, engine, seed, state) for _ in range(2))
    uninterrupted.learning_trials = resumed.learning_trials = TRIALS_BETWEEN_ADAPTATIONS - 2
    for pattern in network.random_patterns(4, seed):
        uninterrupted.trial(pattern)
        resumed.trial(pattern)
        save(resumed, path)
        resumed = resume(path, network, engine)
    adapted = (uninterrupted.engine.read("plasticity")["sw"] != state["plasticity"]["sw"]).any()
    return [
        Finding("resumed as whole", failure=state_difference(resumed, uninterrupted, state)),
        Finding("adapts", failure=None if adapted else "no structural weight changed"),
        fires_and_learns(uninterrupted, state),
    ]


def _run_trials(simulation: Simulation, seed: int, cycles_per_submission: int = TRIAL_CYCLES) -> Simulation:
    for pattern in simulation.network.random_patterns(TRIALS, seed):
        simulation.trial(pattern, cycles_per_submission=cycles_per_submission)
    return simulation
