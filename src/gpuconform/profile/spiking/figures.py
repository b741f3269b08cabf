"""What `gpuconform profile spiking` measures, and the ratios that follow. See docs/kernels/spiking-profile.md."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gpuconform.core.outcomes import Verdict
from gpuconform.device.discovery import Device
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES

SIMULATED_MS = TRIAL_CYCLES
COPIES, ALONE, TOGETHER = 16, "medium", "medium-x16"

SILENT_BELOW_HZ, RUNAWAY_FROM_HZ = 0.1, 50


@dataclass(frozen=True)
class Trial:
    """Its time, and each layer's mean firing rate in it."""

    ms: float
    rates_hz: dict[str, float]


@dataclass(frozen=True)
class Breakdown:
    """One trial, taken apart. `seconds` are summed over the `launches` of each name."""

    seconds: dict[str, float]
    launches: dict[str, int]
    covers: dict[str, tuple[str, ...]]
    rates_hz: dict[str, float]
    on_device_clock: bool


@dataclass(frozen=True)
class Memory:
    neurons: int
    synapses: int
    neuron_bytes: int
    synapse_bytes: int

    @property
    def bytes_a_synapse(self) -> float:
        return self.synapse_bytes / self.synapses


@dataclass
class Run:
    """A network on a back end.

    `batched` is by cycles a submission. `apart` has each stage submitted and waited for; `kernels` has the device's
    times for the fused launches and then for the stages. `spikes` has, by layer, when some neurons fired.
    """

    memory: Memory
    inputs: list[str]
    trials: list[Trial]
    spikes: dict[str, list[list[int]]]
    apart: Breakdown
    batched: dict[int, list[Trial]] = field(default_factory=dict)
    kernels: list[Breakdown] = field(default_factory=list)

    @property
    def trial_ms(self) -> float:
        """The mean, so that work which only some trials do is counted."""
        return statistics.fmean(trial.ms for trial in self.trials)

    @property
    def flag(self) -> str | None:
        return self.flag_of(mean_rates(self.trials))

    @property
    def times_real_time(self) -> float | None:
        return None if self.flag else SIMULATED_MS / self.trial_ms

    def flag_of(self, rates_hz: dict[str, float]) -> str | None:
        """Why a time at these rates means nothing. An input layer fires as fast as its pattern says."""
        for layer, rate in rates_hz.items():
            if rate < SILENT_BELOW_HZ:
                return f"silent: {layer} fires at {rate:.2f} Hz"
            if rate >= RUNAWAY_FROM_HZ and layer not in self.inputs:
                return f"runaway: {layer} fires at {rate:.0f} Hz"
        return None


@dataclass(frozen=True)
class Failure:
    verdict: Verdict
    reason: str


@dataclass
class BackEnd:
    """Its runs are by network, and its failures by what was to be timed."""

    device: Device
    label: str
    runs: dict[str, Run] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)

    @property
    def sound(self) -> dict[str, Run]:
        return {network: run for network, run in self.runs.items() if not run.flag}

    @property
    def times_real_time(self) -> dict[str, float]:
        return {network: times for network, run in self.runs.items() if (times := run.times_real_time)}

    @property
    def throughput_of_16(self) -> float | None:
        """Trials a second of the networks side by side, over those of one alone."""
        ratio = time_over(self.sound.get(ALONE), self.sound.get(TOGETHER))
        return ratio and COPIES * ratio


@dataclass(frozen=True)
class Profile:
    """The first back end gives the headline figures, even if it gave none: a peer's must not pass for its own."""

    networks: list[str]
    back_ends: list[BackEnd]
    left_out: list[str] = field(default_factory=list)

    def speed_up_over_cpu(self, back_end: BackEnd) -> dict[str, float]:
        return {} if back_end.device.kind == "cpu" else self._time_over("cpu", back_end.device.kind)

    @property
    def vulkan_over_cuda(self) -> dict[str, float]:
        return self._time_over("vulkan", "cuda")

    def runs(self) -> Iterator[tuple[str, BackEnd, Run]]:
        return ((name, one, one.runs[name]) for name in self.networks for one in self.back_ends if name in one.runs)

    def problems(self) -> list[Failure]:
        found = []
        for one in self.back_ends:
            flags = {name: Failure(Verdict.INCONCLUSIVE, run.flag) for name, run in one.runs.items() if run.flag}
            for name, failure in (one.failures | flags).items():
                found.append(Failure(failure.verdict, f"{name} on {one.device.id}: {failure.reason}"))
        return found

    def summary(self) -> dict[str, object]:
        first = self.back_ends[0]
        return {
            "times_real_time": first.times_real_time,
            "throughput_of_16": first.throughput_of_16,
            "speed_up_over_cpu": {one.device.id: by for one in self.back_ends if (by := self.speed_up_over_cpu(one))},
            "vulkan_over_cuda": self.vulkan_over_cuda,
            "bytes_a_synapse": {network: run.memory.bytes_a_synapse for network, _, run in self.runs()},
        }

    def _time_over(self, kind: str, other: str) -> dict[str, float]:
        runs = {one.device.kind: one.sound for one in self.back_ends}
        ratios = {name: time_over(run, runs.get(other, {}).get(name)) for name, run in runs.get(kind, {}).items()}
        return {name: ratio for name, ratio in ratios.items() if ratio}


def time_over(run: Run | None, other: Run | None) -> float | None:
    """Over the trials that both ran, since the work changes from one trial to the next."""
    if run is None or other is None:
        return None
    shared = list(zip(run.trials, other.trials, strict=False))
    return sum(trial.ms for trial, _ in shared) / sum(trial.ms for _, trial in shared)


def mean_rates(trials: Iterable[Trial]) -> dict[str, float]:
    rates = [trial.rates_hz for trial in trials]
    return {layer: statistics.fmean(one[layer] for one in rates) for layer in rates[0]}
