"""Compares a measurement with its prediction, and its training steps with each other."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import BusyOrThrottled, Inconclusive
from gpuconform.measure.driver_memory import UNREADABLE
from gpuconform.workloads.vram.measurement import JobMeasurement
from gpuconform.workloads.vram.prediction.allocator import by_address, by_age, reserved_by_phase
from gpuconform.workloads.vram.prediction.predict import Prediction
from gpuconform.workloads.vram.program import LIBRARIES, STEPS
from gpuconform.workloads.vram.validation.differences import describe_tensors, difference, held_in

BOUNDARY_TOLERANCE_BYTES = 2**20
PEAK_TOLERANCE, RESERVED_TOLERANCE = 0.005, 0.02


@dataclass(frozen=True)
class MemoryPair:
    """A job's measured and predicted memory.

    On the CPU the two must be equal (`exact`), since its tensors are so small that the tolerances would hide them.
    """

    measured: JobMeasurement
    predicted: Prediction
    exact: bool

    def boundary_errors(self) -> dict[str, int]:
        """Measured minus predicted bytes at each phase's end, without the libraries' workspaces."""
        errors = {
            name: self.measured.phases[name].requested_bytes - phase.requested_bytes
            for name, phase in self.predicted.phases.items()
        }
        return {name: error - errors[LIBRARIES] for name, error in errors.items() if name != LIBRARIES}

    def predicted_reserved(self) -> dict[str, int]:
        """Reserved bytes by phase, under the one of torch's two orders of segments that comes closer.

        In a small job the order is worth several times the bound, and the driver's addresses cannot be foreseen.
        """
        placements = by_address(self.measured.segments), by_age()
        replays = (reserved_by_phase(self.predicted.events, placement) for placement in placements)
        return min(replays, key=lambda reserved: abs(max(reserved.values()) - self.measured.reserved_bytes))

    def difference(self, phase: str, at_peak: bool = False) -> str:
        return difference(*(held_in(run.events, phase, at_peak) for run in (self.measured, self.predicted)))


def boundaries_as_predicted(pair: MemoryPair) -> Finding:
    """Names the first phase that is off, since later ones inherit its error."""
    errors, limit = pair.boundary_errors(), 0 if pair.exact else BOUNDARY_TOLERANCE_BYTES
    share = max(map(abs, errors.values())) / limit if limit else None
    if (phase := next((name for name, error in errors.items() if abs(error) > limit), None)) is None:
        return Finding("phase boundaries", share)
    seen = f"after {phase}, {errors[phase]:+,} bytes against the prediction, with {limit:,} allowed"
    return Finding("phase boundaries", share, f"{seen}; {pair.difference(phase)}")


def peak_as_predicted(pair: MemoryPair) -> Finding:
    """An exact pair must agree in the peak of every phase."""
    measured, predicted = pair.measured.phases, pair.predicted.phases
    if pair.exact:
        phase = max(predicted, key=lambda name: abs(measured[name].peak_bytes - predicted[name].peak_bytes))
        finding = _within("peak", measured[phase].peak_bytes, predicted[phase].peak_bytes, 0)
    else:
        phase = max(predicted, key=lambda name: max(measured[name].peak_bytes, predicted[name].peak_bytes))
        finding = _within("peak", pair.measured.peak_bytes, pair.predicted.peak.requested_bytes, PEAK_TOLERANCE)
    if not finding.failure:
        return finding
    return replace(finding, failure=f"in {phase}, {finding.failure}; {pair.difference(phase, at_peak=True)}")


def reserved_as_predicted(pair: MemoryPair) -> Finding:
    predicted, measured = pair.predicted_reserved(), pair.measured.phases
    max_bytes = max(predicted.values())
    finding = _within("reserved", pair.measured.reserved_bytes, max_bytes, RESERVED_TOLERANCE)
    if not finding.failure:
        return finding
    limit = RESERVED_TOLERANCE * max_bytes
    phase = next(name for name, size in predicted.items() if abs(measured[name].reserved_bytes - size) > limit)
    cause = pair.difference(phase, at_peak=True) or "the same tensors are held at its peak, in other segments"
    return replace(finding, failure=f"{finding.failure}, first in {phase}; {cause}")


def no_growth(measured: JobMeasurement) -> Finding:
    """Every later step ends each phase with what the first warm step did, to the byte."""
    for phase, warm in _later_phases(measured).items():
        if not measured.phases[warm].requested_bytes > 0:
            raise Inconclusive(f"the meter shows nothing held after {warm}, not even the weights")
        if grown := measured.phases[phase].requested_bytes - measured.phases[warm].requested_bytes:
            cause = difference(held_in(measured.events, phase), held_in(measured.events, warm))
            return Finding("growth", failure=f"after {phase}, {grown:+,} bytes against {warm}; {cause}")
    return Finding("growth")


def no_hidden_growth(measured: JobMeasurement) -> Finding:
    for phase, warm in _later_phases(measured).items():
        if (grown := driver_bytes(measured, phase) - driver_bytes(measured, warm)) > 0:
            seen = f"after {phase}, {grown:+,} bytes against {warm}, outside torch's allocator"
            return Finding("hidden growth", failure=seen)
    return Finding("hidden growth")


def eager_is_larger(eager: JobMeasurement, lazy: JobMeasurement) -> Finding:
    if context_bytes(eager) > context_bytes(lazy):
        return Finding("module loading")
    sizes = f"{context_bytes(lazy):,} bytes when lazy, and {context_bytes(eager):,} when eager"
    return Finding("module loading", failure=f"CUDA_MODULE_LOADING saves nothing: the context takes {sizes}")


def with_tensors_named(finding: Finding, pair: MemoryPair, phase: str) -> Finding:
    """Explains a failure against the baseline, which stores no tensors, by the prediction for the installed torch."""
    if not finding.failure:
        return finding
    made = [one for one in held_in(pair.measured.events, phase, at_peak=True) if one.phase == phase]
    cause = (
        pair.difference(phase, at_peak=True)
        or f"as predicted for these libraries, it adds {describe_tensors(made) or 'none'}"
    )
    return replace(finding, failure=f"{finding.failure}; at the peak of {phase}, {cause}")


def driver_bytes(measured: JobMeasurement, phase: str | None = None) -> int:
    """The memory outside torch's allocator: the context, kernels and libraries' own. The default is the last phase."""
    reading = measured.phases[phase or next(reversed(measured.phases))]
    if (outside := _trusted(measured, reading.nvml_bytes) - reading.reserved_bytes) < 0:
        raise BusyOrThrottled("NVML shows less memory in use than torch holds: another process freed some meanwhile")
    return outside


def context_bytes(measured: JobMeasurement) -> int:
    return _trusted(measured, measured.context_bytes)


DRIVER_PARTS: dict[str, Callable[[JobMeasurement], int]] = {"context": context_bytes, "unreserved": driver_bytes}


def _trusted(measured: JobMeasurement, nvml_bytes: int | None) -> int:
    if measured.disturbance:
        raise measured.disturbance
    if nvml_bytes is None:
        raise Inconclusive(UNREADABLE)
    return nvml_bytes


def _later_phases(measured: JobMeasurement) -> dict[str, str]:
    """Maps each phase after the first warm step to the same phase of that step."""
    steps = {name: name.partition(" ") for name in measured.phases}
    later = {name: f"{kind} {STEPS}" for name, (kind, _, step) in steps.items() if step and int(step) > STEPS}
    if not later:
        raise ValueError(f"growth can be judged only over more than {STEPS} steps of training")
    return later


def _within(check: str, measured_bytes: int, predicted_bytes: int, allowed: float) -> Finding:
    error, limit = measured_bytes - predicted_bytes, allowed * predicted_bytes
    share = abs(error) / limit if limit else None
    if abs(error) <= limit:
        return Finding(check, share)
    seen = f"{measured_bytes:,} bytes against a prediction of {predicted_bytes:,} ({error:+,})"
    return Finding(check, share, f"{seen}, with {allowed:.1%} allowed")
