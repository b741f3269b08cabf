"""A network running on an engine, trial by trial."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from gpuconform.workloads.spiking.adaptation import TRIALS_BETWEEN_ADAPTATIONS, SlowAdaptation
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.engines import Buffer, EngineFactory, State
from gpuconform.workloads.spiking.index_lists import max_fan
from gpuconform.workloads.spiking.network import Network, Pattern
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES, TrialStep, model_program, submissions, trial_steps

MAX_LANES = 2048


class Simulation:
    def __init__(self, network: Network, make_engine: EngineFactory, seed: int = 0, state: State | None = None) -> None:
        state = state or initial_state(network, seed)
        self.network = network
        self.engine = make_engine(model_program(), state, min(max_fan(state), MAX_LANES))
        self.adaptation = SlowAdaptation(network, seed)
        self.learning_trials = 0

    def trial(self, pattern: Pattern, learn: bool = True, cycles_per_submission: int = TRIAL_CYCLES) -> None:
        self.engine.write("pattern", pattern)
        for launches in submissions(learn, cycles_per_submission):
            self.engine.submit(launches)
        self._end_trial(learn)

    def stepwise(self, pattern: Pattern, learn: bool = True) -> Iterator[TrialStep]:
        """Run a trial with no stages fused, pausing after each step."""
        self.engine.write("pattern", pattern)
        for step in trial_steps(learn):
            self.engine.run(step.stage.name)
            yield step
        self._end_trial(learn)

    def neurons(self, layer: str) -> Buffer:
        return self.engine.read("neurons")[self.network.neurons(layer)]

    def spikes(self) -> npt.NDArray[np.bool_]:
        """Return the last trial's spikes as [cycles, neurons]."""
        return self.engine.read("raster").reshape(-1, TRIAL_CYCLES).T.astype(np.bool_)

    def rates_hz(self) -> dict[str, float]:
        spikes = self.spikes()
        return {layer.name: 1000 * spikes[:, self.network.neurons(layer.name)].mean() for layer in self.network.layers}

    def score(self, layer: str) -> float:
        """Return axon's CorSim: the cosine between a layer's own answer and its clamped answer, both centred."""
        neurons, pool = self.neurons(layer), self.engine.read("pools")[self.network.index(layer)]
        minus, plus = neurons["act_m"] - pool["mean_m"], neurons["act_p"] - pool["mean_p"]
        lengths = float(np.linalg.norm(minus) * np.linalg.norm(plus))
        return float(minus @ plus) / lengths if lengths else 0.0

    def _end_trial(self, learn: bool) -> None:
        if overflows := self.engine.read("clock")["overflows"][0]:
            raise OverflowError(
                f"{overflows} ring slots went negative: a neuron's input in one cycle must stay below 128"
            )
        self.adaptation.record_trial(self.engine.read("neurons"))
        self.learning_trials += learn
        if learn and self.learning_trials % TRIALS_BETWEEN_ADAPTATIONS == 0:
            w, plasticity = self.engine.read("w"), self.engine.read("plasticity")
            self.adaptation.adapt(w, plasticity)
            self.engine.write("w", w)
            self.engine.write("plasticity", plasticity)
