"""The soak: short turns of each activity, until the time is up or a value is wrong."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpuconform.core.finding import Finding
from gpuconform.device import nvml
from gpuconform.device.discovery import Device
from gpuconform.device.precision import fp32_precision, fp32_sums
from gpuconform.workloads.soak.account import Account, Spent
from gpuconform.workloads.soak.arena import Arena
from gpuconform.workloads.soak.case import SoakCase
from gpuconform.workloads.soak.kernels import CpuKernels, CudaKernels
from gpuconform.workloads.soak.patterns import CYCLE
from gpuconform.workloads.soak.products import LIMITS, Products

MAX_PRODUCTS_A_TURN = 1024
PROGRESS_LINES = 10
PROGRESS_EVERY_S = (1.0, 60.0)

Turn = Callable[[int], Finding | None]


@dataclass(frozen=True)
class Activity:
    """It gets `share` of the time, and `least_turns` however short the soak is. `turn` takes a count of products."""

    spent: Spent
    share: float
    least_turns: int
    turn: Turn


def soak(
    case: SoakCase, device: Device, seed: int, duration_s: float, beat: Callable[[], None], say: Callable[[str], None]
) -> Account:
    """`beat` is called after each turn, once the device has answered. `say` gets the lines of progress."""
    try:
        with fp32_precision("ieee"), fp32_sums():
            return _Soak(case, device, seed, beat).run(duration_s, say)
    finally:
        if device.is_cuda:
            torch.cuda.empty_cache()


class _Soak:
    def __init__(self, case: SoakCase, device: Device, seed: int, beat: Callable[[], None]) -> None:
        kernels = CudaKernels(device.torch) if device.is_cuda else CpuKernels()
        self._case, self._device, self._beat = case, device, beat
        self._products = products = Products(case, kernels, seed)
        # The library takes its workspace before the rest of the memory is given away.
        products.bare(1)
        self._arena = Arena(case, kernels, seed)
        self._account = account = Account(case, products.library, self._arena.size_bytes)
        self._first_s: dict[Turn, float] = {}
        self._memory = Activity(account.memory, 0.03, CYCLE, lambda _: self._arena.turn())
        self._activities = (
            Activity(account.by_library, 0.90, len(LIMITS), lambda count: products.checked(count, ours=False)),
            Activity(account.by_us, 0.02, len(LIMITS), lambda count: products.checked(count, ours=True)),
            Activity(account.bare, 0.05, len(LIMITS), products.bare),
            self._memory,
        )

    def run(self, duration_s: float, say: Callable[[str], None]) -> Account:
        account = self._account
        # Compilation would count against the rate, so each activity first has a turn off the clock. Another shows how
        # many products fill a turn: were the first short, the yardstick would hardly meet the first operands.
        for activity in (*self._activities, *(one for one in self._activities if one is not self._memory)):
            began = time.monotonic()
            if failure := activity.turn(1):
                account.failure = failure
                return account
            self._wait()
            self._first_s[activity.turn] = time.monotonic() - began
        every_s = min(max(duration_s / PROGRESS_LINES, PROGRESS_EVERY_S[0]), PROGRESS_EVERY_S[1])
        began = ended = time.monotonic()
        say_at = began
        while not account.failure and (activity_due := self._next(ended - began >= duration_s)):
            if ended >= say_at:
                say(self._progress(duration_s - (ended - began)))
                say_at = ended + every_s
            count = self._count_for(activity_due)
            if activity_due is not self._memory:
                self._products.take_operands(activity_due.spent.turns)
            account.failure = activity_due.turn(count)
            self._wait()
            # Every moment goes to some turn, so the rates include the host's part.
            before, ended = ended, time.monotonic()
            if not account.failure:
                activity_due.spent.add(count, ended - before)
        return account

    def _next(self, time_is_up: bool) -> Activity | None:
        due = [one for one in self._activities if not time_is_up or one.spent.turns < one.least_turns]
        return min(due, key=lambda one: one.spent.time_s / one.share, default=None)

    def _count_for(self, activity: Activity) -> int:
        spent = activity.spent
        if activity is self._memory:
            return 1
        product_s = spent.time_s / spent.count if spent.count else self._first_s[activity.turn]
        return min(max(1, round(self._case.turn_s / product_s)), MAX_PRODUCTS_A_TURN)

    def _wait(self) -> None:
        if self._device.is_cuda:
            torch.cuda.synchronize()
        self._beat()

    def _progress(self, left_s: float) -> str:
        minutes, seconds = divmod(max(0, round(left_s)), 60)
        parts = [f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"]
        if uuid := self._device.uuid:
            heat_c, power_w = nvml.temperature_c(uuid), nvml.power_w(uuid)
            parts.append("temperature unknown" if heat_c is None else f"{heat_c} °C")
            parts.append("power unknown" if power_w is None else f"{power_w:.0f} W")
        return f"soak on {self._device.id}: {', '.join(parts)}, {self._account.products:,} products checked"
