"""Slow adaptation of hidden layers, on the host. It touches no weight before the hundredth learning trial."""

import functools

import numpy as np

from gpuconform.workloads.spiking.construction import (
    STRUCTURAL_RANGE,
    contrast,
    f32,
    inverse_contrast,
    matrix,
    receiver_means,
)
from gpuconform.workloads.spiking.engines import Buffer
from gpuconform.workloads.spiking.index_lists import pairs_of
from gpuconform.workloads.spiking.model.state import HIDDEN
from gpuconform.workloads.spiking.network import Network

TRIALS_BETWEEN_ADAPTATIONS = 100
GOAL_RANGE = (f32(0.5), f32(2))


class SlowAdaptation:
    """Steers each hidden neuron's mean activity, relative to its layer's, toward a goal of its own."""

    def __init__(self, network: Network, seed: int) -> None:
        generator_of = functools.cache(lambda copy: np.random.default_rng([seed + copy, 1]))
        self._network = network
        self._sizes = np.array([layer.size for layer in network.layers])
        # These cover all layers, so that `record_trial` makes the same few NumPy calls however many there are.
        self.goal, self.average = np.zeros((2, network.neuron_count), f32)
        for layer in (layer for layer in network.layers if layer.kind == HIDDEN):
            goal = generator_of(network.copy_of(layer.name)).permutation(
                np.linspace(*GOAL_RANGE, layer.size, dtype=f32)
            )
            self.goal[network.neurons(layer.name)] = goal
            self.average[network.neurons(layer.name)] = f32(layer.nominal) * goal

    def record_trial(self, neurons: Buffer) -> None:
        """Update each neuron's running mean activity and its goal, after a trial's plus phase."""
        self.average += f32(1) / f32(20) * (neurons["act_m"] - self.average)
        change = f32(0.02) * (neurons["s_p"] - neurons["s_d"])
        means = np.add.reduceat(change, self._sizes.cumsum() - self._sizes) / self._sizes.astype(f32)
        self.goal[:] = np.clip(self.goal + (change - means.repeat(self._sizes)), *GOAL_RANGE)

    def adapt(self, all_w: Buffer, plasticity: Buffer) -> None:
        """Move what was learned into the structural weights, and scale the linear ones. Both change in place."""
        low, high = STRUCTURAL_RANGE
        for position, p in enumerate(self._network.projections):
            if p.inhibitory or self._network.layer(p.receiver).kind != HIDDEN:
                continue
            w, synapses = matrix(self._network, all_w, position), matrix(self._network, plasticity, position)
            pairs, receivers = pairs_of(self._network, p) if p.listed else None, self._network.neurons(p.receiver)
            sw, dsw, average = synapses["sw"], synapses["dsw"], self.average[receivers]
            bounded = dsw * np.where(dsw >= 0, high - sw, sw - low)
            sw += f32(0.1) * (bounded - receiver_means(bounded, pairs))
            dsw[:] = 0
            lw = inverse_contrast(w / sw)
            scaling = f32(-0.005) * (average / average.mean() - self.goal[receivers])
            scaling = scaling[pairs.receiver] if pairs else scaling
            synapses["lw"] = lw + np.where(scaling >= 0, 1 - lw, lw) * scaling * sw
            w[:] = sw * contrast(synapses["lw"])
