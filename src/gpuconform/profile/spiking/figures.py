"""The figures of a spiking profile. profile.json stores them under these names."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

COPIES, SINGLE, SIDE_BY_SIDE = 16, "medium", "medium-x16"
SILENT_BELOW_HZ, RUNAWAY_FROM_HZ = 0.1, 50


class NetworkStep(NamedTuple):
    """The subject is a device's id. Each network has a step for its trials, and may have one for its kernel times."""

    network: str
    subject: str
    kernel_times: bool = False

    @property
    def what(self) -> str:
        return f"the kernel times of {self.network}" if self.kernel_times else self.network

    def __str__(self) -> str:
        return f"{self.what} on {self.subject}"


@dataclass(frozen=True)
class Trial:
    """A trial took `ms`, and each layer fired at its mean rate in `rates_hz`."""

    ms: float
    rates_hz: dict[str, float]


@dataclass(frozen=True)
class Breakdown:
    """A breakdown is one trial by kind of launch: the summed time, the number of launches, and the stages covered."""

    seconds: dict[str, float]
    launches: dict[str, int]
    covers: dict[str, tuple[str, ...]]
    rates_hz: dict[str, float]
    on_device_clock: bool

    @property
    def is_fused(self) -> bool:
        return any(len(stages) > 1 for stages in self.covers.values())


@dataclass(frozen=True)
class Memory:
    neurons: int
    synapses: int
    neuron_bytes: int
    synapse_bytes: int

    @property
    def bytes_per_synapse(self) -> float:
        return self.synapse_bytes / self.synapses


@dataclass(frozen=True)
class NetworkFigures:
    """These describe one network on one backend.

    `inputs` names the input layers. `spikes` lists, by layer, when some neurons fired. `apart` is a trial with each
    stage submitted and waited for. `batched` is keyed by the cycles in a submission. `kernels` has the device's times
    for the fused launches and then for the stages.
    """

    hardware: str
    memory: Memory
    inputs: list[str]
    trials: list[Trial]
    spikes: dict[str, list[list[int]]]
    apart: Breakdown
    batched: dict[int, list[Trial]]
    kernels: list[Breakdown] = field(default_factory=list)

    @property
    def trial_ms(self) -> float:
        """Return the mean, so that work which only some trials do is counted."""
        return statistics.fmean(trial.ms for trial in self.trials)

    @property
    def rates_hz(self) -> dict[str, float]:
        return mean_rates(self.trials)

    @property
    def breakdowns(self) -> list[Breakdown]:
        """Return the device's times where there are any. The last breakdown is always by stage."""
        return self.kernels if any(not one.is_fused for one in self.kernels) else [*self.kernels, self.apart]

    def firing_problem(self, rates_hz: Mapping[str, float]) -> str | None:
        """Say why a time at these rates means nothing. An input layer fires as fast as its pattern says."""
        for layer, rate in rates_hz.items():
            if rate < SILENT_BELOW_HZ:
                return f"silent: {layer} fires at {rate:.2f} Hz"
            if rate >= RUNAWAY_FROM_HZ and layer not in self.inputs:
                return f"runaway: {layer} fires at {rate:.0f} Hz"
        return None


def mean_rates(trials: Sequence[Trial]) -> dict[str, float]:
    return {layer: statistics.fmean(trial.rates_hz[layer] for trial in trials) for layer in trials[0].rates_hz}
