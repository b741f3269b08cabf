"""What a refresh must not write: entries that are too noisy to gate, and worse values that nobody gave a reason for."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import Device
from gpuconform.results.baselines.gate import MAX_TIME_TOLERANCE, is_too_loose
from gpuconform.results.baselines.storage import Baseline, Entry, Expected
from gpuconform.results.formatting import format_value
from gpuconform.results.record import Measurement, RunRecord

MAX_SHIPPED_SPREAD = 0.03
"""An entry with no more spread than this fails a slowdown of a sixth, however many tests the run times."""


def devices_of(run: RunRecord, baseline: Baseline) -> list[Device]:
    return [d for d in run.devices if d.hardware == baseline.hardware and baseline.card in (None, d.uuid)]


def samples_scatter(measurement: Measurement) -> bool:
    """Whether half of the samples are farther from the measured value than the least tolerance."""
    deviations = [abs(sample - measurement.value) for sample in measurement.samples]
    return bool(deviations) and not statistics.median(deviations) <= measurement.floor


def noisy_entries(new: Baseline, runs: Sequence[RunRecord]) -> dict[str, str]:
    """Map the key of each entry that is too noisy to a description of its noise."""
    ids = {device.id for device in devices_of(runs[0], new)}
    measured: dict[str, dict[str, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for test in (test for run in runs for test in run.tests if test.device in ids):
        if test.measurement:
            measured[test.measurement.key][test.device].append(test.measurement)
    problems = {key: _noise_in(entry, list(measured[key].values())) for key, entry in sorted(new.entries.items())}
    return {key: problem for key, problem in problems.items() if problem}


def worse_entries(new: Baseline, device: Device, expected: Mapping[str, Expected]) -> dict[str, str]:
    """Map the key of each entry that would have failed a run on this device to its new and its old value."""
    problems = {}
    for key, entry in sorted(new.entries.items()):
        found, value = expected.get(key), entry.value
        if found and entry.host_dependent:
            found, value = found.for_card(device), entry.cards.get(device.uuid or "", value)
        if found and (old := found.entry).case_hash == entry.case_hash and value > old.value + old.tolerance:
            change = f" ({value / old.value - 1:+.1%})" if old.value > 0 else ""
            problems[key] = f"{format_value(value, entry.unit)} against {format_value(old.value, old.unit)}{change}"
    return problems


def shippable(stored: Baseline) -> Baseline:
    """Keep the steady entries of a baseline, and mark them as shipped."""
    if stored.card or not all(source.cards for source in stored.provenance.values()):
        raise FatalError("only the baseline of a GPU model can be shipped, and not that of a CPU or of a pinned card")
    entries = {k: e for k, e in stored.entries.items() if e.unit != "us" or e.spread <= MAX_SHIPPED_SPREAD * e.value}
    provenance = {key: replace(source, shipped=True) for key, source in stored.provenance.items()}
    return replace(stored, entries=entries, provenance=provenance)


def _noise_in(entry: Entry, by_card: Sequence[Sequence[Measurement]]) -> str | None:
    everything = [measurement for measured in by_card for measurement in measured]
    low, high = (format_value(pick(m.value for m in everything), entry.unit) for pick in (min, max))
    if is_too_loose(entry):
        return f"from {low} to {high}, which would need a tolerance of {format_value(entry.tolerance, entry.unit)}"
    if entry.unit != "us":
        return None
    # A disturbance only adds time. If most processes met it, they agree with each other, and only the fastest tells.
    for measured in by_card if entry.host_dependent else (*by_card, everything):
        values = [m.value for m in measured]
        if statistics.median(values) > (1 + MAX_TIME_TOLERANCE) * min(values):
            return f"from {low} to {high}, and the median is far above the fastest"
    if 2 * sum(map(samples_scatter, everything)) >= len(everything):
        return "the samples within a process scatter by more than the tolerance"
    return None
