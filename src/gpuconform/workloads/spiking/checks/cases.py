"""Which networks each level takes, and the trial that is timed."""

import functools

import torch

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.measure.timer import Call
from gpuconform.workloads.spiking.backends import engine_on
from gpuconform.workloads.spiking.checks.published import EXPERIMENTS, Experiment
from gpuconform.workloads.spiking.copies import SideBySide, side_by_side
from gpuconform.workloads.spiking.engines import EngineFactory, HostEngine, TorchEngine
from gpuconform.workloads.spiking.lvis import lvis
from gpuconform.workloads.spiking.network import Network, bench, pooled
from gpuconform.workloads.spiking.schedule import submissions
from gpuconform.workloads.spiking.simulation import Simulation

COPIES = 16


def experiments(device: Device, level: Level) -> list[Experiment]:
    return list(EXPERIMENTS)


def compared_networks(device: Device, level: Level) -> list[Network]:
    """List the networks to compare with the CPU. The smoke level has none, as it would wait for the CPU's compiler."""
    networks = [*timed_networks(device, level), pooled(256), lvis(shrink=8)] if level > Level.SMOKE else []
    return networks + ([bench(2025 if device.is_gpu else 1024), lvis()] if level == Level.DEEP else [])


def invariance_networks(device: Device, level: Level) -> list[Network]:
    """List the networks that are run in several ways which must give the same bits."""
    if level == Level.SMOKE:
        return []
    return [pooled(256), lvis(shrink=8), bench(1024)] if level == Level.DEEP else [pooled(72)]


def copied_networks(device: Device, level: Level) -> list[SideBySide]:
    if level == Level.SMOKE:
        return []
    return [side_by_side(one, COPIES) for one in ([bench(100), pooled(72)] if level == Level.DEEP else [bench(25)])]


def oversubscribed_networks(device: Device, level: Level) -> list[Network]:
    """List the networks to `oversubscribe` a GPU with. A CPU has no limit on resident threads."""
    return [lvis(shrink=8)] if device.is_cuda and level == Level.DEEP else []


def oversubscribe(network: Network, device: torch.device) -> SideBySide:
    """Join so many copies of a network that the GPU cannot hold a thread for each neuron at once."""
    properties = torch.cuda.get_device_properties(device)
    resident_threads = properties.multi_processor_count * properties.max_threads_per_multi_processor
    return side_by_side(network, resident_threads // network.neuron_count + 1)


def timed_networks(device: Device, level: Level) -> list[Network]:
    return [bench(1024 if device.is_gpu else 400)]


def reference_engine(device: Device) -> EngineFactory:
    """Choose what a device is compared with: the threaded CPU for a GPU, and a single thread for the CPU."""
    return HostEngine if device.is_gpu else functools.partial(HostEngine, threads=1)


def learning_trial(network: Network, device: Device) -> Call:
    """Return a call that runs a network's first trial, always from the same state: the work depends on the spikes."""
    engine, (launches,) = Simulation(network, engine_on(device), seed=0).engine, submissions(learn=True)
    assert isinstance(engine, TorchEngine)
    engine.write("pattern", network.random_patterns(1, seed=0)[0])
    start = {name: words.clone() for name, words in engine.words.items()}

    def call() -> None:
        for name, words in start.items():
            engine.words[name].copy_(words)
        for launch in launches:
            engine.run(launch)

    return call
