"""The log of the checking kernels. It stays on the device until a turn is over, so they never wait for the host."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

MAX_MISMATCHES = 64
UNKNOWN = -1
COUNTERS = 3


@dataclass(frozen=True, order=True)
class Mismatch:
    """One wrong value. `writer` is the multiprocessor that computed it, and `reader` the one that checked it."""

    address: int
    expected: int
    got: int
    writer: int = UNKNOWN
    reader: int = UNKNOWN

    def bits(self, width: int) -> str:
        """Describes both values, and which bits differ."""
        expected, got = (value % 2**width for value in (self.expected, self.got))
        differing = [bit for bit in range(width) if (expected ^ got) >> bit & 1]
        which = f"bit {differing[0]} differs" if len(differing) == 1 else f"{len(differing)} bits differ"
        return f"expected 0x{expected:0{width // 4}x}, got 0x{got:0{width // 4}x} ({which})"


@dataclass(frozen=True)
class CheckResult:
    """What the checks found among `total` values. `mismatches` holds some of the wrong ones, by address."""

    total: int
    right: int
    wrong: int
    mismatches: tuple[Mismatch, ...]

    @property
    def is_clean(self) -> bool:
        return self.right == self.total and not self.wrong

    def __str__(self) -> str:
        counted = self.right + self.wrong
        missed = f", and the check met {counted:,} of them" if counted != self.total else ""
        return f"{self.wrong:,} of {self.total:,} are wrong{missed}"

    def as_a_retry_of(self, first: "CheckResult") -> str:
        if self.is_clean:
            return "does not repeat it"
        if {one.address for one in self.mismatches} & {one.address for one in first.mismatches}:
            return f"repeats it at the same address: {self}"
        return f"fails too, with no address in common among those kept: {self}"


class Log:
    """The host's handle on struct Log of log.cuh, which `words` holds."""

    def __init__(self, device: torch.device) -> None:
        self.words = torch.zeros(COUNTERS + MAX_MISMATCHES * len(fields(Mismatch)), dtype=torch.int64, device=device)

    def take(self, total: int) -> CheckResult:
        """Waits for the device, and clears the log."""
        right, wrong, logged = self.words[:COUNTERS].tolist()
        kept = self._mismatches[:logged].tolist() if logged else []
        self.words.zero_()
        return CheckResult(total, right, wrong, tuple(sorted(Mismatch(*row) for row in kept)))

    def compare_on_cpu(self, got: NDArray[Any], expected: NDArray[Any]) -> None:
        """Compares and logs as the kernels do. `got` must be contiguous."""
        wrong, bits = np.flatnonzero(got != expected), f"i{got.itemsize}"
        logged = int(self.words[COUNTERS - 1])
        for slot, index in zip(range(logged, MAX_MISMATCHES), wrong.tolist(), strict=False):
            values = (int(array.view(bits).flat[index]) for array in (expected, got))
            self._mismatches[slot] = torch.tensor([got.ctypes.data + index * got.itemsize, *values, UNKNOWN, UNKNOWN])
        self.words[:COUNTERS] += torch.tensor([got.size - len(wrong), len(wrong), len(wrong)])

    @property
    def _mismatches(self) -> torch.Tensor:
        return self.words[COUNTERS:].view(MAX_MISMATCHES, -1)
