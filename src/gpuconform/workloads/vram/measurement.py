"""Measures a job's memory, phase by phase, by running its program."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gpuconform.core.outcomes import CheckSkipped, Inconclusive
from gpuconform.device.discovery import Device
from gpuconform.device.processes import in_fresh_process_with, portable
from gpuconform.measure.allocations import AllocatorEvent, Segment, release_everything, track_allocations
from gpuconform.measure.driver_memory import DriverMemory, OtherProcesses
from gpuconform.workloads.vram import measuring_variables
from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.prediction.trace import Allocation, Event, Release
from gpuconform.workloads.vram.program import STEPS, JobProgram


@dataclass(frozen=True)
class MeasuredPhase:
    """The measured counterpart of a predicted `Phase`. `nvml_bytes` is all that the process holds, with its context."""

    requested_bytes: int
    peak_bytes: int
    reserved_bytes: int
    nvml_bytes: int | None

    def __post_init__(self) -> None:
        # A NaN would drop out of every maximum, and exceed no bound.
        if not all(size is None or math.isfinite(size) for size in astuple(self)):
            raise Inconclusive(f"a meter's reading is not a number of bytes: {self}")


@dataclass(frozen=True)
class JobMeasurement:
    """NVML's figures are None on the CPU, where NVML cannot be read, and after a `disturbance`.

    In `events`, an allocation's `operation` tells all that is known of where it came from.
    """

    phases: dict[str, MeasuredPhase]
    context_bytes: int | None
    events: tuple[Event, ...] = ()
    disturbance: CheckSkipped | None = None
    segments: tuple[Segment, ...] = ()

    @property
    def peak_bytes(self) -> int:
        return max(phase.peak_bytes for phase in self.phases.values())

    @property
    def reserved_bytes(self) -> int:
        return max(phase.reserved_bytes for phase in self.phases.values())


def measure(job: Job, device: Device, steps: int = STEPS, loading: str | None = None) -> JobMeasurement:
    """A GPU is measured in a fresh process, where `loading` sets CUDA_MODULE_LOADING. The model's errors are raised."""
    (result,) = measure_all([job], device, steps, loading)
    if isinstance(result, Exception):
        raise result
    return result


def measure_all(
    jobs: Sequence[Job], device: Device, steps: int = STEPS, loading: str | None = None
) -> list[JobMeasurement | Exception]:
    """Jobs share a fresh process until one leaves something in the allocator. NVML counts earlier ones' kernels."""
    if not device.is_gpu:
        return [_attempt(job, device, steps, lambda: None, None) for job in jobs]
    environment = measuring_variables(loading)
    results: list[JobMeasurement | Exception] = []
    while len(results) < len(jobs):
        others = OtherProcesses(device)
        some = in_fresh_process_with(environment, measure_here, jobs[len(results) :], device, steps)
        was_read = any(isinstance(one, JobMeasurement) and one.context_bytes is not None for one in some)
        reason = others.disturbance(was_read)
        results += [_without_nvml(one, reason) if reason and isinstance(one, JobMeasurement) else one for one in some]
    return results


def measure_here(jobs: Sequence[Job], device: Device, steps: int) -> list[JobMeasurement | Exception]:
    """Measures jobs until one leaves memory allocated. The calling process must have no CUDA context yet."""
    # Without this, a torch after 2.14 takes a workspace for each product. It is read at the first one.
    os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
    driver = DriverMemory(device)
    torch.cuda.set_device(device.torch)
    torch.ones(1, device=device.torch)
    release_everything()
    context_bytes, results = driver.taken_bytes(), []
    for job in jobs:
        results.append(_attempt(job, device, steps, driver.taken_bytes, context_bytes))
        # After a fault of the GPU every call raises.
        with contextlib.suppress(RuntimeError):
            if release_everything():
                continue
        break
    return results


def _attempt(
    job: Job, device: Device, steps: int, nvml_bytes: Callable[[], int | None], context_bytes: int | None
) -> JobMeasurement | Exception:
    phases: dict[str, MeasuredPhase] = {}
    held: dict[int, Allocation] = {}
    events: list[Event] = []
    segments: list[Segment] = []
    try:
        program = JobProgram(job, device.torch)
        with track_allocations(device) as tracker, _requiring_updates(steps if job.trains else 0):
            for name in program.phases(steps):
                snapshot = tracker.snapshot()
                phases[name] = MeasuredPhase(
                    snapshot.requested_bytes, snapshot.peak_bytes, snapshot.reserved_bytes, nvml_bytes()
                )
                events += [*_events(snapshot.changes, held), name]
                segments += snapshot.segments
    except Exception as error:
        return portable(error) if device.is_gpu else error
    return JobMeasurement(phases, context_bytes, tuple(events), segments=tuple(segments))


@contextlib.contextmanager
def _requiring_updates(steps: int) -> Iterator[None]:
    updates: list[None] = []
    with register_optimizer_step_post_hook(lambda *_: updates.append(None)):
        yield
    if len(updates) < steps:
        raise FloatingPointError(
            f"the gradient scaler skipped {steps - len(updates)} of {steps} updates, since gradients were not finite"
        )


def _events(changes: list[AllocatorEvent], held: dict[int, Allocation]) -> Iterator[Event]:
    for key, size_bytes, origin in changes:
        if size_bytes > 0:
            held[key] = Allocation(size_bytes, origin)
            yield held[key]
        elif key in held:
            yield Release(held.pop(key))


def _without_nvml(measurement: JobMeasurement, reason: CheckSkipped) -> JobMeasurement:
    phases = {name: replace(phase, nvml_bytes=None) for name, phase in measurement.phases.items()}
    return replace(measurement, phases=phases, context_bytes=None, disturbance=reason)
