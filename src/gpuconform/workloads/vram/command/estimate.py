"""The estimate that `gpuconform vram` makes of a job. The fields of these records are those of its JSON."""

import json
from dataclasses import dataclass, replace
from typing import Any

from gpuconform.core.outcomes import BusyOrThrottled, ExitCode, FatalError, escaped
from gpuconform.device.discovery import Device
from gpuconform.workloads.vram.command.card import MIB, free_bytes
from gpuconform.workloads.vram.command.description import program_of
from gpuconform.workloads.vram.command.fit import Fit
from gpuconform.workloads.vram.command.formula_comparison import FormulaComparison, compare_formulas
from gpuconform.workloads.vram.job import Job, Optimizer
from gpuconform.workloads.vram.measurement import measure
from gpuconform.workloads.vram.prediction.predict import Prediction, fits
from gpuconform.workloads.vram.prediction.trace import Allocation
from gpuconform.workloads.vram.techniques.formats import format_of
from gpuconform.workloads.vram.techniques.generation import CacheLayout

STAND_INS = "What was measured are stand-ins that hold the same tensors, and not the quantized kernels themselves."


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
class Estimate:
    """`outside_bytes` is an H100's context and libraries. What has no meaning on the CPU is None there."""

    job: dict[str, Any]
    program: str
    parameters: int
    predicted_for: str
    notes: tuple[str, ...]
    phases: list[PhaseEstimate]
    peak: PeakEstimate
    reserved_bytes: int | None
    outside_bytes: int | None
    nvml_bytes: int | None
    formulas: FormulaComparison | None
    kv_cache: CacheLayout | None
    fit: Fit | None = None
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
        | {"dtype": job.precision.value, "optimizer": job.optimizer.value, "attention": job.attention.value}
        | {"new_tokens": job.new_tokens, "checkpointing": job.checkpointing, "lora": job.lora and job.lora.rank}
        | {"quantization": format_of(json.loads(job.quantization)).label if job.quantization else None}
        | {"fsdp": job.fsdp, "tensor_parallel": job.tensor_parallel},
        program=program_of(job),
        parameters=parameters,
        predicted_for=target,
        notes=notes,
        phases=phases,
        peak=PeakEstimate(peak.requested_bytes, peak.phase, str(peak.cause), peak.cause.size_bytes, by_role(peak.held)),
        reserved_bytes=reserved,
        outside_bytes=outside_bytes,
        nvml_bytes=nvml,
        formulas=compare_formulas(job, prediction),
        kv_cache=prediction.cache,
    )


def with_measurement(estimate: Estimate, job: Job, prediction: Prediction, device: Device) -> Estimate:
    """Runs the job and adds its readings to the estimate. A job that is predicted not to fit is refused."""
    free, needed = free_bytes(device), estimate.nvml_bytes or estimate.peak.requested_bytes
    if free is not None and not fits(prediction.events, free - (estimate.outside_bytes or 0), prediction.gpu):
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
    stand_ins = job.quantization or job.optimizer is Optimizer.ADAMW_8BIT
    notes = (*estimate.notes, *disturbed, *[STAND_INS] * bool(stand_ins))
    return replace(estimate, phases=phases, notes=notes, measured_context_bytes=measurement.context_bytes)
