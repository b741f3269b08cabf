"""Timing spiking networks on one back end, with learning on. See docs/kernels/spiking-profile.md."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from gpuconform.core.outcomes import BusyOrThrottled, CheckSkipped, ExitCode, FatalError, Verdict
from gpuconform.device import nvml
from gpuconform.device.discovery import Device
from gpuconform.profile.spiking import stages
from gpuconform.profile.spiking.figures import ALONE, COPIES, TOGETHER, BackEnd, Failure, Memory, Run, Trial
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.copies import side_by_side
from gpuconform.workloads.spiking.engines import HostEngine, State
from gpuconform.workloads.spiking.lvis import lvis
from gpuconform.workloads.spiking.model.state import INPUT
from gpuconform.workloads.spiking.network import Network, Pattern, bench
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES, model_program
from gpuconform.workloads.spiking.simulation import Simulation

NETWORKS: dict[str, Callable[[], Network]] = {
    "small": functools.partial(bench, 25),
    ALONE: functools.partial(bench, 100),
    TOGETHER: lambda: side_by_side(bench(100), COPIES),
    "large": functools.partial(bench, 625),
    "huge": functools.partial(bench, 1024),
    "ginormous": functools.partial(bench, 2048),
    "lvis": lvis,
}
"""The sizes have the names that axon's benchmark gives them."""

ON_A_GPU, ON_THE_CPU = (ALONE, TOGETHER, "huge", "ginormous", "lvis"), (ALONE, TOGETHER)

PATTERNS = 5
WARM_UP_TRIALS = 2
"""The first submission loads the kernels, and the second captures them in a graph."""

CYCLES_A_SUBMISSION, BATCHED_TRIALS = (1, 10, TRIAL_CYCLES), 3
PEER_MS = 1000
SYNAPSE_BUFFERS = ("w", "tr", "plasticity", "calcium", "starts", "targets", "sources")
RASTER_ROWS = 400
KERNEL_TIMES = "the kernel times"

Built = dict[str, Future[tuple[Network, State]]]


@dataclass(frozen=True)
class Plan:
    """A `peer` is there for its ratio: it stops once its timed trials have taken PEER_MS, and tries no batching."""

    networks: Sequence[str]
    trials: int
    peer: bool = False


def build(networks: Sequence[str]) -> Built:
    """All at once, and finished before any is timed. A large network takes longer to build than to time."""

    def one(name: str) -> tuple[Network, State]:
        network = NETWORKS[name]()
        return network, initial_state(network, seed=0)

    model_program()
    with ThreadPoolExecutor(len(networks)) as builders:
        return {name: builders.submit(one, name) for name in networks}


def time_back_end(
    device: Device,
    plan: Plan,
    announce: Callable[[str], None],
    keep: Callable[[BackEnd], None] = lambda _: None,
    built: Built | None = None,
) -> BackEnd:
    """A network that fails is listed, and the others are timed all the same. `keep` gets the figures so far."""
    back_end, traced = BackEnd(device, str(device.hardware)), {}
    built = built or build(plan.networks)
    for name in plan.networks:
        announce(f"{name} on {device.id}")
        with _failure_kept(back_end, name):
            simulation = _simulation(device, *built.pop(name).result())
            if isinstance(simulation.engine, HostEngine):
                back_end.label = f"{device.hardware.model.rpartition(' (')[0]} ({simulation.engine.threads} threads)"
            patterns = itertools.cycle(simulation.network.random_patterns(PATTERNS, seed=0))
            back_end.runs[name] = _run(simulation, patterns, device, plan)
            if stages.has_device_clock(simulation.engine):
                traced[name] = simulation, next(patterns)
            del simulation
        keep(back_end)
    # Last of all, since a profiler stays attached to the process and slows its launches.
    for name, (simulation, pattern) in traced.items():
        with _failure_kept(back_end, f"{KERNEL_TIMES} of {name}"):
            back_end.runs[name].kernels = stages.kernel_times(simulation, pattern)
        keep(back_end)
    return back_end


def failure_of(error: Exception) -> Failure:
    if isinstance(error, CheckSkipped):
        return Failure(error.verdict if error.verdict.unjudged else Verdict.NOT_RUN, str(error))
    if isinstance(error, FatalError):
        return Failure(Verdict.UNFIT if error.exit_code == ExitCode.UNFIT else Verdict.FAILED, str(error))
    return Failure(Verdict.FAILED, f"{type(error).__name__}: {error}")


@contextmanager
def _failure_kept(back_end: BackEnd, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        back_end.failures[what] = failure_of(error)


def _simulation(device: Device, network: Network, state: State) -> Simulation:
    return Simulation(network, stages.engine_with_a_clock(device), state=state)


def _run(simulation: Simulation, patterns: Iterator[Pattern], device: Device, plan: Plan) -> Run:
    _warm_up(simulation, patterns, TRIAL_CYCLES)
    trials: list[Trial] = []
    while len(trials) < plan.trials and not (plan.peer and sum(trial.ms for trial in trials) >= PEER_MS):
        trials.append(_timed(simulation, next(patterns), TRIAL_CYCLES))
    if device.is_cuda and (slowdown := nvml.slowdown(device.uuid or "")):
        raise BusyOrThrottled(f"the GPU was throttled while it was timed: {slowdown}")
    spikes = _sampled_spikes(simulation)
    batched = {} if plan.peer else _batched(simulation, patterns, min(plan.trials, BATCHED_TRIALS))
    inputs = [layer.name for layer in simulation.network.layers if layer.kind == INPUT]
    return Run(_memory(simulation), inputs, trials, spikes, stages.stages_apart(simulation, next(patterns)), batched)


def _warm_up(simulation: Simulation, patterns: Iterator[Pattern], cycles: int) -> None:
    for _ in range(WARM_UP_TRIALS):
        simulation.trial(next(patterns), cycles_per_submission=cycles)


def _timed(simulation: Simulation, pattern: Pattern, cycles: int) -> Trial:
    simulation.engine.wait()
    start = time.perf_counter()
    simulation.trial(pattern, learn=True, cycles_per_submission=cycles)
    simulation.engine.wait()
    return Trial((time.perf_counter() - start) * 1e3, stages.rates_hz(simulation))


def _batched(simulation: Simulation, patterns: Iterator[Pattern], rounds: int) -> dict[int, list[Trial]]:
    """The sizes take turns, so that a drift in firing falls on all alike."""
    for cycles in set(CYCLES_A_SUBMISSION) - {TRIAL_CYCLES}:
        _warm_up(simulation, patterns, cycles)
    trials: dict[int, list[Trial]] = {cycles: [] for cycles in CYCLES_A_SUBMISSION}
    for cycles in CYCLES_A_SUBMISSION * rounds:
        trials[cycles].append(_timed(simulation, next(patterns), cycles))
    return trials


def _memory(simulation: Simulation) -> Memory:
    engine, network = simulation.engine, simulation.network
    sizes = {name: count * engine.dtypes[name].itemsize for name, count in engine.counts.items()}
    synapse_bytes = sum(sizes[name] for name in SYNAPSE_BUFFERS)
    return Memory(network.neuron_count, network.synapse_count, sum(sizes.values()) - synapse_bytes, synapse_bytes)


def _sampled_spikes(simulation: Simulation) -> dict[str, list[list[int]]]:
    """Of the last trial, from evenly spaced neurons of each layer."""
    network, spikes, sampled = simulation.network, simulation.spikes(), {}
    for layer in network.layers:
        rows = min(layer.size, max(1, RASTER_ROWS // len(network.layers)))
        units = network.neurons(layer.name).start + np.arange(rows) * layer.size // rows
        sampled[layer.name] = [np.flatnonzero(spikes[:, unit]).tolist() for unit in units]
    return sampled
