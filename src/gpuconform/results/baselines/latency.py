"""When a time differs from its baseline. See docs/methods/timing.md."""

import math
import statistics
from collections.abc import Sequence

from gpuconform.measure.readings import Timing
from gpuconform.results.baselines.storage import Expected
from gpuconform.results.record import Comparison, RunRecord

MODEL_FLOOR = 0.12
"""The least tolerance of a model's time. Healthy cards differ by up to 5% on most kernels, and 11% on a few."""

CARD_FLOOR = 0.02
"""The least tolerance of a time that is pinned to one card, on which nine times in ten spread by less than 0.6%."""

FALSE_ALARM_RATE = 0.01
"""The chance that any of a run's unchanged times looks slower in one process, if the noise is normal."""


def smallest_change_us(expected: Expected, tests: int) -> float:
    """Return the least slowdown that fails: large enough to matter, and too large to be noise in so many `tests`."""
    deviations = statistics.NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / max(tests, 1))
    noise_us = deviations * expected.entry.spread * math.sqrt(1 + 1 / expected.source.processes)
    return max(expected.entry.tolerance, noise_us)


def classify(attempts: Sequence[Timing], expected: Expected, tests: int) -> Comparison:
    """Compare a test's attempts so far with its baseline. All but the last were above the tolerance."""
    value_us, tolerance_us = expected.entry.value, expected.entry.tolerance
    if attempts[-1].median_us <= value_us + tolerance_us:
        return "faster" if attempts[-1].median_us < value_us - tolerance_us else "same"
    limit_us = value_us + smallest_change_us(expected, tests)
    samples_us = [sample for attempt in attempts for sample in attempt.samples_us]
    steady = 4 * sum(sample <= limit_us for sample in samples_us) <= len(samples_us)
    return "slower" if steady and all(attempt.median_us > limit_us for attempt in attempts) else "inconclusive"


def sensitivities(run: RunRecord) -> list[tuple[float, str]]:
    """List the least slowdown that each judged time would have shown, as a fraction of its baseline, with its key."""
    judged = (m for test in run.tests if (m := test.measurement) and m.comparison in ("same", "faster", "slower"))
    fractions = ((m.tolerance / m.baseline, m.key) for m in judged if m.unit == "us" and m.baseline and m.tolerance)
    return sorted(fraction for fraction in fractions if math.isfinite(fraction[0]))
