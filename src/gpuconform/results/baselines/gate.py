"""Comparing one test's time or memory with its baseline."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import BusyOrThrottled, CheckSkipped, Inconclusive, NoBaseline, NotApplicable
from gpuconform.device.discovery import Device
from gpuconform.measure import readings
from gpuconform.measure.readings import ALLOCATOR, NVML, Timing
from gpuconform.results.baselines import latency
from gpuconform.results.baselines.lookup import MissingBaseline
from gpuconform.results.baselines.storage import Entry, Expected
from gpuconform.results.formatting import changed_kernels, format_value
from gpuconform.results.record import Measurement, Unit

MIB = 2**20

MEMORY_FLOOR_BYTES = {ALLOCATOR: MIB, NVML: 20 * MIB}
"""The least tolerance of each meter. Requested bytes repeat exactly, but NVML moves by segments such as 20 MiB."""

SPREADS_IN_TOLERANCE = 3

MAX_TIME_TOLERANCE = 0.25
"""The widest usable tolerance, which allows a spread of 7%. The noisiest of an H100's 406 times has 2.2%."""

MAX_MEMORY_TOLERANCE_BYTES = 64 * MIB
"""The widest usable tolerance, which allows a spread of one of NVML's steps. On a quiet card there is none."""

BASELINE, MEASURED, MEASURED_ON_HOST = GATE_CHECKS = "baseline", "measured", "measured on this host"
"""The names of the gate's findings."""

REMEDY = "; record it with: "

ATTEMPTS_IN_PROCESS = 2
"""A slow time is first taken again in this process, which costs far less than a fresh one."""

Measure = Callable[[], Timing]


def ungated_time(key: str, case: object, time_us: float) -> Measurement:
    """Record a time that has no baseline, so that runs and cards can still be compared by it."""
    return Measurement(key, _hash(case), "us", time_us, latency.MODEL_FLOOR * time_us)


class Gate:
    """Judges one test's measurement by its baseline, and keeps it in `measurement`.

    While `recording`, nothing is compared. `remedy` is the command that records this test, and each of `fresh` times it
    in a new process. `tests` is the number of timed tests in the run. `why_missing` says why a key has no entry.
    """

    def __init__(
        self,
        workload: str,
        case: str,
        device: Device,
        expected: Mapping[str, Expected],
        remedy: str,
        recording: bool,
        fresh: Sequence[Measure] = (),
        tests: int = 1,
        why_missing: Callable[[str], MissingBaseline] | None = None,
    ) -> None:
        self.measurement: Measurement | None = None
        self._workload, self._case, self._device = workload, case, device
        self._expected, self._remedy, self._recording = expected, remedy, recording
        self._fresh, self._tests = fresh, tests
        self._why_missing = why_missing or (lambda _: MissingBaseline(f"no baseline for {device.hardware}"))

    def latency(self, case: object, measure: Measure, built_in: bool = True, host_dependent: bool = False) -> Finding:
        """Judge a time. `case` is all that it depends on, and each call of `measure` sets the work up anew.

        A `host_dependent` time, such as that of a transfer, is compared only with what the user measured on this card.
        """
        key, case_hash = self._key("latency"), _hash((case, readings.TIMING_METHOD))
        if self._recording:
            self.measurement = measured = _measurement_of(key, case_hash, [measure()])
            return _failure_if_not_finite(measured) or Finding(MEASURED_ON_HOST if host_dependent else MEASURED)
        expected = self._lookup(key, case_hash, "us", host_dependent)
        if isinstance(expected, MissingBaseline):
            if expected.required:
                self.measurement = measured = _measurement_of(key, case_hash, [measure()])
                if failure := _failure_if_not_finite(measured):
                    return failure
            elif self._device.is_gpu and built_in:
                self.measurement = _measure_if_possible(key, case_hash, measure)
            raise self._without_baseline(key, expected, built_in)

        attempts: list[Timing] = []
        for attempt in (*[measure] * ATTEMPTS_IN_PROCESS, *self._fresh):
            attempts.append(attempt())
            self.measurement = measured = _measurement_of(key, case_hash, attempts)
            if failure := _failure_if_not_finite(measured):
                return failure
            changed = changed_kernels(expected.entry.kernels, measured.kernels)
            measured = replace(
                measured,
                baseline=expected.entry.value,
                tolerance=latency.smallest_change_us(expected, self._tests),
                baseline_kernels=expected.entry.kernels if changed else (),
                pinned=expected.pinned,
            )
            if (outcome := latency.classify(attempts, expected, self._tests)) in ("same", "faster"):
                self.measurement = replace(measured, comparison=outcome)
                return Finding(BASELINE)
            # This stays on record if the next attempt raises.
            self.measurement = replace(measured, comparison="inconclusive")

        seen = f"{_against_baseline(measured)}; in all of {len(attempts)} measurements, {len(measured.fresh)} of them "
        seen += f"in fresh processes; {_likely_cause(measured, expected)}"
        if outcome == "inconclusive":
            raise Inconclusive(f"too noisy to tell: {seen}")
        self.measurement = replace(measured, comparison=outcome)
        return Finding(BASELINE, failure=f"slower: {seen}")

    def memory(self, case: object, measured_bytes: int, meter: str) -> Finding:
        """Judge an amount of memory, which fails only by growing. `case` is all that it depends on."""
        key = self._key("memory")
        self.measurement = measured = Measurement(key, _hash(case), "bytes", measured_bytes, MEMORY_FLOOR_BYTES[meter])
        if failure := _failure_if_not_finite(measured):
            return failure
        if self._recording:
            return Finding(MEASURED)
        expected = self._lookup(key, measured.case_hash, "bytes")
        if isinstance(expected, MissingBaseline):
            raise self._without_baseline(key, expected)
        entry, change = expected.entry, measured_bytes - expected.entry.value
        measured = replace(measured, baseline=entry.value, tolerance=entry.tolerance)
        if change <= entry.tolerance:
            self.measurement = replace(measured, comparison="smaller" if change < -entry.tolerance else "same")
            return Finding(BASELINE)
        self.measurement = replace(measured, comparison="larger")
        return Finding(BASELINE, failure=f"larger: {_against_baseline(measured)}")

    def _key(self, quantity: str) -> str:
        return f"{self._workload}/{quantity}/{self._case}"

    def _lookup(self, key: str, case_hash: str, unit: Unit, host_dependent: bool = False) -> Expected | MissingBaseline:
        found, hardware = self._expected.get(key), self._device.hardware
        if found is None:
            return self._why_missing(key)
        required = not found.source.shipped
        if (found.entry.case_hash, found.entry.unit) != (case_hash, unit):
            return MissingBaseline(f"the baseline is of a case that has since changed for {hardware}", required)
        if host_dependent and (found := found.for_card(self._device)) is None:
            return MissingBaseline("a transfer's time depends on the host, and its baseline was recorded on another")
        if is_too_loose(found.entry):
            return MissingBaseline(f"the baseline for {hardware} is too noisy to gate anything", required)
        return found

    def _without_baseline(self, key: str, missing: MissingBaseline, built_in: bool = True) -> CheckSkipped:
        pinned = key in self._expected and self._expected[key].pinned
        if self.measurement:
            self.measurement = replace(self.measurement, pinned=pinned)
        if missing.required:
            return NoBaseline(f"{missing.reason}{REMEDY}{self._remedy}{' --pin' * pinned}")
        if self._device.is_gpu and built_in:
            return NotApplicable(missing.reason)
        whose = "a user's subject is" if self._device.is_gpu else "time and memory on the CPU are"
        return NotApplicable(f"{whose} gated only once a baseline has been recorded")


def is_too_loose(entry: Entry) -> bool:
    """Whether the entry would let a real regression pass."""
    limit = MAX_TIME_TOLERANCE * entry.value if entry.unit == "us" else MAX_MEMORY_TOLERANCE_BYTES
    return not max(entry.tolerance, SPREADS_IN_TOLERANCE * entry.spread) <= limit


def _failure_if_not_finite(measured: Measurement) -> Finding | None:
    if math.isfinite(measured.value):
        return None
    return Finding(BASELINE, failure=f"the measurement is not a usable number: {measured.samples or measured.value}")


def _measure_if_possible(key: str, case_hash: str, measure: Measure) -> Measurement | None:
    """Take a time on which no verdict rests, so a card that is too hot or too small for it has failed nothing."""
    try:
        measured = _measurement_of(key, case_hash, [measure()])
    except (BusyOrThrottled, Inconclusive):
        return None
    except Exception as error:
        from gpuconform.device import errors

        if errors.is_out_of_memory(error):
            return None
        raise
    return None if _failure_if_not_finite(measured) else measured


def _measurement_of(key: str, case_hash: str, attempts: Sequence[Timing]) -> Measurement:
    last = attempts[-1]
    median_us = last.median_us
    return Measurement(
        key,
        case_hash,
        "us",
        median_us,
        latency.MODEL_FLOOR * median_us,
        last.samples_us,
        kernels=last.kernels,
        first_call_us=attempts[0].first_call_us,
        earlier=tuple(attempt.samples_us for attempt in attempts[:-1]),
        fresh=tuple(attempt.median_us for attempt in attempts[ATTEMPTS_IN_PROCESS:]),
        dropped=sum(attempt.dropped for attempt in attempts),
    )


def _against_baseline(measured: Measurement) -> str:
    assert measured.baseline is not None
    assert measured.tolerance is not None
    value, baseline, tolerance = (
        format_value(f, measured.unit) for f in (measured.value, measured.baseline, measured.tolerance)
    )
    percent = f" ({measured.value / measured.baseline - 1:+.1%})" if measured.baseline else ""
    whose = "this card's" if measured.pinned else "a"
    return f"{value} against {whose} baseline of {baseline}{percent}, with a tolerance of {tolerance}"


def _likely_cause(measured: Measurement, expected: Expected) -> str:
    """Describe what else differs from the baseline's run: the kernels, and the time of the first call."""
    entry = expected.entry
    same = "the same kernels ran" if entry.kernels and measured.kernels else "the kernels could not be compared"
    cause = changed_kernels(entry.kernels, measured.kernels) or same
    if measured.first_call_us is None or entry.first_call_us is None:
        return cause
    now_ms, then_ms = measured.first_call_us / 1e3, entry.first_call_us / 1e3
    return f"{cause}; the first call took {now_ms:,.1f} ms, against {then_ms:,.1f} ms"


def _hash(case: object) -> str:
    return hashlib.sha256(repr(case).encode()).hexdigest()[:12]
