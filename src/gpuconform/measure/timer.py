"""The project's one timer: device time of warmed-up calls, without launch cost. See docs/latency.md."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gpuconform.device import nvml
from gpuconform.device.discovery import Device

Call = Callable[[], object]

METHOD = 1
"""Part of every latency case's hash. Raise it with any change here that moves the figures."""

SAMPLES = 7
GPU_SAMPLE_US = 500
CPU_SAMPLE_US = 10_000
MOST_ROUNDS = 128
CACHES_TO_CYCLE = 6
CPU_CACHE_BYTES = 2**22


@dataclass(frozen=True)
class Timing:
    """Times of one call. `slowdown` names what held the GPU's clocks down meanwhile, if anything did."""

    samples_us: tuple[float, ...]
    slowdown: str | None = None

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)


def time_calls(calls: Sequence[Call], device: Device) -> Timing:
    """Time interchangeable calls in rotation. On a GPU they must be capturable in a CUDA graph."""
    if not device.is_gpu:
        return _time_on_host(calls)
    with torch.cuda.device(device.torch):
        try:
            return _time_on_gpu(calls, device)
        finally:
            torch.cuda.empty_cache()


def cold_copies(operand_bytes: int, device: Device) -> int:
    """How many copies of an operand to rotate through, so that none is still cached when its turn comes."""
    cache_bytes = torch.cuda.get_device_properties(device.torch).L2_cache_size if device.is_gpu else CPU_CACHE_BYTES
    return max(2, math.ceil(CACHES_TO_CYCLE * cache_bytes / operand_bytes))


def _time_on_gpu(calls: Sequence[Call], device: Device) -> Timing:
    stream = _capture_stream(device)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Compilation, plans and workspaces happen here, outside the capture.
        _run(calls, 1)
        graph = _capture(calls, 1)
        rounds = _rounds(_replay_us(graph), GPU_SAMPLE_US)
        if rounds > 1:
            graph = _capture(calls, rounds)
            _replay_us(graph)
        samples = tuple(_replay_us(graph) / (rounds * len(calls)) for _ in range(SAMPLES))
    return Timing(samples, nvml.slowdown(device.uuid) if device.uuid else None)


@functools.cache
def _capture_stream(device: Device) -> torch.cuda.Stream:
    """One stream for all timings, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device.torch)


def _capture(calls: Sequence[Call], rounds: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        _run(calls, rounds)
    return graph


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The untimed replay keeps the GPU busy while the timed one is launched.
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    elapsed_us = start.elapsed_time(end) * 1e3
    # Sustained load lowers the clock, so every sample is taken at the same duty cycle of two thirds.
    time.sleep(elapsed_us / 1e6)
    return float(elapsed_us)


def _time_on_host(calls: Sequence[Call]) -> Timing:
    def elapsed_us(rounds: int) -> float:
        start = time.perf_counter()
        _run(calls, rounds)
        return (time.perf_counter() - start) * 1e6

    _run(calls, 1)
    rounds = _rounds(elapsed_us(1), CPU_SAMPLE_US)
    return Timing(tuple(elapsed_us(rounds) / (rounds * len(calls)) for _ in range(SAMPLES)))


def _rounds(round_us: float, sample_us: float) -> int:
    return min(MOST_ROUNDS, math.ceil(sample_us / max(round_us, 1.0)))


def _run(calls: Sequence[Call], rounds: int) -> None:
    for _ in range(rounds):
        for call in calls:
            call()
