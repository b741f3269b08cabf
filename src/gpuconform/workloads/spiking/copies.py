"""Data parallelism: several networks in one engine, which share their launches and nothing else."""

from dataclasses import dataclass, replace

import numpy as np

from gpuconform.workloads.spiking.network import Network, Pattern

MAX_COPIES = 256


@dataclass(frozen=True)
class SideBySide(Network):
    """Independent copies of the network `one`. Copy i starts as `one` does alone with the seed + i."""

    one: Network
    copies: int

    def copy_of(self, name: str) -> int:
        return self.index(name) // len(self.one.layers)

    def random_patterns(self, count: int, seed: int) -> list[Pattern]:
        by_copy = [self.one.random_patterns(count, seed + copy) for copy in range(self.copies)]
        return [np.concatenate(patterns) for patterns in zip(*by_copy, strict=True)]


def side_by_side(network: Network, copies: int) -> SideBySide:
    """Join copies of a network into one. Layer `Output` of copy 3 is named `Output.3`."""
    if isinstance(network, SideBySide):
        raise ValueError(f"network {network.id} is already several side by side")
    if not 1 <= copies <= MAX_COPIES:
        raise ValueError(f"1 to {MAX_COPIES} networks run side by side, not {copies}")
    layers = tuple(
        replace(layer, name=f"{layer.name}.{copy}", rivals=tuple(f"{rival}.{copy}" for rival in layer.rivals))
        for copy in range(copies)
        for layer in network.layers
    )
    projections = tuple(
        replace(p, sender=f"{p.sender}.{copy}", receiver=f"{p.receiver}.{copy}")
        for copy in range(copies)
        for p in network.projections
    )
    return SideBySide(f"{copies}-of-{network.id}", layers, projections, network, copies)
