"""Finds the largest batch that fits a limit on memory."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import replace

from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.prediction.predict import Prediction, fits, predict
from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu
from gpuconform.workloads.vram.prediction.trace import Allocation, Event, Release


def largest_batch(job: Job, known: Prediction, gpu: TargetGpu, limit_bytes: int, max_batch: int) -> int:
    """Returns a batch of up to `max_batch` that fits while the next does not, or 0.

    `known` is the job's own prediction. Fragmentation varies with the batch, so one close by may go the other way.
    """

    @functools.cache
    def predicted(batch: int) -> Prediction:
        return known if batch == job.batch else predict(replace(job, batch=batch), gpu)

    def fitting(batch: int) -> bool:
        return batch == 0 or (batch <= max_batch and fits(predicted(batch).events, limit_bytes))

    if job.batch == 1 and not fitting(1):
        return 0
    # A batch of 1 has fewer copies than any other.
    few, many = (2, job.batch) if job.batch > 2 else (2, 3)
    scaled = functools.partial(_scaled, few, predicted(few).events, many, predicted(many).events)
    low = high = min(max_batch, _by_requests({few: predicted(few), many: predicted(many)}, limit_bytes))
    if [type(event) for event in predicted(few).events] == [type(event) for event in predicted(many).events]:
        batches = range(1, min(max_batch, 2 * high) + 1)
        low = high = bisect.bisect(batches, False, key=lambda batch: not fits(scaled(batch), limit_bytes))
    step = 1
    while not fitting(low):
        low, high, step = max(0, low - step), low, 2 * step
    step = 1
    while fitting(high):
        low, high, step = high, high + step, 2 * step
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fitting(middle) else (low, middle)
    return low


def _by_requests(predictions: dict[int, Prediction], limit_bytes: int) -> int:
    """Makes a first guess from the phases' peaks, which are nearly linear in the batch."""
    (few, small), (many, large) = sorted(predictions.items())
    guesses = []
    for name, phase in small.phases.items():
        slope = (large.phases[name].peak_bytes - phase.peak_bytes) // (many - few)
        guesses.append(few + (limit_bytes - phase.peak_bytes) // max(1, slope))
    return max(0, min(guesses))


def _scaled(few: int, small: Sequence[Event], many: int, large: Sequence[Event], batch: int) -> list[Event]:
    """Guesses another batch's events by extrapolating each size linearly, which costs no run of the model."""
    resized: dict[Allocation, Allocation] = {}
    events: list[Event] = []
    for one, other in zip(small, large, strict=True):
        if isinstance(one, Allocation) and isinstance(other, Allocation):
            size = one.size_bytes + (other.size_bytes - one.size_bytes) * (batch - few) // (many - few)
            resized[one] = Allocation(max(1, size), one.operation)
            events.append(resized[one])
        elif isinstance(one, Release):
            events.append(Release(resized[one.allocation]))
    return events
