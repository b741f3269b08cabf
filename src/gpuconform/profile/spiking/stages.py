"""Timing a trial launch by launch. Such a trial leaves out the host's slow adaptation."""

import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch

from gpuconform.device.discovery import Device, adapter_of
from gpuconform.profile.spiking.figures import Breakdown
from gpuconform.workloads.spiking.backends import engine_on
from gpuconform.workloads.spiking.engines import CudaEngine, Engine, EngineFactory
from gpuconform.workloads.spiking.network import Pattern
from gpuconform.workloads.spiking.schedule import submissions, trial_steps
from gpuconform.workloads.spiking.simulation import Simulation
from gpuconform.workloads.spiking.translate.cuda import kernel_name

Readings = list[tuple[str, float]]
"""Launches that were seen, and the seconds of each."""


@runtime_checkable
class _Stamped(Protocol):
    """Vulkan's engine, which cannot be imported where wgpu is missing."""

    def seconds_of(self, launches: Sequence[str]) -> list[float]: ...


def stages_apart(simulation: Simulation, pattern: Pattern) -> Breakdown:
    """On the host's clock, so every time includes a submission and a wait."""
    found = _breakdown(simulation, pattern, _stages(), _on_host_clock)
    assert found is not None
    return found


def engine_with_a_clock(device: Device) -> EngineFactory:
    """Where the device has one. Trials run as they do on its plain engine."""
    if device.kind == "vulkan":
        from gpuconform.profile.spiking.timestamps import FEATURE, StampedEngine

        if FEATURE in (adapter := adapter_of(device)).features:
            return functools.partial(StampedEngine, adapter=adapter)
    return engine_on(device)


def has_device_clock(engine: Engine) -> bool:
    return isinstance(engine, CudaEngine | _Stamped)


def kernel_times(simulation: Simulation, pattern: Pattern) -> list[Breakdown]:
    """The device's own times, for a trial's fused launches and then for its stages. None that is incomplete."""
    (fused,) = submissions(learn=True)
    found = (_breakdown(simulation, pattern, launches, _on_device_clock) for launches in (fused, _stages()))
    return [breakdown for breakdown in found if breakdown]


def _stages() -> list[str]:
    return [step.stage.name for step in trial_steps(learn=True)]


def _breakdown(
    simulation: Simulation,
    pattern: Pattern,
    launches: Sequence[str],
    clock: Callable[[Engine, Sequence[str]], Readings],
) -> Breakdown | None:
    engine, counts = simulation.engine, Counter(launches)
    engine.write("pattern", pattern)
    engine.wait()
    readings = clock(engine, launches)
    if Counter(launch for launch, _ in readings) != counts:
        return None
    seconds: dict[str, float] = defaultdict(float)
    for launch, elapsed in readings:
        seconds[launch] += elapsed
    covers = {launch: engine.program.launches[launch].stages for launch in counts}
    return Breakdown(dict(seconds), dict(counts), covers, rates_hz(simulation), clock is _on_device_clock)


def rates_hz(simulation: Simulation) -> dict[str, float]:
    return {layer: float(rate) for layer, rate in simulation.rates_hz().items()}


def _on_host_clock(engine: Engine, launches: Sequence[str]) -> Readings:
    readings = []
    for launch in launches:
        start = time.perf_counter()
        engine.run(launch)
        engine.wait()
        readings.append((launch, time.perf_counter() - start))
    return readings


def _on_device_clock(engine: Engine, launches: Sequence[str]) -> Readings:
    if isinstance(engine, _Stamped):
        return list(zip(launches, engine.seconds_of(launches), strict=True))
    # A pair of CUDA events would take longer than most of these kernels do.
    return traced(engine, launches, torch.profiler.ProfilerActivity.CUDA)


def traced(engine: Engine, launches: Sequence[str], activity: torch.profiler.ProfilerActivity) -> Readings:
    with torch.profiler.profile(activities=[activity], acc_events=True) as trace:
        for launch in launches:
            engine.run(launch)
        engine.wait()
    names = {kernel_name(launch): launch for launch in launches}
    return [(names[e.name], e.time_range.elapsed_us() / 1e6) for e in trace.events() if e.name in names]
