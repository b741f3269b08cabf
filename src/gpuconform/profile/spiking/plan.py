"""The plan of `gpuconform profile spiking`: each network as it learns, on one backend after another."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from gpuconform.core.outcomes import BusyOrThrottled, NotApplicable, Verdict
from gpuconform.device import nvml
from gpuconform.device.discovery import Device
from gpuconform.profile.plan import Plan, Profile, Row
from gpuconform.profile.spiking import clocks
from gpuconform.profile.spiking.figures import COPIES, SIDE_BY_SIDE, SINGLE, Memory, NetworkFigures, NetworkStep, Trial
from gpuconform.profile.spiking.presentation import profile_of
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.copies import side_by_side
from gpuconform.workloads.spiking.engines import HostEngine, State
from gpuconform.workloads.spiking.lvis import lvis
from gpuconform.workloads.spiking.model.state import INPUT
from gpuconform.workloads.spiking.network import Network, Pattern, bench
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES, model_program
from gpuconform.workloads.spiking.simulation import Simulation

NETWORKS: dict[str, Callable[[], Network]] = {
    "small": partial(bench, 25),
    SINGLE: partial(bench, 100),
    SIDE_BY_SIDE: lambda: side_by_side(bench(100), COPIES),
    "large": partial(bench, 625),
    "huge": partial(bench, 1024),
    "ginormous": partial(bench, 2048),
    "lvis": lvis,
}
"""The sizes have the names that axon's benchmark gives them."""

GPU_NETWORKS, CPU_NETWORKS = (SINGLE, SIDE_BY_SIDE, "huge", "ginormous", "lvis"), (SINGLE, SIDE_BY_SIDE)

PATTERNS = 5
WARM_UP_TRIALS = 2
"""The first submission loads the kernels, and the second captures them in a graph."""

CYCLES_PER_SUBMISSION, BATCHED_TRIALS = (1, 10, TRIAL_CYCLES), 3
PEER_MS = 1000
"""Beside another backend the CPU only gives a ratio. It tries no batching, and stops after this much timed work."""

SYNAPSE_BUFFERS = ("w", "tr", "plasticity", "calcium", "starts", "targets", "sources")
RASTER_ROWS = 400


class SpikingPlan(Plan[NetworkStep, NetworkFigures]):
    """The first device gives the headline figures, and the last is the CPU. `left_out` explains missing backends."""

    fatal_errors = ()
    optional_files = ("speed.png", "stages.png", *(f"raster-{name}.png" for name in NETWORKS))

    def __init__(self, devices: Sequence[Device], networks: Sequence[str], trials: int, left_out: list[str]) -> None:
        self.devices, self._trials, self._left_out = devices, trials, left_out
        self._networks = list(networks or (GPU_NETWORKS if devices[0].is_gpu else CPU_NETWORKS))
        self._timed: dict[str, tuple[Simulation, Pattern, NetworkFigures]] = {}

    def steps(self, device: Device) -> Sequence[NetworkStep]:
        # Kernel times come last, since torch's profiler stays attached to the process and slows its launches.
        kinds = (False,) if device.kind == "cpu" else (False, True)
        return [NetworkStep(network, device.id, kernel_times) for kernel_times in kinds for network in self._networks]

    def start(self, device: Device) -> None:
        """Build all networks at once, before any is timed. A large one takes longer to build than to time."""
        model_program()
        with ThreadPoolExecutor(len(self._networks)) as builders:
            self._built = {name: builders.submit(_build, name) for name in self._networks}

    def measure(self, step: NetworkStep, device: Device) -> Row[NetworkFigures]:
        if step.kernel_times:
            if step.network not in self._timed:
                raise NotApplicable("its trials were not timed")
            simulation, pattern, figures = self._timed[step.network]
            return Row(replace(figures, kernels=clocks.kernel_times(simulation, pattern)))
        network, state = self._built.pop(step.network).result()
        simulation = Simulation(network, clocks.engine_with_a_clock(device), state=state)
        patterns = itertools.cycle(network.random_patterns(PATTERNS, seed=0))
        figures = self._time_trials(simulation, patterns, device)
        if device.kind != "cpu":
            self._timed[step.network] = simulation, next(patterns), figures
        problem = figures.firing_problem(figures.rates_hz)
        return Row(figures, Verdict.INCONCLUSIVE if problem else Verdict.CONFORMS, problem)

    def _time_trials(self, simulation: Simulation, patterns: Iterator[Pattern], device: Device) -> NetworkFigures:
        is_peer, hardware = device.kind == "cpu" and len(self.devices) > 1, str(device.hardware)
        _warm_up(simulation, patterns, TRIAL_CYCLES)
        trials: list[Trial] = []
        while len(trials) < self._trials and not (is_peer and sum(trial.ms for trial in trials) >= PEER_MS):
            trials.append(_timed_trial(simulation, next(patterns), TRIAL_CYCLES))
        if device.is_cuda and (slowdown := nvml.slowdown(device.uuid or "")):
            raise BusyOrThrottled(f"the GPU was throttled while it was timed: {slowdown}")
        spikes = _sampled_spikes(simulation)
        batched = {} if is_peer else _batched_trials(simulation, patterns, min(self._trials, BATCHED_TRIALS))
        inputs = [layer.name for layer in simulation.network.layers if layer.kind == INPUT]
        if isinstance(simulation.engine, HostEngine):
            hardware = f"{device.hardware.model.rpartition(' (')[0]} ({simulation.engine.threads} threads)"
        apart = clocks.host_stage_times(simulation, next(patterns))
        return NetworkFigures(hardware, _memory(simulation), inputs, trials, spikes, apart, batched)

    def present(self, rows: Mapping[NetworkStep, Row[NetworkFigures]]) -> Profile:
        return profile_of(self.devices, self._networks, rows, self._left_out)


def _build(name: str) -> tuple[Network, State]:
    network = NETWORKS[name]()
    return network, initial_state(network, seed=0)


def _warm_up(simulation: Simulation, patterns: Iterator[Pattern], cycles: int) -> None:
    for _ in range(WARM_UP_TRIALS):
        simulation.trial(next(patterns), cycles_per_submission=cycles)


def _timed_trial(simulation: Simulation, pattern: Pattern, cycles: int) -> Trial:
    simulation.engine.wait()
    start = time.perf_counter()
    simulation.trial(pattern, learn=True, cycles_per_submission=cycles)
    simulation.engine.wait()
    return Trial((time.perf_counter() - start) * 1e3, clocks.rates_hz(simulation))


def _batched_trials(simulation: Simulation, patterns: Iterator[Pattern], rounds: int) -> dict[int, list[Trial]]:
    """The sizes of submission take turns, so that a drift in firing falls on all alike."""
    for cycles in set(CYCLES_PER_SUBMISSION) - {TRIAL_CYCLES}:
        _warm_up(simulation, patterns, cycles)
    trials: dict[int, list[Trial]] = {cycles: [] for cycles in CYCLES_PER_SUBMISSION}
    for cycles in CYCLES_PER_SUBMISSION * rounds:
        trials[cycles].append(_timed_trial(simulation, next(patterns), cycles))
    return trials


def _memory(simulation: Simulation) -> Memory:
    engine, network = simulation.engine, simulation.network
    sizes = {name: count * engine.dtypes[name].itemsize for name, count in engine.counts.items()}
    synapse_bytes = sum(sizes[name] for name in SYNAPSE_BUFFERS)
    return Memory(network.neuron_count, network.synapse_count, sum(sizes.values()) - synapse_bytes, synapse_bytes)


def _sampled_spikes(simulation: Simulation) -> dict[str, list[list[int]]]:
    """Return the last trial's spikes of evenly spaced neurons in each layer."""
    network, spikes, sampled = simulation.network, simulation.spikes(), {}
    for layer in network.layers:
        rows = min(layer.size, max(1, RASTER_ROWS // len(network.layers)))
        units = network.neurons(layer.name).start + np.arange(rows) * layer.size // rows
        sampled[layer.name] = [np.flatnonzero(spikes[:, unit]).tolist() for unit in units]
    return sampled
