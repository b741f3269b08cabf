"""What a measurement records besides its value, in words. The page and Allure say the same."""

from collections.abc import Sequence

from gpuconform.results.formatting import format_value, kernel_diff
from gpuconform.results.record import Measurement


def kernel_change(before: Sequence[str], after: Sequence[str]) -> list[tuple[str, str]]:
    """Lists the kernels that went and came, as (label, kernel name)."""
    new, gone = kernel_diff(before, after)
    return [("No longer runs", name) for name in gone] + [("Runs now", name) for name in new]


def notes(measurement: Measurement) -> list[tuple[str, str]]:
    """Lists the notes as (label, text), the likeliest cause of a change first."""
    found = kernel_change(measurement.baseline_kernels, measurement.kernels)
    if measurement.kernels and not found:
        found += [("Kernel", name) for name in dict.fromkeys(measurement.kernels)]
    if measurement.earlier:
        found.append(("Attempts", f"{len(measurement.earlier) + 1}, of which this is the last"))
    if measurement.fresh:
        found.append(
            ("In fresh processes", "; ".join(format_value(value, measurement.unit) for value in measurement.fresh))
        )
    if measurement.dropped:
        found.append(("Samples dropped as throttled", f"{measurement.dropped:,}"))
    if measurement.first_call_us is not None:
        found.append(("First call", format_value(measurement.first_call_us, "us")))
    if measurement.pinned:
        found.append(("Baseline", "pinned to this card"))
    return found
