"""The memory under test. A pattern stays in it while the products heat the card, and is checked afterwards."""

from collections.abc import Callable

import torch

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import BusyOrThrottled
from gpuconform.device import errors
from gpuconform.workloads.soak.case import SoakCase
from gpuconform.workloads.soak.kernels import Kernels
from gpuconform.workloads.soak.log import UNKNOWN, CheckResult, Mismatch
from gpuconform.workloads.soak.patterns import Pattern

CHECK = "memory patterns"
FRACTION_OF_FREE = 0.9
SPARE_BYTES = 2**30
"""This much is left free for the operands while they change, and for what the driver loads late."""

MAX_MISMATCHES_SHOWN = 4


def chunks_that_fit(chunk_bytes: int, device: torch.device) -> int:
    torch.cuda.empty_cache()
    if others := errors.bytes_held_by_others():
        raise BusyOrThrottled(f"other processes hold {others / 2**30:.1f} GiB, which the soak could not test")
    free_bytes, _ = torch.cuda.mem_get_info(device)
    # An integrated GPU's memory is also the host's.
    fraction = 0.5 if torch.cuda.get_device_properties(device).is_integrated else FRACTION_OF_FREE
    count = int(min(fraction * free_bytes, free_bytes - SPARE_BYTES)) // chunk_bytes
    if count < 1:
        raise BusyOrThrottled(
            f"{free_bytes / 2**20:,.0f} MiB are free beside the products, too little for memory patterns"
        )
    return count


class PatternMemory:
    """Allocates the memory and writes the first pattern. A failed allocation raises: it never settles for less."""

    def __init__(self, case: SoakCase, kernels: Kernels, seed: int) -> None:
        count = case.chunks or chunks_that_fit(case.chunk_bytes, kernels.device)
        self.chunks = [
            torch.empty(case.chunk_bytes // 8, dtype=torch.int64, device=kernels.device) for _ in range(count)
        ]
        self.size_bytes, self.pattern = count * case.chunk_bytes, Pattern(0, seed)
        self._kernels, self._chunk_bytes = kernels, case.chunk_bytes
        self.write()

    def write(self) -> None:
        self._on_each_chunk(self._kernels.write_pattern)

    def check_and_advance(self) -> Finding | None:
        """Checks the pattern and writes the next. Returns the failure, if there is one."""
        if not (result := self._check()).is_clean:
            return Finding(CHECK, failure=self._explain(result))
        self.pattern = Pattern(self.pattern.number + 1, self.pattern.seed)
        self.write()
        return None

    def _check(self) -> CheckResult:
        self._on_each_chunk(self._kernels.check_pattern)
        return self._kernels.log.take(self.size_bytes // 8)

    def _on_each_chunk(self, kernel: Callable[[torch.Tensor, Pattern, int], None]) -> None:
        for number, chunk in enumerate(self.chunks):
            kernel(chunk, self.pattern, self.pattern.origin(chunk.data_ptr(), number * self._chunk_bytes))

    def _explain(self, result: CheckResult) -> str:
        read_again = self._check()
        self.write()
        return "\n".join(
            [
                f"of the 64-bit words in pass {self.pattern.number + 1} ({self.pattern}), {result}",
                *map(self._describe, result.mismatches[:MAX_MISMATCHES_SHOWN]),
                f"Reading again {read_again.as_a_retry_of(result)}",
                f"Writing and reading again {self._check().as_a_retry_of(result)}",
            ]
        )

    def _describe(self, word: Mismatch) -> str:
        offsets = (word.address - chunk.data_ptr() for chunk in self.chunks)
        inside = (n * self._chunk_bytes + offset for n, offset in enumerate(offsets) if 0 <= offset < self._chunk_bytes)
        where = "".join(f", byte {offset:,} of those tested" for offset in inside)
        reader = "" if word.reader == UNKNOWN else f"; read by multiprocessor {word.reader}, its writer is unknown"
        return f"address {word.address:#x}{where}: {word.bits(64)}{reader}"
