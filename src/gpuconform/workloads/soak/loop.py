"""The soak: short turns of each activity, until the time is up or a value is wrong."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from gpuconform.core.finding import Finding
from gpuconform.device import nvml
from gpuconform.device.discovery import Device
from gpuconform.device.precision import fp32_precision, fp32_sums
from gpuconform.workloads.soak.case import SoakCase
from gpuconform.workloads.soak.kernels import CpuKernels, CudaKernels
from gpuconform.workloads.soak.memory import PatternMemory
from gpuconform.workloads.soak.patterns import CYCLE
from gpuconform.workloads.soak.products import OperandSet, Products
from gpuconform.workloads.soak.result import COMPARED_FORMAT, ActivityTotals, SoakResult

MAX_PRODUCTS_PER_TURN = 1024
PROGRESS_LINES = 10
PROGRESS_EVERY_S = (1.0, 60.0)


@dataclass(frozen=True, eq=False)
class Work:
    """What one turn does. `run` takes a count of products. `totals` are those of its format, if it is checked."""

    run: Callable[[int], Finding | None]
    operands: OperandSet | None = None
    totals: ActivityTotals = field(default_factory=ActivityTotals)


@dataclass(frozen=True)
class Activity:
    """Gets `share` of the time, in turns of about `turn_s`. It goes through `rotation` at least once."""

    totals: ActivityTotals
    share: float
    turn_s: float
    rotation: list[Work]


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
        with fp32_precision("tf32"), fp32_sums():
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
        self._product_s: dict[Work, float] = {}

        def checked(instruction: str | None, operands: OperandSet) -> Work:
            totals = result.by_format.setdefault(operands.format.name, ActivityTotals())
            return Work(lambda count: products.checked(count, instruction), operands, totals)

        by_library = [checked(None, one) for one in products.sets if one.is_in_the_library]
        ours = [checked(instruction, one) for one in products.sets for instruction in kernels.instructions]
        unchecked = [Work(products.unchecked, one) for one in products.sets if one.format.name == COMPARED_FORMAT]
        patterns = [Work(lambda _: self._pattern_memory.check_and_advance())] * CYCLE
        self._activities = (
            Activity(result.by_library, 0.90, case.turn_s, by_library),
            # They have the least time and the longest rotation.
            Activity(result.by_our_kernel, 0.02, case.turn_s / 5, ours),
            Activity(result.unchecked, 0.05, case.turn_s, unchecked),
            Activity(result.memory, 0.03, 0.0, patterns),
        )

    def run(self, duration_s: float, report: Callable[[str], None]) -> SoakResult:
        result = self._result
        # Compilation would count against the rate, so all work first has a turn off the clock. Another shows how many
        # products fill a turn.
        works = list(dict.fromkeys(work for activity in self._activities for work in activity.rotation))
        for work in (*works, *(one for one in works if one.operands)):
            if not self._turn(work, 1):
                return result
        every_s = min(max(duration_s / PROGRESS_LINES, PROGRESS_EVERY_S[0]), PROGRESS_EVERY_S[1])
        began = ended = time.monotonic()
        report_at = began
        while activity := self._next(ended - began >= duration_s):
            if ended >= report_at:
                report(self._progress(duration_s - (ended - began)))
                report_at = ended + every_s
            work = activity.rotation[activity.totals.turns % len(activity.rotation)]
            count = min(max(1, round(activity.turn_s / self._product_s[work])), MAX_PRODUCTS_PER_TURN)
            if not self._turn(work, count):
                break
            # Every moment goes to some turn, so the rates include the host's part.
            before, ended = ended, time.monotonic()
            for totals in (activity.totals, work.totals):
                totals.add(count, ended - before)
        return result

    def _turn(self, work: Work, count: int) -> bool:
        """Returns whether all was right."""
        began = time.monotonic()
        if work.operands:
            self._products.take_operands(work.operands)
        self._result.failure = work.run(count)
        self._wait()
        self._product_s[work] = (time.monotonic() - began) / count
        return not self._result.failure

    def _next(self, time_is_up: bool) -> Activity | None:
        due = [one for one in self._activities if not time_is_up or one.totals.turns < len(one.rotation)]
        return min(due, key=lambda one: one.totals.time_s / one.share, default=None)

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
