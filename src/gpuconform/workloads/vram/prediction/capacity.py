"""Finds the largest batch and the longest prompt that fit a limit on memory, and the least memory that a job needs."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.prediction.allocator import PAGE_BYTES
from gpuconform.workloads.vram.prediction.predict import Prediction, fits, predict
from gpuconform.workloads.vram.prediction.shape_only import TensorTooLarge
from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu
from gpuconform.workloads.vram.prediction.trace import Allocation, Event, Release
from gpuconform.workloads.vram.program import LOAD

MAX_GUESSES = 8
"""After so many predictions at guessed sizes, a search bisects."""

RESOLUTION = 256
"""A length that cannot be extrapolated, and the least memory, are found to one part in this many."""


def largest_batch(job: Job, known: Prediction, gpu: TargetGpu, limit_bytes: int, max_batch: int) -> int:
    """Returns a batch of up to `max_batch` that fits while the next does not, or 0.

    `known` is the job's own prediction. Fragmentation varies with the batch, so one close by may go the other way.
    """
    return _largest("batch", job, known, gpu, limit_bytes, max_batch)


def longest_prompt(job: Job, known: Prediction, gpu: TargetGpu, limit_bytes: int, max_length: int) -> int:
    return _largest("length", job, known, gpu, limit_bytes, max_length)


def least_bytes(prediction: Prediction, gpu: TargetGpu, limit_bytes: int) -> int:
    """Returns the least memory in which the allocator manages. It is within `limit_bytes` only if the job fits that."""
    low, high = prediction.peak.requested_bytes - 1, prediction.reserved_bytes
    if low < limit_bytes < high:
        low, high = (low, limit_bytes) if fits(prediction.events, limit_bytes, gpu) else (limit_bytes, high)
    while high - low > max(PAGE_BYTES, high // RESOLUTION):
        middle = (low + high) // 2
        low, high = (low, middle) if fits(prediction.events, middle, gpu) else (middle, high)
    return high


def _largest(field: str, job: Job, own: Prediction, gpu: TargetGpu, limit_bytes: int, most: int) -> int:
    """Runs the model at few sizes. A tensor is linear in the batch, and at most quadratic in the length."""
    size, points = getattr(job, field), 2 if field == "batch" else 3
    known = {size: own}
    low, high = (size, most + 1) if fits(own.events, limit_bytes, gpu) else (0, size)
    if own.phases[LOAD].requested_bytes - 8 * job.batch * job.length > limit_bytes:
        return 0
    while high - low > (step := 1 if field == "batch" else 1 + low // RESOLUTION):
        alike = _latest_alike(known, points)
        if len(known) > MAX_GUESSES:
            size = (low + high) // 2
        elif len(alike) > 1:
            sizes = range(low + 1, high)
            size = low + bisect.bisect(sizes, False, key=lambda at: not fits(_scaled(alike, at), limit_bytes, gpu))
        else:
            size = _by_requests(known, limit_bytes)
        guess, size = size, min(high - 1, max(low + (1 if size > low else step), size))
        try:
            changes: dict[str, Any] = {field: size}
            known[size] = predict(replace(job, **changes), gpu, one_step=True)
        except TensorTooLarge:
            high = max(low + 1, math.isqrt(size * max(1, low)))
            continue
        fitting = fits(known[size].events, limit_bytes, gpu)
        if len(known) <= MAX_GUESSES and len(alike) > 1 and _sizes(_scaled(alike, size)) == _sizes(known[size].events):
            # The extrapolation is exact here, so it is trusted for the next size too.
            if fitting and size == guess:
                return int(size)
            if not fitting and guess == low:
                return int(low)
        low, high = (size, high) if fitting else (low, size)
    return int(low)


def _latest_alike(known: dict[int, Prediction], count: int) -> dict[int, Sequence[Event]]:
    """Picks predictions that run the same operations as the last. A batch of 1, for one, makes fewer copies."""
    kinds = {size: list(map(type, one.events)) for size, one in known.items()}
    alike = [size for size in known if kinds[size] == kinds[next(reversed(known))]]
    return {size: known[size].events for size in alike[-count:]}


def _by_requests(known: dict[int, Prediction], limit_bytes: int) -> int:
    """Guesses from the phases' peaks, as if they were linear. A lone prediction grows from its weights."""
    *earlier, (size, last) = known.items()
    guesses = []
    for name, phase in last.phases.items():
        other, other_bytes = 0, min(phase.peak_bytes, last.phases[LOAD].requested_bytes)
        if earlier:
            other, other_bytes = earlier[-1][0], earlier[-1][1].phases[name].peak_bytes
        slope = (phase.peak_bytes - other_bytes) // (size - other)
        guesses.append(size + (limit_bytes - phase.peak_bytes) // max(1, slope))
    return min(guesses)


def _scaled(known: dict[int, Sequence[Event]], size: int) -> list[Event]:
    """Guesses another size's events by a polynomial through each allocation, which costs no run of the model."""
    weights = [math.prod(Fraction(size - other, one - other) for other in known if other != one) for one in known]

    @functools.cache
    def scaled_bytes(*sizes: int) -> int:
        return max(1, int(sum(weight * one for weight, one in zip(weights, sizes, strict=True))))

    resized: dict[Allocation, Allocation] = {}
    events: list[Event] = []
    same: Any
    for same in zip(*known.values(), strict=True):
        if isinstance(first := same[0], Allocation):
            size_bytes = scaled_bytes(*[one.size_bytes for one in same])
            resized[first] = (
                first if size_bytes == first.size_bytes else Allocation(size_bytes, "", stream=first.stream)
            )
            events.append(resized[first])
        elif isinstance(first, Release):
            allocation = resized[first.allocation]
            events.append(first if allocation is first.allocation else Release(allocation))
    return events


def _sizes(events: Sequence[Event]) -> list[int]:
    return [event.size_bytes for event in events if isinstance(event, Allocation)]
