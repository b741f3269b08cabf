"""The work that a soak did and the rates that it sustained, as findings and as a line for the user."""

from dataclasses import dataclass, field

from gpuconform.core.finding import Finding
from gpuconform.workloads.soak import memory, products
from gpuconform.workloads.soak.case import SoakCase

COMPARED_FORMAT = "fp16"
"""Every GPU has it, so its rate is the one that is compared with the bare library's, and between runs."""


@dataclass
class ActivityTotals:
    """What one activity did in the turns that found nothing wrong. `count` counts products, or passes over memory."""

    turns: int = 0
    count: int = 0
    time_s: float = 0.0

    def add(self, count: int, time_s: float) -> None:
        self.turns, self.count, self.time_s = self.turns + 1, self.count + count, self.time_s + time_s


@dataclass
class SoakResult:
    """What a soak did. The `unchecked` products only give the library's rate, and count neither as work nor as time."""

    case: SoakCase
    library: str
    tested_bytes: int
    by_library: ActivityTotals = field(default_factory=ActivityTotals)
    by_our_kernel: ActivityTotals = field(default_factory=ActivityTotals)
    unchecked: ActivityTotals = field(default_factory=ActivityTotals)
    memory: ActivityTotals = field(default_factory=ActivityTotals)
    by_format: dict[str, ActivityTotals] = field(default_factory=dict)
    """The checked products once more, by the name of their format."""
    failure: Finding | None = None

    @property
    def products(self) -> int:
        return self.by_library.count + self.by_our_kernel.count

    @property
    def time_s(self) -> float:
        return self.by_library.time_s + self.by_our_kernel.time_s + self.memory.time_s

    @property
    def is_complete(self) -> bool:
        kinds = (self.by_library, self.by_our_kernel, self.unchecked, self.memory, *self.by_format.values())
        return not self.failure and all(totals.count for totals in kinds)

    def product_us(self, format_name: str = COMPARED_FORMAT) -> float:
        """Returns the time per checked product, with its part of the memory's turns."""
        totals = self.by_format[format_name]
        return totals.time_s / totals.count * self.time_s / (self.time_s - self.memory.time_s) * 1e6

    def findings(self) -> list[Finding]:
        amounts: dict[str, float] = {
            "seconds soaked": self.time_s,
            "products checked": self.products,
            "products checked from our own kernel": self.by_our_kernel.count,
            "outputs checked": self.products * self.case.shape.m * self.case.shape.n,
            "bytes of memory tested": self.tested_bytes,
            "passes over the memory": self.memory.count,
        }
        if self.is_complete:
            verdicts = [Finding(products.CHECK), Finding(memory.CHECK)]
            amounts |= {
                "TFLOP/s sustained": self._sustained_rate(),
                "TFLOP/s of the bare library": self._unchecked_rate,
                "part of the bare library's rate": self._sustained_rate() / self._unchecked_rate,
                "GB/s of patterns": 2 * self.tested_bytes * self.memory.count / self.memory.time_s / 1e9,
            }
            others = [name for name in self.by_format if name != COMPARED_FORMAT]
            amounts |= {f"TFLOP/s sustained in {name}": self._sustained_rate(name) for name in others}
        else:
            verdicts = [self.failure or Finding("work done", failure="the soak ended before it had done each kind")]
        return [*verdicts, *(Finding(name, amount=amount, remark=True) for name, amount in amounts.items())]

    def __str__(self) -> str:
        work = f"{self.products:,} products in {', '.join(self.by_format)} "
        work += f"({self.by_our_kernel.count:,} by our own kernels) and "
        work += f"{self.memory.count:,} passes over {self.tested_bytes / 2**20:,.0f} MiB "
        work += f"were right in {self.time_s:,.1f} s"
        if not self.is_complete:
            return f"before it failed, {work}"
        rate, unchecked = self._sustained_rate(), self._unchecked_rate
        digits = 1 if rate >= 10 else 3
        against = f"{rate / unchecked:.0%} of {self.library}'s {unchecked:,.{digits}f} with no check"
        return f"{work}; {rate:,.{digits}f} TFLOP/s sustained in {COMPARED_FORMAT}, {against}"

    def _sustained_rate(self, format_name: str = COMPARED_FORMAT) -> float:
        return self.case.shape.operations / self.product_us(format_name) / 1e6

    @property
    def _unchecked_rate(self) -> float:
        return self.case.shape.operations * self.unchecked.count / self.unchecked.time_s / 1e12
