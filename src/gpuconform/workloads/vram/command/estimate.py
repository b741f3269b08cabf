"""The estimate that `gpuconform vram` makes of a job. The fields of these records are those of its JSON."""

from dataclasses import dataclass, replace
from typing import Any

from gpuconform.core.outcomes import BusyOrThrottled, ExitCode, FatalError, escaped
from gpuconform.device.discovery import Device
from gpuconform.workloads.vram.command.architecture import MAX_CPU_S, CpuTimeExceeded, time_limit
from gpuconform.workloads.vram.command.card import MIB, Card, free_bytes
from gpuconform.workloads.vram.command.formula_comparison import FormulaComparison, compare_formulas
from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.measurement import measure
from gpuconform.workloads.vram.prediction.capacity import largest_batch
from gpuconform.workloads.vram.prediction.predict import Prediction, fits
from gpuconform.workloads.vram.prediction.shape_only import Unpredictable
from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu
from gpuconform.workloads.vram.prediction.trace import Allocation


@dataclass(frozen=True)
class PhaseBytes:
    """The memory at a phase's end, and the most that was requested during it. The last two are None on the CPU."""

    requested_bytes: int
    peak_bytes: int
    reserved_bytes: int | None
    nvml_bytes: int | None


@dataclass(frozen=True)
class PhaseEstimate:
    name: str
    predicted: PhaseBytes
    bytes_by_role: dict[str, int]
    measured: PhaseBytes | None = None


@dataclass(frozen=True)
class PeakEstimate:
    requested_bytes: int
    phase: str
    tensor: str
    tensor_bytes: int
    bytes_by_role: dict[str, int]


@dataclass(frozen=True)
class BatchFit:
    """Whether the job fits a card, and the largest batch that does.

    The search goes no further than `most_batch`. If it gives up, `unknown_because` says why.
    """

    card: Card
    fits: bool
    most_batch: int
    largest_batch: int | None
    unknown_because: str | None = None


@dataclass(frozen=True)
class Estimate:
    """`outside_bytes` is an H100's context and libraries. What has no meaning on the CPU is None there."""

    job: dict[str, Any]
    parameters: int
    predicted_for: str
    notes: tuple[str, ...]
    phases: list[PhaseEstimate]
    peak: PeakEstimate
    reserved_bytes: int | None
    outside_bytes: int | None
    nvml_bytes: int | None
    formulas: FormulaComparison | None
    fit: BatchFit | None = None
    measured_context_bytes: int | None = None


def estimate_of(
    job: Job, prediction: Prediction, parameters: int, target: str, notes: tuple[str, ...], outside_bytes: int | None
) -> Estimate:
    """`outside_bytes` is None for an estimate on the CPU."""

    def reserved_and_nvml(reserved_bytes: int) -> tuple[int | None, int | None]:
        return (None, None) if outside_bytes is None else (reserved_bytes, reserved_bytes + outside_bytes)

    def by_role(held: tuple[Allocation, ...]) -> dict[str, int]:
        return {role.value: size for role, size in prediction.by_role(held).items()}

    phases = [
        PhaseEstimate(
            name, PhaseBytes(p.requested_bytes, p.peak_bytes, *reserved_and_nvml(p.reserved_bytes)), by_role(p.held)
        )
        for name, p in prediction.phases.items()
    ]
    peak, (reserved, nvml) = prediction.peak, reserved_and_nvml(prediction.reserved_bytes)
    return Estimate(
        job={"model": job.model, "model_type": job.settings["model_type"], "batch": job.batch, "length": job.length}
        | {"dtype": job.precision.value, "optimizer": job.optimizer.value, "attention": job.attention.value},
        parameters=parameters,
        predicted_for=target,
        notes=notes,
        phases=phases,
        peak=PeakEstimate(peak.requested_bytes, peak.phase, str(peak.cause), peak.cause.size_bytes, by_role(peak.held)),
        reserved_bytes=reserved,
        outside_bytes=outside_bytes,
        nvml_bytes=nvml,
        formulas=compare_formulas(job, prediction),
    )


def with_measurement(estimate: Estimate, job: Job, prediction: Prediction, device: Device) -> Estimate:
    """Runs the job and adds its readings to the estimate. A job that is predicted not to fit is refused."""
    free, needed = free_bytes(device), estimate.nvml_bytes or estimate.peak.requested_bytes
    if free is not None and not fits(prediction.events, free - (estimate.outside_bytes or 0)):
        figures = (
            f"the job is predicted to take {needed / MIB:,.0f} MiB, and {device.id} has {free / MIB:,.0f} MiB free"
        )
        raise FatalError(
            f"nothing was measured: {figures}; make it smaller, or drop --measure", ExitCode.NOTHING_CHECKED
        )
    try:
        measurement = measure(job, device)
    except (FatalError, BusyOrThrottled):
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise FatalError(
            escaped(f"nothing was measured: the job failed with {reason}"), ExitCode.NOTHING_CHECKED
        ) from error
    phases = []
    for phase in estimate.phases:
        read = measurement.phases[phase.name]
        reserved = read.reserved_bytes if device.is_cuda else None
        phases.append(
            replace(phase, measured=PhaseBytes(read.requested_bytes, read.peak_bytes, reserved, read.nvml_bytes))
        )
    disturbed = (f"NVML's readings are left out: {measurement.disturbance}.",) if measurement.disturbance else ()
    notes = (*estimate.notes, *disturbed)
    return replace(estimate, phases=phases, notes=notes, measured_context_bytes=measurement.context_bytes)


def batch_fit_of(
    job: Job, prediction: Prediction, gpu: TargetGpu, card: Card, outside_bytes: int, max_batch: int
) -> BatchFit:
    """A batch that cannot be predicted ends only the search: the job's own prediction still stands."""
    limit_bytes = card.total_bytes - outside_bytes
    known = card, fits(prediction.events, limit_bytes), max_batch
    try:
        with time_limit():
            return BatchFit(*known, largest_batch(job, prediction, gpu, limit_bytes, max_batch))
    except CpuTimeExceeded:
        return BatchFit(*known, None, f"the search took more than the limit of {MAX_CPU_S} s of CPU time")
    except Unpredictable as error:
        return BatchFit(*known, None, f"at another batch {error}")
