"""Compares the rates of products and transfers with the card's own peak.

docs/reference/workloads/ceilings.md derives the limits.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import BusyOrThrottled, Inconclusive, NotApplicable
from gpuconform.device import attributes
from gpuconform.device.cuda import architecture_on, multiprocessors_of
from gpuconform.device.discovery import Device
from gpuconform.workloads.ceilings.judgement import ATTEMPTS, MAX_FRACTION, require_idle
from gpuconform.workloads.ceilings.load import SustainedTiming
from gpuconform.workloads.ceilings.work import Matrix, Transfer

CHECK = "part of the peak"

MIN_FLOPS_FRACTION = 0.53
"""A product at half speed gives at most 50%. The rest allows for the error of the clock's reading."""

MIN_FULL_ISSUE_FRACTION, FULL_ISSUE = 0.45, 256
"""With 256 fp32 operations a clock, FMAs can fill every issue slot, so each load displaces one. Half of 90% is 45%."""

MIN_LINK_FRACTION = 0.46
"""A packet of 256 bytes has 24 more around it, so a link at half speed gives at most 1/2 × 256/280 = 45.7%."""

MIN_CAPPED_CLOCK = 0.7
"""The default power limit excuses a clock down to this fraction of the rated one, so it cannot hide half a rate."""

SMALL_CARD_W, MIN_CAPPED_CLOCK_IF_SMALL = 150, 0.37
"""Cards up to this default limit are built to run far below their boost clock. A T4's base is 585 of 1,590 MHz."""


@dataclass(frozen=True)
class PeakRate:
    """A card's theoretical rate. `basis` says what it follows from, and `doubt` why a lower one may be no fault."""

    rate: float
    basis: str
    min_fraction: float
    advice: str
    doubt: str | None = None


PeakUnderLoad = Callable[[SustainedTiming], PeakRate]


def check_against_peak(
    ceiling: Matrix | Transfer,
    device: Device,
    measure: Callable[[Matrix | Transfer], SustainedTiming],
    note: Callable[[str], None],
) -> Finding:
    """A rate out of range is measured again before it counts."""
    peak_under = _arithmetic(ceiling, device) if isinstance(ceiling, Matrix) else _link(ceiling, device)
    for _ in range(ATTEMPTS):
        load = measure(ceiling)
        rate, peak = ceiling.rate(load.call_us), peak_under(load)
        if peak.min_fraction <= (fraction := rate / peak.rate) <= MAX_FRACTION:
            break
    seen = f"{rate:,.{1 if rate >= 10 else 3}f} {ceiling.unit} is {fraction:.0%} of the peak of {peak.basis}"
    note(f"{device.id} {ceiling.id}, sustained: {seen}")
    if peak.min_fraction <= fraction <= MAX_FRACTION:
        return Finding(CHECK, amount=fraction)
    if fraction > MAX_FRACTION:
        raise Inconclusive(f"{seen}, so that is not this card's peak")
    require_idle(seen)
    if slowdown := next((reading.slowdown for reading in load.readings if reading.slowdown), None):
        raise BusyOrThrottled(f"{seen}, while the GPU was throttled: {slowdown}")
    if peak.doubt:
        raise Inconclusive(f"{seen}, but {peak.doubt}")
    return Finding(
        CHECK, amount=fraction, failure=f"{seen}, and at least {peak.min_fraction:.0%} is expected; {peak.advice}"
    )


def _arithmetic(matrix: Matrix, device: Device) -> PeakUnderLoad:
    matrix.require_format(device.torch)
    architecture, model = architecture_on(device.torch), device.hardware.model
    operations = architecture.operations_per_clock(matrix.precision, model)
    if operations is None:
        advice = "a later gpuconform may know it, and `-k 'not own_peak'` leaves these tests out"
        raise Inconclusive(f"the peak of {architecture.name} is unknown; {advice}")
    if not operations:
        raise NotApplicable(f"the {model} has no tensor cores")
    # A MIG instance counts only its own multiprocessors, which run at the board's clock.
    count, rated_mhz = multiprocessors_of(device.torch), attributes.rated_clock_mhz(device)
    small = (attributes.default_power_w(device) or 0) <= SMALL_CARD_W
    min_clock = MIN_CAPPED_CLOCK_IF_SMALL if small else MIN_CAPPED_CLOCK
    lowest_mhz = min_clock * rated_mhz * attributes.power_limit_fraction(device)
    full_issue = matrix.precision == "fp32" and operations >= FULL_ISSUE

    def peak_under(load: SustainedTiming) -> PeakRate:
        readings = load.readings
        clocks = [reading.clock_mhz for reading in readings if reading.clock_mhz and reading.power_capped is not None]
        held_mhz = statistics.fmean(clocks) if clocks else rated_mhz
        # The power cap is part of a healthy card's design. Nothing else excuses a clock below the rated one.
        capped = any(reading.power_capped for reading in readings) and not any(r.slowdown for r in readings)
        clock_mhz = max(held_mhz, lowest_mhz if capped else rated_mhz)
        basis = f"{count} multiprocessors × {operations:,} operations × {clock_mhz:,.0f} MHz"
        return PeakRate(
            count * operations * clock_mhz / 1e6,
            basis + (" under the power cap" if capped else ""),
            MIN_FULL_ISSUE_FRACTION if full_issue else MIN_FLOPS_FRACTION,
            f"the clock was {held_mhz:,.0f} MHz of the rated {rated_mhz:,.0f}; "
            "look for locked clocks and other processes with `nvidia-smi -q -d CLOCK,POWER,PIDS`",
            None if clocks else "NVML does not tell whether the power cap held the clock down",
        )

    return peak_under


def _link(transfer: Transfer, device: Device) -> PeakUnderLoad:
    if device.hardware.mig_profile:
        raise NotApplicable("a MIG instance shares its board's link with the others")
    if attributes.is_integrated(device):
        raise NotApplicable("an integrated GPU has no link to the host")

    def peak_under(load: SustainedTiming) -> PeakRate:
        lanes = max((reading.lanes or 0 for reading in load.readings), default=None)
        link = attributes.host_link(device, lanes, transfer.rate(load.call_us))
        if link is None:
            raise Inconclusive("NVML does not give the link's generation and width")
        advice = "look for a link that trained down with `nvidia-smi -q`, for other users of the host's bus, "
        advice += "and for a slower port above the card, which a virtual machine can hide"
        return PeakRate(link.gb_per_s, f"{link.name} ({link.gb_per_s:,.1f} GB/s)", MIN_LINK_FRACTION, advice)

    return peak_under
