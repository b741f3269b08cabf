"""Whether a job fits a card, and how much more would. The fields of these records are those of the command's JSON."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpuconform.core.outcomes import escaped
from gpuconform.workloads.vram.command.architecture import MAX_SEARCH_CPU_S, CpuTimeExceeded, time_limit
from gpuconform.workloads.vram.command.card import Card
from gpuconform.workloads.vram.command.user_config import MAX_MESSAGE_LENGTH
from gpuconform.workloads.vram.job import MAX_BATCH, MAX_LENGTH, MAX_TOKENS, Job
from gpuconform.workloads.vram.prediction.capacity import largest_batch, least_bytes, longest_prompt
from gpuconform.workloads.vram.prediction.predict import Prediction
from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu
from gpuconform.workloads.vram.program import LOAD


@dataclass(frozen=True)
class ServingRoom:
    """What a paged cache could hold in all the memory that the weights and the context leave.

    `tokens` counts every layer's keys and values. `sequences` are as long as the job's, and keep only their windows.
    """

    cache_bytes: int
    tokens: int | None
    sequences: int


@dataclass(frozen=True)
class Fit:
    """`needed_bytes` is the smallest card that runs the job. A context is a prompt and its new tokens.

    The searches go no further than `most_batch` and `most_context`. If one gives up, `unknown_because` says why.
    """

    card: Card
    fits: bool
    needed_bytes: int
    spare_bytes: int
    most_batch: int
    largest_batch: int | None = None
    most_context: int | None = None
    longest_context: int | None = None
    unknown_because: str | None = None
    serving: ServingRoom | None = None


def fit_of(
    job: Job, prediction: Prediction, gpu: TargetGpu, card: Card, outside_bytes: int, positions: int | None
) -> Fit:
    """`positions` is the longest context that the model was made for."""
    limit_bytes = card.total_bytes - outside_bytes
    spare = limit_bytes - least_bytes(prediction, gpu, limit_bytes)
    fit = Fit(card, spare >= 0, card.total_bytes - spare, spare, min(MAX_BATCH, MAX_TOKENS // job.length))
    batch, reason = _searched(lambda: largest_batch(job, prediction, gpu, limit_bytes, fit.most_batch))
    fit = replace(fit, largest_batch=batch, unknown_because=reason)
    if not job.new_tokens:
        return fit
    most = max(job.length, min(MAX_LENGTH, MAX_TOKENS // job.batch, (positions or MAX_LENGTH) - job.new_tokens))
    length, other_reason = _searched(lambda: longest_prompt(job, prediction, gpu, limit_bytes, most))
    return replace(
        fit,
        most_context=most + job.new_tokens,
        longest_context=length and length + job.new_tokens,
        unknown_because=reason or other_reason,
        serving=_serving_room(job, prediction, limit_bytes),
    )


def _searched(search: Callable[[], int]) -> tuple[int | None, str | None]:
    """A size that cannot be predicted ends only the search: the job's own prediction still stands."""
    try:
        with time_limit(MAX_SEARCH_CPU_S):
            return search(), None
    except CpuTimeExceeded:
        return None, f"the search took more than the limit of {MAX_SEARCH_CPU_S} s of CPU time"
    except Exception as error:
        return None, escaped(f"at another size, {' '.join(str(error).split())[:MAX_MESSAGE_LENGTH]}")


def _serving_room(job: Job, prediction: Prediction, limit_bytes: int) -> ServingRoom | None:
    if not (cache := prediction.cache) or not (sequence_bytes := cache.sequence_bytes(job.length + job.new_tokens)):
        return None
    room = max(0, limit_bytes - prediction.phases[LOAD].requested_bytes)
    return ServingRoom(room, room // cache.token_bytes if cache.token_bytes else None, room // sequence_bytes)
