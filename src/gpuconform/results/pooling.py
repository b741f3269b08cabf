"""From the runs of a refresh to baseline entries."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from gpuconform.device.discovery import Hardware
from gpuconform.outcomes import ExitCode, Stop, Verdict
from gpuconform.results.baseline import Baseline, Entry, Provenance
from gpuconform.results.record import CheckRecord, Measurement, RunRecord

SPREADS_IN_TOLERANCE = 3
MAD_TO_DEVIATION = 1.4826
NAMED_IN_A_REFUSAL = 5


def require_sound(run: RunRecord) -> None:
    """Refuse a run whose figures must not become what later runs are held to."""
    unusable = [t for t in run.tests if t.measurement and not all(map(math.isfinite, _figures(t.measurement)))]
    _refuse(unusable, "measured something that is not a number", ExitCode.FAILED)
    _refuse([test for test in run.tests if test.verdict is Verdict.FAILED], "failed", ExitCode.FAILED)
    code = run.exit_code or ExitCode.NOT_JUDGED
    _refuse([test for test in run.tests if test.verdict.unjudged], "got no verdict", code)
    if run.exit_code not in (ExitCode.CONFORMS, ExitCode.NOTHING_CHECKED):
        raise Stop(f"nothing was written: the run ended with exit code {run.exit_code}", run.exit_code)
    if not _measured(run):
        raise Stop("nothing was written: no test that measures time or memory was selected", ExitCode.NOTHING_CHECKED)


def pool(runs: Sequence[RunRecord]) -> list[Baseline]:
    """One baseline for each kind of hardware, over all processes and all cards of that kind."""
    first = runs[0]
    pooled: dict[Hardware, dict[str, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        require_sound(run)
        if different := _measured(run).keys() ^ _measured(first).keys():
            raise Stop(f"nothing was written: not every process measured {min(different)[1]}", ExitCode.NOT_JUDGED)
        hardware = {device.id: device.hardware for device in run.devices}
        for (device, key), measurement in _measured(run).items():
            pooled[hardware[device]][key].append(measurement)

    baselines = []
    for kind, by_key in pooled.items():
        cards = tuple(device.uuid for device in first.devices if device.hardware == kind and device.uuid)
        provenance = Provenance(first.suite_version, len(runs), cards, first.stack)
        entries = {key: _entry(measurements, first.started) for key, measurements in by_key.items()}
        baselines.append(Baseline(kind, entries, {first.started: provenance}))
    return baselines


def _entry(measurements: Sequence[Measurement], provenance: str) -> Entry:
    """Medians, so that one disturbed process can neither move the value nor blind the gate."""
    value = statistics.median(m.value for m in measurements)
    spread = MAD_TO_DEVIATION * statistics.median(abs(m.value - value) for m in measurements)
    # Differences between cards and between processes are independent, so they add in quadrature.
    tolerance = math.hypot(statistics.median(m.floor for m in measurements), SPREADS_IN_TOLERANCE * spread)
    first = measurements[0]
    return Entry(round(value, 3), round(spread, 3), round(tolerance, 3), first.unit, first.case_hash, provenance)


def _measured(run: RunRecord) -> dict[tuple[str, str], Measurement]:
    passed = (test for test in run.tests if test.verdict is Verdict.CONFORMS)
    return {(test.device, test.measurement.key): test.measurement for test in passed if test.measurement}


def _figures(measurement: Measurement) -> tuple[float, ...]:
    return (measurement.value, measurement.floor, *measurement.samples)


def _refuse(tests: Sequence[CheckRecord], problem: str, exit_code: ExitCode) -> None:
    if tests:
        named = "".join(f"\n  {test.id}: {test.reason or test.verdict}" for test in tests[:NAMED_IN_A_REFUSAL])
        raise Stop(f"nothing was written: {len(tests)} of the selected tests {problem}{named}", exit_code)
