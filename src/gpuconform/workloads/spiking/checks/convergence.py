"""axon's criterion that the benchmark network learns."""

import numpy as np

from gpuconform.core.finding import Finding
from gpuconform.workloads.spiking.engines import EngineFactory
from gpuconform.workloads.spiking.network import Network
from gpuconform.workloads.spiking.simulation import Simulation

CHECK = "learns to the criterion"
PATTERNS, EPOCHS, JUDGED_EPOCHS = 10, 350, 10
CRITERION = 0.90
SEED = 0
"""Not the run's own: how fast a sound network learns depends on its patterns, and the criterion leaves little room."""


def learning_curve(network: Network, engine: EngineFactory, epochs: int = EPOCHS, seed: int = SEED) -> list[float]:
    """The last layer's mean CorSim in each epoch, which shows all patterns in a new order."""
    simulation, patterns = Simulation(network, engine, seed), network.random_patterns(PATTERNS, seed)
    generator = np.random.default_rng([seed, 2])

    def score(pattern: int) -> float:
        simulation.trial(patterns[pattern])
        return simulation.score(network.layers[-1].name)

    return [float(np.mean([score(pattern) for pattern in generator.permutation(PATTERNS)])) for _ in range(epochs)]


def reaches_criterion(curve: list[float]) -> list[Finding]:
    score = float(np.mean(curve[-JUDGED_EPOCHS:]))
    failure = f"CorSim is {score:.3f} over the last {JUDGED_EPOCHS} of {len(curve)} epochs, short of {CRITERION:.2f}"
    if not np.isfinite(curve).all():
        return [Finding(CHECK, failure=f"CorSim is not finite in epoch {np.isfinite(curve).argmin()}")]
    return [Finding(CHECK, (1 - score) / (1 - CRITERION), None if score >= CRITERION else failure)]
