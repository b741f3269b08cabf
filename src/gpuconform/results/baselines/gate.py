"""Holding one test's measurement against its baseline."""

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
"""Requested bytes repeat exactly. NVML moves by whole segments, which for mid-sized tensors are 20 MiB."""

SPREADS_IN_TOLERANCE = 3

MAX_TIME_TOLERANCE = 0.25
"""It allows a spread of 7% between processes. The noisiest of an H100's 406 times has 2.2%."""

MAX_MEMORY_TOLERANCE_BYTES = 64 * MIB
"""It allows a spread of one of NVML's steps. On a quiet card there is none."""

BASELINE, MEASURED, MEASURED_ON_HOST = GATE_CHECKS = "baseline", "measured", "measured on this host"
"""The names of the gate's findings."""

REMEDY = "; record it with: "

ATTEMPTS_HERE = 2
"""A slow time is first taken again in this process, which costs far less than a fresh one."""

Measure = Callable[[], Timing]


def ungated_time(key: str, case: object, time_us: float) -> Measurement:
    """A time that has no baseline, but by which runs and cards can be compared."""
    return Measurement(key, _hash(case), "us", time_us, latency.MODEL_FLOOR * time_us)


class Gate:
    """`remedy` is the command that records this test. While `recording`, nothing is compared.

    Each of `fresh` times this test in another process. The run times `tests` tests in all. `absence` says why a key
    has no entry.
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
        absence: Callable[[str], MissingBaseline] | None = None,
    ) -> None:
        self.measurement: Measurement | None = None
        self._workload, self._case, self._device = workload, case, device
        self._expected, self._remedy, self._recording = expected, remedy, recording
        self._fresh, self._tests = fresh, tests
        self._absence = absence or (lambda _: MissingBaseline(f"no baseline for {device.hardware}"))

    def latency(self, case: object, measure: Measure, built_in: bool = True, host_dependent: bool = False) -> Finding:
        """`case` is all that the time depends on. `measure` sets the work up anew each time that it is called.

        A `host_dependent` time, such as that of a transfer, is held only to what the user measured on this very card.
        """
        key, case_hash = self._key("latency"), _hash((case, readings.TIMING_METHOD))
        if self._recording:
            self.measurement = measured = _timed(key, case_hash, [measure()])
            return _unusable(measured) or Finding(MEASURED_ON_HOST if host_dependent else MEASURED)
        expected = self._lookup(key, case_hash, "us", host_dependent)
        if isinstance(expected, MissingBaseline):
            if expected.required:
                self.measurement = measured = _timed(key, case_hash, [measure()])
                if failure := _unusable(measured):
                    return failure
            elif self._device.is_gpu and built_in:
                self.measurement = _timed_if_possible(key, case_hash, measure)
            raise self._without_baseline(key, expected, built_in)

        attempts: list[Timing] = []
        for attempt in (*[measure] * ATTEMPTS_HERE, *self._fresh):
            attempts.append(attempt())
            self.measurement = measured = _timed(key, case_hash, attempts)
            if failure := _unusable(measured):
                return failure
            changed = changed_kernels(expected.entry.kernels, measured.kernels)
            measured = replace(
                measured,
                baseline=expected.entry.value,
                tolerance=latency.smallest_change_us(expected, self._tests),
                baseline_kernels=expected.entry.kernels if changed else (),
                pinned=expected.pinned,
            )
            if (outcome := latency.outcome(attempts, expected, self._tests)) in ("same", "faster"):
                self.measurement = replace(measured, comparison=outcome)
                return Finding(BASELINE)
            # So it stays if the next attempt gives no answer.
            self.measurement = replace(measured, comparison="inconclusive")

        seen = f"{_against_baseline(measured)}; in all of {len(attempts)} measurements, {len(measured.fresh)} of them "
        seen += f"in fresh processes; {_cause(measured, expected)}"
        if outcome == "inconclusive":
            raise Inconclusive(f"too noisy to tell: {seen}")
        self.measurement = replace(measured, comparison=outcome)
        return Finding(BASELINE, failure=f"slower: {seen}")

    def memory(self, case: object, measured_bytes: int, meter: str) -> Finding:
        key = self._key("memory")
        self.measurement = measured = Measurement(key, _hash(case), "bytes", measured_bytes, MEMORY_FLOOR_BYTES[meter])
        if failure := _unusable(measured):
            return failure
        if self._recording:
            return Finding(MEASURED)
        expected = self._lookup(key, measured.case_hash, "bytes")
        if isinstance(expected, MissingBaseline):
            raise self._without_baseline(key, expected)
        entry = expected.entry
        measured, change = (
            replace(measured, baseline=entry.value, tolerance=entry.tolerance),
            measured_bytes - entry.value,
        )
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
            return self._absence(key)
        if (found.entry.case_hash, found.entry.unit) != (case_hash, unit):
            return MissingBaseline(
                f"the baseline is of a case that has since changed for {hardware}", not found.shipped
            )
        if host_dependent and (found := found.on_own_host(self._device)) is None:
            return MissingBaseline("a transfer's time depends on the host, and its baseline was recorded on another")
        if is_too_loose(found.entry):
            return MissingBaseline(f"the baseline for {hardware} is too noisy to gate anything", not found.shipped)
        return found

    def _without_baseline(self, key: str, absence: MissingBaseline, built_in: bool = True) -> CheckSkipped:
        pinned = key in self._expected and self._expected[key].pinned
        if self.measurement:
            self.measurement = replace(self.measurement, pinned=pinned)
        if absence.required:
            return NoBaseline(f"{absence.reason}{REMEDY}{self._remedy}{' --pin' * pinned}")
        if self._device.is_gpu and built_in:
            return NotApplicable(absence.reason)
        whose = "a user's subject is" if self._device.is_gpu else "time and memory on the CPU are"
        return NotApplicable(f"{whose} gated only once a baseline has been recorded")


def is_too_loose(entry: Entry) -> bool:
    """Whether the entry would let a real regression pass."""
    limit = MAX_TIME_TOLERANCE * entry.value if entry.unit == "us" else MAX_MEMORY_TOLERANCE_BYTES
    return not max(entry.tolerance, SPREADS_IN_TOLERANCE * entry.spread) <= limit


def _unusable(measured: Measurement) -> Finding | None:
    if math.isfinite(measured.value):
        return None
    return Finding(BASELINE, failure=f"the measurement is not a usable number: {measured.samples or measured.value}")


def _timed_if_possible(key: str, case_hash: str, measure: Measure) -> Measurement | None:
    """No verdict rests on this time, so a card that is too hot or too small to give it has failed nothing."""
    try:
        measured = _timed(key, case_hash, [measure()])
    except (BusyOrThrottled, Inconclusive):
        return None
    except Exception as error:
        from gpuconform.device import errors

        if errors.is_out_of_memory(error):
            return None
        raise
    return None if _unusable(measured) else measured


def _timed(key: str, case_hash: str, attempts: Sequence[Timing]) -> Measurement:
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
        fresh=tuple(attempt.median_us for attempt in attempts[ATTEMPTS_HERE:]),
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


def _cause(measured: Measurement, expected: Expected) -> str:
    entry = expected.entry
    same = "the same kernels ran" if entry.kernels and measured.kernels else "the kernels could not be compared"
    cause = changed_kernels(entry.kernels, measured.kernels) or same
    if measured.first_call_us is None or entry.first_call_us is None:
        return cause
    now_ms, then_ms = measured.first_call_us / 1e3, entry.first_call_us / 1e3
    return f"{cause}; the first call took {now_ms:,.1f} ms, against {then_ms:,.1f} ms"


def _hash(case: object) -> str:
    return hashlib.sha256(repr(case).encode()).hexdigest()[:12]
