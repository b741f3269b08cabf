"""The work that a soak did and the rates that it sustained, as findings and as a line for the user."""

from dataclasses import dataclass, field

from gpuconform.core.finding import Finding
from gpuconform.workloads.soak import arena, products
from gpuconform.workloads.soak.case import SoakCase


@dataclass
class Spent:
    """On one activity, in turns that found nothing wrong. `count` is of products, or of passes over the memory."""

    turns: int = 0
    count: int = 0
    time_s: float = 0.0

    def add(self, count: int, time_s: float) -> None:
        self.turns, self.count, self.time_s = self.turns + 1, self.count + count, self.time_s + time_s


@dataclass
class Account:
    """The `bare` products are the library's with no check. They count neither as work nor as time."""

    case: SoakCase
    library: str
    tested_bytes: int
    by_library: Spent = field(default_factory=Spent)
    by_us: Spent = field(default_factory=Spent)
    bare: Spent = field(default_factory=Spent)
    memory: Spent = field(default_factory=Spent)
    failure: Finding | None = None

    @property
    def products(self) -> int:
        return self.by_library.count + self.by_us.count

    @property
    def time_s(self) -> float:
        return self.by_library.time_s + self.by_us.time_s + self.memory.time_s

    @property
    def is_complete(self) -> bool:
        return not self.failure and all(spent.count for spent in (self.by_library, self.by_us, self.bare, self.memory))

    @property
    def product_us(self) -> float:
        """The whole time for each checked product, the memory's turns included."""
        return self.time_s / self.products * 1e6

    def findings(self) -> list[Finding]:
        amounts: dict[str, float] = {
            "seconds soaked": self.time_s,
            "products checked": self.products,
            "products checked from our own kernel": self.by_us.count,
            "outputs checked": self.products * self.case.shape.m * self.case.shape.n,
            "bytes of memory tested": self.tested_bytes,
            "passes over the memory": self.memory.count,
        }
        if self.is_complete:
            verdicts = [Finding(products.CHECK), Finding(arena.CHECK)]
            amounts |= {
                "TFLOP/s sustained": self._sustained,
                "TFLOP/s of the bare library": self._bare_rate,
                "part of the bare library's rate": self._sustained / self._bare_rate,
                "GB/s of patterns": 2 * self.tested_bytes * self.memory.count / self.memory.time_s / 1e9,
            }
        else:
            verdicts = [self.failure or Finding("work done", failure="the soak ended before it had done each kind")]
        return [*verdicts, *(Finding(name, amount=amount, remark=True) for name, amount in amounts.items())]

    def __str__(self) -> str:
        work = f"{self.products:,} products ({self.by_us.count:,} by our own kernel) and {self.memory.count:,} passes "
        work += f"over {self.tested_bytes / 2**20:,.0f} MiB were right in {self.time_s:,.1f} s"
        if not self.is_complete:
            return f"before it failed, {work}"
        rate, digits = self._sustained, 1 if self._sustained >= 10 else 3
        against = f"{rate / self._bare_rate:.0%} of {self.library}'s {self._bare_rate:,.{digits}f} with no check"
        return f"{work}; {rate:,.{digits}f} TFLOP/s sustained, {against}"

    @property
    def _sustained(self) -> float:
        return self.case.shape.operations / self.product_us / 1e6

    @property
    def _bare_rate(self) -> float:
        return self.case.shape.operations * self.bare.count / self.bare.time_s / 1e12
