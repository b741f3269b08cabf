"""The graph timer: the device time of warmed-up calls, without launch cost. See docs/methods/timing.md."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from gpuconform.core.outcomes import BusyOrThrottled
from gpuconform.device import nvml
from gpuconform.device.discovery import Device
from gpuconform.device.graphs import capture_stream, kernel_names
from gpuconform.measure.readings import Timing

Call = Callable[[], object]

SAMPLES = 7
SAMPLES_OF_LONG_CALLS = 3
LONG_CALL_US = 50_000
GPU_SAMPLE_US = 500
CPU_SAMPLE_US = 10_000
MAX_ROUNDS = 128
CACHES_TO_CYCLE = 6
MAX_DROPPED = 14


def time_calls(calls: Sequence[Call], device: Device) -> Timing:
    """Time interchangeable calls in rotation. On a GPU they must be capturable in a CUDA graph."""
    if not device.is_cuda:
        return _time_on_host(calls)
    with torch.cuda.device(device.torch):
        try:
            return _time_on_gpu(calls, device)
        finally:
            torch.cuda.empty_cache()


def cold_copies(operand_bytes: int, device: Device) -> int:
    """Count the copies of an operand to rotate through, so that none is still cached when its turn comes."""
    if not device.is_cuda:
        return 1  # The CPU's cases are cut down to sizes at which memory is not the limit.
    cache_bytes: int = torch.cuda.get_device_properties(device.torch).L2_cache_size
    return max(2, math.ceil(CACHES_TO_CYCLE * cache_bytes / operand_bytes))


def sample_unthrottled(sample_us: Callable[[], float], slowdown: Callable[[], str | None], count: int) -> Timing:
    """Take `count` samples with no slowdown just before or after them. Each is followed by a rest of its length."""
    kept: list[float] = []
    dropped, before = 0, slowdown()
    while len(kept) < count:
        elapsed_us = sample_us()
        # Sustained load lowers the clock, so every sample is taken at the same duty cycle of two thirds.
        rested, after = time.perf_counter() + elapsed_us / 1e6, slowdown()
        time.sleep(max(0, rested - time.perf_counter()))
        if not (before or after):
            kept.append(elapsed_us)
        elif (dropped := dropped + 1) > MAX_DROPPED:
            raise BusyOrThrottled(f"the GPU was throttled while it was timed: {after or before}")
        before = after
    return Timing(tuple(kept), dropped)


def _time_on_gpu(calls: Sequence[Call], device: Device) -> Timing:
    stream = capture_stream(device.torch)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Compilation, plans and workspaces happen here, outside the capture.
        first_call_us = _warm_up(calls, torch.cuda.synchronize)
        graph = _capture(calls, 1)
        kernels, round_us = kernel_names(graph), _replay_us(graph)
        time.sleep(round_us / 1e6)
        rounds = min(MAX_ROUNDS, math.ceil(GPU_SAMPLE_US / max(round_us, 1.0)))
        count = SAMPLES if round_us < LONG_CALL_US else SAMPLES_OF_LONG_CALLS
        if rounds > 1:
            graph = _capture(calls, rounds)
            time.sleep(_replay_us(graph) / 1e6)
        replays = sample_unthrottled(lambda: _replay_us(graph), lambda: nvml.slowdown(device.uuid or ""), count)
    samples_us = tuple(replay_us / (rounds * len(calls)) for replay_us in replays.samples_us)
    return replace(replays, samples_us=samples_us, kernels=kernels, first_call_us=first_call_us)


def _warm_up(calls: Sequence[Call], wait: Call) -> float:
    """Make each call once, and return the host's time for the first."""
    start = time.perf_counter()
    calls[0]()
    wait()
    first_call_us = (time.perf_counter() - start) * 1e6
    _run(calls[1:], 1)
    return first_call_us


def _capture(calls: Sequence[Call], rounds: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        _run(calls, rounds)
    graph.instantiate()
    return graph


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The untimed replay keeps the GPU busy while the timed one is launched.
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _time_on_host(calls: Sequence[Call]) -> Timing:
    """Time calls on the CPU. A sample is the best round of a short while, since other work only ever adds time."""

    def sample_us() -> float:
        rounds_us: list[float] = []
        while sum(rounds_us) < CPU_SAMPLE_US:
            start = time.perf_counter()
            _run(calls, 1)
            rounds_us.append((time.perf_counter() - start) * 1e6)
        return min(rounds_us) / len(calls)

    first_call_us = _warm_up(calls, wait=lambda: None)
    return Timing(tuple(sample_us() for _ in range(SAMPLES)), first_call_us=first_call_us)


def _run(calls: Sequence[Call], rounds: int) -> None:
    for _ in range(rounds):
        for call in calls:
            call()
