"""A pooled, sparsely connected network of the size of axon's vision model LVis. The topology is our own."""

from gpuconform.workloads.spiking.model.state import HIDDEN, INPUT, TARGET
from gpuconform.workloads.spiking.network import Inhibition, LayerSpec, Network, ProjectionSpec, Tiled

SHRINK_FACTORS = (1, 2, 4, 8)
AREAS = (("V2", 16, 64, 5, 16), ("V4", 8, 144, 4, 32), ("TEO", 4, 256, 4, 63), ("TE", 2, 384, 4, 128))
"""Each hidden layer has a name, pools per side, neurons per pool, and the `window` and `taken` of its `Tiled` input."""


def lvis(shrink: int = 1) -> Network:
    """Build 47,872 neurons and 31,326,208 synapses. `shrink` divides the neurons per pool, and so the fan-in."""
    if shrink not in SHRINK_FACTORS:
        raise ValueError(f"the LVis-size network shrinks by one of {SHRINK_FACTORS}, not by {shrink}")
    layers = [LayerSpec("V1", INPUT, 16 * 16 * 64 // shrink, sub_pools=16 * 16, nominal=0.08)]
    projections: list[ProjectionSpec] = []
    inhibition = Inhibition(gain=1.05)
    for name, side, pool, window, taken in AREAS:
        below, size, sparse = layers[-1], side * side * pool // shrink, taken // shrink
        layers.append(
            LayerSpec(name, HIDDEN, size, side * side, 0.08, inhibition=inhibition, sub_pool_inhibition=inhibition)
        )
        projections.append(Tiled(below.name, name, window=window, taken=sparse))
        if below.kind != INPUT:
            projections.append(Tiled(name, below.name, relative=0.2, window=window, taken=sparse))
    layers.append(LayerSpec("Output", TARGET, 256 // shrink, nominal=0.08, inhibition=Inhibition(gain=0.7)))
    projections += [ProjectionSpec("TE", "Output"), ProjectionSpec("Output", "TE", relative=0.2)]
    return Network("lvis" if shrink == 1 else f"lvis-by-{shrink}", tuple(layers), tuple(projections))
