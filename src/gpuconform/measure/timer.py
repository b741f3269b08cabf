"""The project's one timer: device time of warmed-up calls, without launch cost. See docs/latency.md."""

import functools
import math
import time
from collections.abc import Callable, Sequence

import torch

from gpuconform.device import nvml
from gpuconform.device.discovery import Device
from gpuconform.measure.readings import Timing

Call = Callable[[], object]

SAMPLES = 7
SAMPLES_OF_LONG_CALLS = 3
LONG_CALL_US = 50_000
GPU_SAMPLE_US = 500
CPU_SAMPLE_US = 10_000
MOST_ROUNDS = 128
CACHES_TO_CYCLE = 6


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
    if not device.is_gpu:
        return 1  # The CPU's cases are cut down to sizes at which memory is not the limit.
    cache_bytes: int = torch.cuda.get_device_properties(device.torch).L2_cache_size
    return max(2, math.ceil(CACHES_TO_CYCLE * cache_bytes / operand_bytes))


def _time_on_gpu(calls: Sequence[Call], device: Device) -> Timing:
    stream = _capture_stream(device)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Compilation, plans and workspaces happen here, outside the capture.
        _run(calls, 1)
        graph = _capture(calls, 1)
        round_us = _replay_us(graph)
        rounds = min(MOST_ROUNDS, math.ceil(GPU_SAMPLE_US / max(round_us, 1.0)))
        count = SAMPLES if round_us < LONG_CALL_US else SAMPLES_OF_LONG_CALLS
        if rounds > 1:
            graph = _capture(calls, rounds)
            _replay_us(graph)
        samples = tuple(_replay_us(graph) / (rounds * len(calls)) for _ in range(count))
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
    """A sample is the best round in a short while: other work on the host only ever adds time."""

    def sample_us() -> float:
        rounds_us: list[float] = []
        while sum(rounds_us) < CPU_SAMPLE_US:
            start = time.perf_counter()
            _run(calls, 1)
            rounds_us.append((time.perf_counter() - start) * 1e6)
        return min(rounds_us) / len(calls)

    _run(calls, 1)
    return Timing(tuple(sample_us() for _ in range(SAMPLES)))


def _run(calls: Sequence[Call], rounds: int) -> None:
    for _ in range(rounds):
        for call in calls:
            call()
