"""What runs in each rank's process: joining the others, and making and checking one exchange."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from gpuconform.device.ranks import begin_step
from gpuconform.workloads.collectives.cases import Operation
from gpuconform.workloads.collectives.words import UNWRITTEN, Exchange

CHUNK_WORDS = 2**22
"""Data is made and checked in chunks, so that a rank needs little memory beside its two buffers."""

WORDS_CHECKED_ON_HOST = 64

LIBRARY_TIMEOUT = timedelta(hours=1)
"""The suite's own limits come long before this. A rank that gave up on another would look like the one at fault."""

_device = torch.device("cpu")


@dataclass(frozen=True)
class WrongWords:
    """The number of wrong words in a buffer, and the first of them."""

    count: int
    index: int
    got: int
    expected: int


@dataclass(frozen=True)
class RankResult:
    """`time_us` is the mean of all calls but the first. `input` is wrong if it changed in the rank's own memory."""

    time_us: float
    output: WrongWords | None
    input: WrongWords | None


def join(rank: int, count: int, store_path: str, on_gpus: bool) -> None:
    global _device
    begin_step("opening its device")
    if on_gpus:
        _device = torch.device("cuda", rank)
        torch.cuda.set_device(_device)
        torch.zeros(1, device=_device).item()
    begin_step("joining the others")
    # With a device, NCCL connects now. A copy between two ranks could otherwise not be the first call.
    dist.init_process_group(
        "nccl" if on_gpus else "gloo",
        store=dist.FileStore(store_path, count),  # type: ignore[attr-defined]
        rank=rank,
        world_size=count,
        timeout=LIBRARY_TIMEOUT,
        device_id=_device if on_gpus else None,
    )


def take_part(rank: int, exchange: Exchange) -> RankResult:
    begin_step("filling its buffers")
    sends, receives = (rank == end for end in exchange.pair or (rank, rank))
    inputs, outputs = exchange.lengths
    source = torch.empty(inputs * sends, dtype=torch.int32, device=_device)
    for chunk, indexes in _chunks(source):
        chunk.copy_(exchange.sent(rank, indexes))
    in_place = exchange.operation is Operation.ALL_REDUCE
    target = source if in_place else torch.full((outputs * receives,), UNWRITTEN, dtype=torch.int32, device=_device)
    _wait_for_device()

    # The first call brings the ranks into step, and is not timed.
    _call(exchange, rank, source, target)
    elapsed_us = _start_clock()
    for _ in range(exchange.calls - 1):
        _call(exchange, rank, source, target)
    time_us = elapsed_us() / max(1, exchange.calls - 1)

    begin_step("checking its buffers")
    wrong_input = None if in_place else _wrong_words(source, partial(exchange.sent, rank))
    return RankResult(time_us, _wrong_words(target, partial(exchange.expected, rank)), wrong_input)


def issue(exchange: Exchange, rank: int, source: Tensor, target: Tensor) -> list[dist.Work]:
    """Start the operation, and return without waiting for the other ranks."""
    reduction = dist.ReduceOp.SUM if exchange.soloist is None else dist.ReduceOp.MAX
    match exchange.operation:
        case Operation.ALL_REDUCE:
            return [dist.all_reduce(target, reduction, async_op=True)]
        case Operation.ALL_GATHER:
            # Later releases of torch rename this function and the next, and deprecate the old names.
            gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            return [gather(target, source, async_op=True)]
        case Operation.REDUCE_SCATTER:
            scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
            return [scatter(target, source, reduction, async_op=True)]
        case Operation.ALL_TO_ALL:
            return [dist.all_to_all_single(target, source, async_op=True)]
    assert exchange.pair is not None
    sender, receiver = exchange.pair
    # As a batch, a copy uses the group's own NCCL communicator, and not a new one for each pair.
    halves = [dist.P2POp(dist.isend, source, receiver)] if rank == sender else []
    halves += [dist.P2POp(dist.irecv, target, sender)] if rank == receiver else []
    return dist.batch_isend_irecv(halves)


def _call(exchange: Exchange, rank: int, source: Tensor, target: Tensor) -> None:
    begin_step("starting the operation")
    started = issue(exchange, rank, source, target)
    begin_step("waiting for the operation")
    # With NCCL only the stream waits, so calls follow each other on the GPU without a gap.
    for work in started:
        work.wait()


def _start_clock() -> Callable[[], float]:
    """Return a function that waits for the device, and gives the microseconds of the work since now."""
    if _device.type == "cpu":
        began = time.perf_counter()
        return lambda: (time.perf_counter() - began) * 1e6
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()

    def elapsed_us() -> float:
        end.record()
        _wait_for_device()
        return float(start.elapsed_time(end)) * 1e3

    return elapsed_us


def _wait_for_device() -> None:
    if _device.type == "cuda":
        torch.cuda.synchronize()


def _chunks(buffer: Tensor, first: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the buffer's chunks, each with its indexes, which count from `first`."""
    for start in range(0, len(buffer), CHUNK_WORDS):
        chunk = buffer[start : start + CHUNK_WORDS]
        yield chunk, torch.arange(first + start, first + start + len(chunk), dtype=torch.int32, device=buffer.device)


def _wrong_words(buffer: Tensor, expected: Callable[[Tensor], Tensor]) -> WrongWords | None:
    """Compare every word on its device. The host checks the last few too, so that no GPU is its own only judge."""
    tail = buffer[-WORDS_CHECKED_ON_HOST:]
    return _compare(buffer, 0, expected) or _compare(tail.cpu(), len(buffer) - len(tail), expected)


def _compare(buffer: Tensor, first: int, expected: Callable[[Tensor], Tensor]) -> WrongWords | None:
    count, example = 0, None
    for chunk, indexes in _chunks(buffer, first):
        wrong = chunk != (wanted := expected(indexes))
        if (count := count + int(wrong.count_nonzero())) and example is None:
            at = int(wrong.byte().argmax())
            example = int(indexes[at]), int(chunk[at]), int(wanted[at])
    return WrongWords(count, *example) if example else None
