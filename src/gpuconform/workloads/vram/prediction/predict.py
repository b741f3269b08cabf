"""Predicts a job's memory, phase by phase, from a recording of its program."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import torch

from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.prediction.allocator import CachingAllocator, placement_for
from gpuconform.workloads.vram.prediction.loops import LoopCutter
from gpuconform.workloads.vram.prediction.recorder import AllocationRecorder
from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu
from gpuconform.workloads.vram.prediction.trace import GATHERED, Allocation, Event, Release
from gpuconform.workloads.vram.program import (
    BACKWARD,
    DECODE,
    FORWARD,
    LIBRARIES,
    LOAD,
    PREFILL,
    STEPS,
    UPDATE,
    JobProgram,
)
from gpuconform.workloads.vram.techniques.generation import CacheLayout

COMPUTED_ELEMENTS = 2**16
"""Tensors of up to this many elements, plus twice the job's tokens, are really computed.

That covers positions, rotary frequencies and whatever else a model branches on.
"""

IN_A_LAYER = re.compile(r"\.\d+(\.|$)")


class Role(StrEnum):
    """What a tensor is for, which follows from the phase that makes it and from whether it outlives that."""

    WORKSPACES = "library workspaces"
    WEIGHTS = "weights and tokens"
    STATE = "optimizer state"
    GRADIENTS = "gradients"
    WEIGHT_COPIES = "autocast copies of weights"
    ACTIVATIONS = "activations"
    GATHERED = "gathered weights"
    CACHE = "KV cache"
    OUTPUTS = "logits"
    TEMPORARIES = "temporaries"


@dataclass(frozen=True)
class Phase:
    """The memory at a phase's end, and the most that was requested during it. Reserved memory only grows."""

    name: str
    requested_bytes: int
    peak_bytes: int
    reserved_bytes: int
    held: tuple[Allocation, ...]


@dataclass(frozen=True)
class PredictedPeak:
    """The first moment at which the most is requested: in `phase`, on allocating `cause`."""

    requested_bytes: int
    phase: str
    cause: Allocation
    held: tuple[Allocation, ...]


@dataclass(frozen=True)
class Prediction:
    events: tuple[Event, ...]
    roles: dict[Allocation, Role]
    phases: dict[str, Phase]
    peak: PredictedPeak
    gpu: TargetGpu | None
    cache: CacheLayout | None = None

    @property
    def reserved_bytes(self) -> int:
        return max(phase.reserved_bytes for phase in self.phases.values())

    def by_role(self, held: Sequence[Allocation]) -> dict[Role, int]:
        sizes = Counter[Role]()
        for allocation in held:
            sizes[self.roles[allocation]] += allocation.size_bytes
        return {role: sizes[role] for role in Role if sizes[role]}


def predict(job: Job, gpu: TargetGpu | None, one_step: bool = False) -> Prediction:
    """`gpu` is None for the CPU, where reserved memory has no meaning. Raises Unpredictable, or the model's error.

    With `one_step`, training takes half the time: the sizes of its second step are copied from the first.
    """
    recorder = AllocationRecorder(gpu, COMPUTED_ELEMENTS + 2 * job.batch * (job.length + job.new_tokens))
    program = JobProgram(job, torch.device("cpu"), abridging=recorder.without_temporaries)
    loops = LoopCutter(recorder.events)
    with recorder.recording(), loops.applied_to(type(program.model)):
        for phase in program.phases(1 if one_step else STEPS):
            recorder.events.append(phase)
            length = len(recorder.events)
    events = list(loops.completed(recorder.events[:length]))
    events += _second_step(events[events.index(LOAD) + 1 :]) if one_step and job.trains else ()
    return replace(replay(tuple(events), gpu), cache=program.cache_layout)


def replay(events: tuple[Event, ...], gpu: TargetGpu | None = None) -> Prediction:
    allocator, phases = CachingAllocator(placement=placement_for(gpu)), {}
    roles: dict[Allocation, Role] = {}
    held: dict[Allocation, None] = {}
    made: list[Allocation] = []
    peak_bytes, highest_bytes, highest_at = 0, 0, 0
    for position, event in enumerate(events):
        if isinstance(event, Allocation):
            allocator.allocate(event)
            held[event] = None
            made.append(event)
            peak_bytes = max(peak_bytes, allocator.requested_bytes)
            if peak_bytes > highest_bytes:
                highest_bytes, highest_at = peak_bytes, position
        elif isinstance(event, Release):
            allocator.release(event.allocation)
            del held[event.allocation]
        else:
            phases[event] = Phase(event, allocator.requested_bytes, peak_bytes, allocator.reserved_bytes, tuple(held))
            roles |= {allocation: _role(allocation, event, kept=allocation in held) for allocation in made}
            if event == DECODE:
                roles |= dict.fromkeys(
                    _outgrown_caches(made, [one for one in held if roles[one] is Role.CACHE]), Role.CACHE
                )
            made, peak_bytes = [], allocator.requested_bytes
    return Prediction(events, roles, phases, _peak(events, highest_at, highest_bytes), gpu)


def fits(events: Sequence[Event], limit_bytes: int, gpu: TargetGpu | None = None) -> bool:
    """Whether the events run within the limit. That can be below what the allocator reserves when it has no limit."""
    allocator = CachingAllocator(limit_bytes, placement_for(gpu))
    try:
        for event in events:
            allocator.apply(event)
    except MemoryError:
        return False
    return True


def _second_step(first: list[Event]) -> list[Event]:
    """Repeats a step's sizes, without what it made for good, such as the optimizer's state."""
    released = {event.allocation for event in first if isinstance(event, Release)}
    copies = {one: Allocation(one.size_bytes, one.operation, stream=one.stream) for one in released.intersection(first)}
    second: list[Event] = []
    for event in first:
        if isinstance(event, str):
            second.append(event.replace("1", "2"))
        elif again := copies.get(event if isinstance(event, Allocation) else event.allocation):
            second.append(again if isinstance(event, Allocation) else Release(again))
    return second


def _peak(events: tuple[Event, ...], position: int, requested_bytes: int) -> PredictedPeak:
    before = events[: position + 1]
    released = {event.allocation for event in before if isinstance(event, Release)}
    held = tuple(event for event in before if isinstance(event, Allocation) and event not in released)
    # A kernel's last results may be scalars, which would explain nothing.
    cause = next((one for one in reversed(held) if one.shape or not one.dtype), held[-1])
    return PredictedPeak(requested_bytes, next(one for one in events[position:] if isinstance(one, str)), cause, held)


def _role(allocation: Allocation, phase: str, kept: bool) -> Role:
    if allocation.of_weights:
        return Role.WEIGHT_COPIES
    if allocation.operation == GATHERED:
        return Role.GATHERED
    if not kept:
        return Role.TEMPORARIES
    if phase not in (FORWARD, PREFILL, DECODE):
        return _ROLE_BY_PHASE[phase.split()[0]]
    if IN_A_LAYER.search(allocation.module):
        return Role.CACHE
    return Role.OUTPUTS if phase == FORWARD else Role.WEIGHTS


def _outgrown_caches(made: list[Allocation], cache: list[Allocation]) -> list[Allocation]:
    """Finds the keys and values of earlier steps, which differ from the last step's only in their number of tokens."""

    def kind(one: Allocation) -> object:
        return one.operation, one.dtype, one.shape[:2], one.shape[3:]

    kinds = set(map(kind, cache))
    return [one for one in made if kind(one) in kinds and len(one.shape) == 4 and one.shape[2] > 1]


_ROLE_BY_PHASE = {
    LIBRARIES: Role.WORKSPACES,
    LOAD: Role.WEIGHTS,
    FORWARD: Role.ACTIVATIONS,
    BACKWARD: Role.GRADIENTS,
    UPDATE: Role.STATE,
}
