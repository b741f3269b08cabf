"""The largest batch that fits into so much memory."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import replace

from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.prediction.predict import Prediction, fits, predict
from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu
from gpuconform.workloads.vram.prediction.trace import Allocation, Event, Release


def largest_batch(job: Job, known: Prediction, gpu: TargetGpu, limit_bytes: int, most: int) -> int:
    """A batch of up to `most` that fits while the next does not, or 0. `known` is the prediction of the job itself.

    Fragmentation varies with the batch, so one close by may go the other way.
    """

    @functools.cache
    def predicted(batch: int) -> Prediction:
        return known if batch == job.batch else predict(replace(job, batch=batch), gpu)

    def fitting(batch: int) -> bool:
        return batch == 0 or (batch <= most and fits(predicted(batch).events, limit_bytes))

    if job.batch == 1 and not fitting(1):
        return 0
    # A batch of 1 has fewer copies than any other.
    few, many = (2, job.batch) if job.batch > 2 else (2, 3)
    scaled = functools.partial(_scaled, few, predicted(few).events, many, predicted(many).events)
    low = high = min(most, _by_requests({few: predicted(few), many: predicted(many)}, limit_bytes))
    if [type(event) for event in predicted(few).events] == [type(event) for event in predicted(many).events]:
        batches = range(1, min(most, 2 * high) + 1)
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
    """A first guess: each phase's peak is nearly a straight line in the batch."""
    (few, small), (many, large) = sorted(predictions.items())
    guesses = []
    for name, phase in small.phases.items():
        room, slope = limit_bytes - phase.peak_bytes, (large.phases[name].peak_bytes - phase.peak_bytes) // (many - few)
        guesses.append(few + room // max(1, slope))
    return max(0, min(guesses))


def _scaled(few: int, small: Sequence[Event], many: int, large: Sequence[Event], batch: int) -> list[Event]:
    """A guess at another batch's events, with every size on a straight line. It costs no run of the model."""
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
