"""Train axon's benchmark network on the CPU, and print how its answers approach the targets.

axon v1.7.9 expects a CorSim of 0.90 over the last 10 of 350 epochs. That describes the model, and depends on the seed,
so it is no test of a GPU. A seed takes about two minutes of one core.
"""

import click
import numpy as np

from gpuconform.workloads.spiking.engines import HostEngine
from gpuconform.workloads.spiking.network import bench
from gpuconform.workloads.spiking.simulation import Simulation

PATTERNS, EPOCHS, AVERAGED_EPOCHS = 10, 350, 10
REPORTED_EPOCHS = (10, 100, 200, 300, EPOCHS)


@click.command()
@click.option("--seed", type=click.IntRange(0), default=0, help="Seed of the weights, the patterns and their order.")
def main(seed: int) -> None:
    """Print the output layer's mean CorSim over the ten epochs up to each of several epochs."""
    network, generator, scores = bench(100), np.random.default_rng([seed, 2]), []
    simulation, patterns = Simulation(network, HostEngine, seed), network.random_patterns(PATTERNS, seed)
    for epoch in range(1, EPOCHS + 1):
        for index in generator.permutation(PATTERNS):
            simulation.trial(patterns[index])
            scores.append(simulation.score("Output"))
        if epoch in REPORTED_EPOCHS:
            click.echo(f"epoch {epoch}: {np.mean(scores[-AVERAGED_EPOCHS * PATTERNS :]):.3f}")


if __name__ == "__main__":
    main()
