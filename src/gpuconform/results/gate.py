"""Holding one test's measurement against its baseline."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from gpuconform.device.discovery import Device
from gpuconform.measure import readings
from gpuconform.measure.readings import ALLOCATOR, NVML, Timing
from gpuconform.numerics.finding import Finding
from gpuconform.outcomes import Inconclusive, NoBaseline, NotApplicable, Unfit
from gpuconform.results.baseline import Entry
from gpuconform.results.record import Comparison, Measurement, Unit

MIB = 2**20

LATENCY_FLOOR = 0.12
"""Healthy cards of one model differ by up to 5% on a fixed kernel, and by up to 11% through cuDNN."""

MEMORY_FLOOR_BYTES = {ALLOCATOR: MIB, NVML: 20 * MIB}
"""Requested bytes repeat exactly. NVML moves by whole segments, which for mid-sized tensors are 20 MiB."""

TIMING_ATTEMPTS = 3
DIRECTIONS: dict[Unit, tuple[Comparison, Comparison]] = {"us": ("faster", "slower"), "bytes": ("smaller", "larger")}


def figure(value: float, unit: Unit) -> str:
    return f"{value:,.2f} µs" if unit == "us" else f"{value / MIB:,.2f} MiB"


class Gate:
    """`remedy` is the command that records this test. While `recording`, nothing is compared."""

    def __init__(
        self, workload: str, case: str, device: Device, entries: Mapping[str, Entry], remedy: str, recording: bool
    ) -> None:
        self.measurement: Measurement | None = None
        self._workload, self._case, self._device = workload, case, device
        self._entries, self._remedy, self._recording = entries, remedy, recording

    def latency(self, case: object, measure: Callable[[], Timing], built_in: bool = True) -> Finding:
        """`case` is all that the time depends on. `measure` sets the work up anew each time that it is called."""
        key, case_hash = self._key("latency"), _hash((case, readings.TIMING_METHOD))
        self._require_baseline_wanted(key, built_in)
        for _ in range(TIMING_ATTEMPTS):
            timing = measure()
            median_us = timing.median_us if all(sample > 0 for sample in timing.samples_us) else math.nan
            floor_us = LATENCY_FLOOR * median_us
            finding = self._judge(Measurement(key, case_hash, "us", median_us, floor_us, timing.samples_us))
            if finding.failure is None and not (self._recording and timing.slowdown):
                return finding
            if math.isnan(median_us):
                return finding
        if timing.slowdown:
            self._mark("inconclusive")
            raise Unfit(f"the GPU was throttled while it was timed: {timing.slowdown}")
        limit_us = self._entries[key].value + self._entries[key].tolerance
        if min(timing.samples_us) <= limit_us:
            self._mark("inconclusive")
            raise Inconclusive(
                f"too noisy: samples from {figure(min(timing.samples_us), 'us')} to "
                f"{figure(max(timing.samples_us), 'us')} lie on both sides of the limit, {figure(limit_us, 'us')}"
            )
        return replace(finding, failure=f"{finding.failure}; so it was in {TIMING_ATTEMPTS} measurements in a row")

    def memory(self, case: object, measured_bytes: int, meter: str) -> Finding:
        key = self._key("memory")
        self.measurement = Measurement(key, _hash(case), "bytes", measured_bytes, MEMORY_FLOOR_BYTES[meter])
        self._require_baseline_wanted(key, built_in=True)
        return self._judge(self.measurement)

    def _key(self, quantity: str) -> str:
        return f"{self._workload}/{quantity}/{self._case}"

    def _require_baseline_wanted(self, key: str, built_in: bool) -> None:
        if not (self._recording or key in self._entries or (self._device.is_gpu and built_in)):
            whose = "a user's subject is" if self._device.is_gpu else "time and memory on the CPU are"
            raise NotApplicable(f"{whose} gated only once a baseline has been recorded")

    def _judge(self, measurement: Measurement) -> Finding:
        self.measurement, unit = measurement, measurement.unit
        if not math.isfinite(measurement.value):
            return Finding("baseline", failure=f"the measurement is not a usable number: {measurement.samples}")
        if self._recording:
            return Finding("measured")
        entry = self._entries.get(measurement.key)
        if entry is None or (entry.case_hash, entry.unit) != (measurement.case_hash, unit):
            problem = "no baseline" if entry is None else "the baseline is of a case that has since changed"
            raise NoBaseline(f"{problem} for {self._device.hardware}; record it with: {self._remedy}")

        change = measurement.value - entry.value
        better, worse = DIRECTIONS[unit]
        self.measurement = replace(measurement, baseline=entry.value, tolerance=entry.tolerance)
        if change <= entry.tolerance:
            self._mark(better if change < -entry.tolerance else "same")
            return Finding("baseline")
        self._mark(worse)
        percent = f" ({change / entry.value:+.1%})" if entry.value else ""
        return Finding(
            "baseline",
            failure=f"{worse}: {figure(measurement.value, unit)} against a baseline of {figure(entry.value, unit)}"
            f"{percent}, with a tolerance of {figure(entry.tolerance, unit)}",
        )

    def _mark(self, comparison: Comparison) -> None:
        assert self.measurement is not None
        self.measurement = replace(self.measurement, comparison=comparison)


def _hash(case: object) -> str:
    return hashlib.sha256(repr(case).encode()).hexdigest()[:12]
