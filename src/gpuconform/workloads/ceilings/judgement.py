"""Times a ceiling and checks its result, and compares the memory's bandwidth with what its bus implies."""

import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import filelock
import torch

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import BusyOrThrottled, Inconclusive, NotApplicable
from gpuconform.device import errors, nvml
from gpuconform.device.discovery import Device
from gpuconform.measure.readings import Timing
from gpuconform.measure.timer import time_calls
from gpuconform.workloads.ceilings.load import SustainedTiming, steady_load
from gpuconform.workloads.ceilings.work import Ceiling, CheckedCall, Read, Transfer

MIN_BANDWIDTH_FRACTION = 0.55
"""Memory at half speed reaches at most 1/2 × 16/15 = 0.53 of the implied rate, with the cache's help. Healthy memory
that loses an eighth to in-band ECC, as GDDR can, and a quarter of the rest to refresh and row changes, reaches 0.66."""

MAX_FRACTION = 1.25
"""A rate above this fraction of a peak is not believed. The cache explains up to 16/15."""

ATTEMPTS = 3


def exact_result(ceiling: Ceiling, device: Device, seed: int) -> Finding:
    work = ceiling.work(device.torch, seed)
    work.poison()
    work.call()
    return _result_of(work, device)


@dataclass(frozen=True)
class CeilingMeter:
    """Times ceilings. `check` gets the result and the rate of each timing, and `note` a line about the rate."""

    device: Device
    check: Callable[[list[Finding]], None]
    note: Callable[[str], None]

    def time(self, ceiling: Ceiling) -> Timing:
        work, calls = ceiling.work(self.device.torch, seed=0), 0

        def call() -> None:
            nonlocal calls
            work.call()
            # The first call is the timer's warm-up, whose answer must not pass for that of the timed ones.
            if (calls := calls + 1) == 1:
                _wait(self.device)
                work.poison()

        with _transfer_lock(ceiling):
            timing = time_calls([call], self.device)
        rate = ceiling.rate(timing.median_us)
        self.check([_result_of(work, self.device), Finding(ceiling.unit, amount=rate, remark=True)])
        self.note(f"{self.device.id} {ceiling.id}: {rate:,.{1 if rate >= 10 else 3}f} {ceiling.unit}")
        return timing

    def load(self, ceiling: Ceiling) -> SustainedTiming:
        """Times the ceiling on a GPU under a steady load."""
        work = ceiling.work(self.device.torch, seed=0)
        work.call()
        _wait(self.device)
        work.poison()
        with _transfer_lock(ceiling):
            load = steady_load(work.call, self.device)
        self.check([_result_of(work, self.device)])
        return load


def implied_gb_per_s(device: Device) -> float:
    """NVML scales the clock of every kind of memory so that each line of the bus moves two bits a cycle."""
    if device.hardware.mig_profile:
        raise NotApplicable("a MIG instance has only a part of its board's memory bus")
    width_bits, clock_mhz = nvml.bus_width_bits(device.uuid or ""), nvml.max_memory_clock_mhz(device.uuid or "")
    if not (width_bits and clock_mhz):
        raise Inconclusive(f"NVML does not give the memory's {'clock' if width_bits else 'bus width'}")
    return 2 * width_bits / 8 * clock_mhz / 1e3


def check_bandwidth(read: Read, device: Device, measure: Callable[[Read], Timing]) -> Finding:
    """A low rate is measured again before it fails."""
    check, implied, rate = "part of the implied bandwidth", implied_gb_per_s(device), 0.0
    for _ in range(ATTEMPTS):
        rate = max(rate, read.rate(measure(read).median_us))
        if rate >= MIN_BANDWIDTH_FRACTION * implied:
            break
    fraction = rate / implied
    if MIN_BANDWIDTH_FRACTION <= fraction <= MAX_FRACTION:
        return Finding(check, amount=fraction)
    seen = (
        f"{rate:,.0f} GB/s is {fraction:.0%} of the {implied:,.0f} GB/s that the bus width and the memory clock imply"
    )
    if fraction > MAX_FRACTION:
        return Finding(
            check, amount=fraction, failure=f"{seen}; the timer or NVML's reading is wrong, so trust no time here"
        )
    require_idle(seen)
    advice = "look for locked clocks and other processes with `nvidia-smi -q -d CLOCK,PIDS`"
    return Finding(
        check, amount=fraction, failure=f"{seen}, and at least {MIN_BANDWIDTH_FRACTION:.0%} is expected; {advice}"
    )


def require_idle(seen: str) -> None:
    """A low rate on a GPU that others use says nothing of the GPU."""
    if others := errors.bytes_held_by_others():
        raise BusyOrThrottled(f"{seen}, while other processes hold {others / 2**30:.1f} GiB")


def _transfer_lock(ceiling: Ceiling) -> AbstractContextManager[object]:
    """GPUs behind one PCIe switch share its link to the host, so the transfers of a host are timed one at a time."""
    if not isinstance(ceiling, Transfer):
        return nullcontext()
    return filelock.FileLock(Path(tempfile.gettempdir(), f"gpuconform-{os.getuid()}-transfers.lock"))


def _result_of(work: CheckedCall, device: Device) -> Finding:
    _wait(device)
    wrong = (work.output != work.expected).flatten()
    if not (count := int(wrong.count_nonzero())):
        return Finding("exact answer")
    first = int(wrong.byte().argmax())
    got, expected = (values.flatten()[first].item() for values in (work.output, work.expected))
    failure = f"{count:,} of {len(wrong):,} values are wrong; the first, at {first:,}, is {got}, expected {expected}"
    return Finding("exact answer", failure=failure)


def _wait(device: Device) -> None:
    if device.is_cuda:
        torch.cuda.synchronize()
