"""Timing a trial launch by launch, on the host's clock or the device's. Such a trial has no slow adaptation."""

import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch

from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.discovery import Device, adapter_of
from gpuconform.profile.spiking.figures import Breakdown
from gpuconform.workloads.spiking.backends import engine_on
from gpuconform.workloads.spiking.engines import CudaEngine, Engine, EngineFactory
from gpuconform.workloads.spiking.network import Pattern
from gpuconform.workloads.spiking.schedule import submissions, trial_steps
from gpuconform.workloads.spiking.simulation import Simulation
from gpuconform.workloads.spiking.translate.cuda import kernel_name

Readings = list[tuple[str, float]]
"""Readings pair each launch that was seen with its seconds."""


@runtime_checkable
class _HasTimestamps(Protocol):
    """This stands for TimestampEngine, which cannot be imported where wgpu is missing."""

    def seconds_of(self, launches: Sequence[str]) -> list[float]: ...


def host_stage_times(simulation: Simulation, pattern: Pattern) -> Breakdown:
    """Time each unfused stage on the host's clock, so that every time includes a submission and a wait."""
    found = _breakdown(simulation, pattern, _stages(), _on_host_clock)
    assert found is not None
    return found


def engine_with_a_clock(device: Device) -> EngineFactory:
    """Return the device's engine, with timestamps if it is Vulkan's and has them. They do not slow a trial."""
    if device.kind == "vulkan":
        from gpuconform.profile.spiking.timestamps import FEATURE, TimestampEngine

        if FEATURE in (adapter := adapter_of(device)).features:
            return functools.partial(TimestampEngine, adapter=adapter)
    return engine_on(device)


def kernel_times(simulation: Simulation, pattern: Pattern) -> list[Breakdown]:
    """Time a trial's fused launches and then its stages on the device's clock. An incomplete trace is left out."""
    if not isinstance(simulation.engine, CudaEngine | _HasTimestamps):
        raise NotApplicable("the adapter has no timestamps")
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
    if isinstance(engine, _HasTimestamps):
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
