"""Slow adaptation of hidden layers, on the host. It touches no weight before the hundredth learning trial."""

import numpy as np

from gpuconform.spiking.construction import STRUCTURAL_RANGE, contrast, f32, inverse_contrast, matrix
from gpuconform.spiking.engines import Buffer
from gpuconform.spiking.model.state import HIDDEN
from gpuconform.spiking.network import Network

TRIALS_BETWEEN_ADAPTATIONS = 100
GOAL_RANGE = (f32(0.5), f32(2))


class SlowAdaptation:
    """Steers each hidden neuron's mean activity, relative to its layer's, toward a goal of its own."""

    def __init__(self, network: Network, seed: int) -> None:
        generator = np.random.default_rng([seed, 1])
        hidden = [layer for layer in network.layers if layer.kind == HIDDEN]
        self._network = network
        self.goal = {h.name: generator.permutation(np.linspace(*GOAL_RANGE, h.size, dtype=f32)) for h in hidden}
        self.average = {h.name: f32(h.nominal) * self.goal[h.name] for h in hidden}

    def follow(self, neurons: Buffer) -> None:
        """After each plus phase."""
        for name, goal in self.goal.items():
            layer = neurons[self._network.neurons(name)]
            self.average[name] += f32(1) / f32(20) * (layer["act_m"] - self.average[name])
            change = f32(0.02) * (layer["s_p"] - layer["s_d"])
            goal[:] = np.clip(goal + (change - change.mean()), *GOAL_RANGE)

    def adapt(self, all_w: Buffer, plasticity: Buffer) -> None:
        """Move what was learned into the structural weights, and scale the linear ones. Both change in place."""
        low, high = STRUCTURAL_RANGE
        for position, p in enumerate(self._network.projections):
            if p.inhibitory or p.receiver not in self.goal:
                continue
            w, synapses = matrix(self._network, all_w, position), matrix(self._network, plasticity, position)
            sw, dsw, average = synapses["sw"], synapses["dsw"], self.average[p.receiver]
            bounded = dsw * np.where(dsw >= 0, high - sw, sw - low)
            sw += f32(0.1) * (bounded - bounded.mean(axis=0))
            dsw[:] = 0
            lw = inverse_contrast(w / sw)
            scaling = f32(-0.005) * (average / average.mean() - self.goal[p.receiver])
            synapses["lw"] = lw + np.where(scaling >= 0, 1 - lw, lw) * scaling * sw
            w[:] = sw * contrast(synapses["lw"])
