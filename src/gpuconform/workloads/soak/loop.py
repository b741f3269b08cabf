"""The soak: short turns of each activity, until the time is up or a value is wrong."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpuconform.core.finding import Finding
from gpuconform.device import nvml
from gpuconform.device.discovery import Device
from gpuconform.device.precision import fp32_precision, fp32_sums
from gpuconform.workloads.soak.case import SoakCase
from gpuconform.workloads.soak.kernels import CpuKernels, CudaKernels
from gpuconform.workloads.soak.memory import PatternMemory
from gpuconform.workloads.soak.patterns import CYCLE
from gpuconform.workloads.soak.products import OPERAND_LIMITS, Products
from gpuconform.workloads.soak.result import ActivityTotals, SoakResult

MAX_PRODUCTS_PER_TURN = 1024
PROGRESS_LINES = 10
PROGRESS_EVERY_S = (1.0, 60.0)

Turn = Callable[[int], Finding | None]


@dataclass(frozen=True)
class Activity:
    """One kind of work. It gets `share` of the time, and at least `min_turns`. `turn` takes a count of products."""

    totals: ActivityTotals
    share: float
    min_turns: int
    turn: Turn


def soak(
    case: SoakCase,
    device: Device,
    seed: int,
    duration_s: float,
    heartbeat: Callable[[], None],
    report: Callable[[str], None],
) -> SoakResult:
    """`heartbeat` is called after each turn, once the device has answered. `report` gets the lines of progress."""
    try:
        with fp32_precision("ieee"), fp32_sums():
            return _Soak(case, device, seed, heartbeat).run(duration_s, report)
    finally:
        if device.is_cuda:
            torch.cuda.empty_cache()


class _Soak:
    def __init__(self, case: SoakCase, device: Device, seed: int, heartbeat: Callable[[], None]) -> None:
        kernels = CudaKernels(device.torch) if device.is_cuda else CpuKernels()
        self._case, self._device, self._heartbeat = case, device, heartbeat
        self._products = products = Products(case, kernels, seed)
        # The library takes its workspace before the rest of the memory is given away.
        products.unchecked(1)
        self._pattern_memory = PatternMemory(case, kernels, seed)
        self._result = result = SoakResult(case, products.library, self._pattern_memory.size_bytes)
        self._warm_up_s: dict[Turn, float] = {}
        self._memory = Activity(result.memory, 0.03, CYCLE, lambda _: self._pattern_memory.check_and_advance())
        self._activities = (
            Activity(result.by_library, 0.90, len(OPERAND_LIMITS), lambda count: products.checked(count, ours=False)),
            Activity(result.by_our_kernel, 0.02, len(OPERAND_LIMITS), lambda count: products.checked(count, ours=True)),
            Activity(result.unchecked, 0.05, len(OPERAND_LIMITS), products.unchecked),
            self._memory,
        )

    def run(self, duration_s: float, report: Callable[[str], None]) -> SoakResult:
        result = self._result
        # Compilation would count against the rate, so each activity first has a turn off the clock. Another shows how
        # many products fill a turn: after a short first one, the unchecked rate would hardly see the first operands.
        for activity in (*self._activities, *(one for one in self._activities if one is not self._memory)):
            began = time.monotonic()
            if failure := activity.turn(1):
                result.failure = failure
                return result
            self._wait()
            self._warm_up_s[activity.turn] = time.monotonic() - began
        every_s = min(max(duration_s / PROGRESS_LINES, PROGRESS_EVERY_S[0]), PROGRESS_EVERY_S[1])
        began = ended = time.monotonic()
        report_at = began
        while not result.failure and (activity_due := self._next(ended - began >= duration_s)):
            if ended >= report_at:
                report(self._progress(duration_s - (ended - began)))
                report_at = ended + every_s
            count = self._count_for(activity_due)
            if activity_due is not self._memory:
                self._products.take_operands(activity_due.totals.turns)
            result.failure = activity_due.turn(count)
            self._wait()
            # Every moment goes to some turn, so the rates include the host's part.
            before, ended = ended, time.monotonic()
            if not result.failure:
                activity_due.totals.add(count, ended - before)
        return result

    def _next(self, time_is_up: bool) -> Activity | None:
        due = [one for one in self._activities if not time_is_up or one.totals.turns < one.min_turns]
        return min(due, key=lambda one: one.totals.time_s / one.share, default=None)

    def _count_for(self, activity: Activity) -> int:
        totals = activity.totals
        if activity is self._memory:
            return 1
        product_s = totals.time_s / totals.count if totals.count else self._warm_up_s[activity.turn]
        return min(max(1, round(self._case.turn_s / product_s)), MAX_PRODUCTS_PER_TURN)

    def _wait(self) -> None:
        if self._device.is_cuda:
            torch.cuda.synchronize()
        self._heartbeat()

    def _progress(self, left_s: float) -> str:
        minutes, seconds = divmod(max(0, round(left_s)), 60)
        parts = [f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"]
        if uuid := self._device.uuid:
            heat_c, power_w = nvml.temperature_c(uuid), nvml.power_w(uuid)
            parts.append("temperature unknown" if heat_c is None else f"{heat_c} °C")
            parts.append("power unknown" if power_w is None else f"{power_w:.0f} W")
        return f"soak on {self._device.id}: {', '.join(parts)}, {self._result.products:,} products checked"
