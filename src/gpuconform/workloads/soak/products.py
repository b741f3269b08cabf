"""The products under test: by the library for the load, and by our own kernel to name multiprocessors."""

from collections import Counter

import torch

from gpuconform.core.finding import Finding
from gpuconform.numerics.known_product import known_product
from gpuconform.workloads.soak.case import SoakCase
from gpuconform.workloads.soak.kernels import TILE, Kernels
from gpuconform.workloads.soak.log import UNKNOWN, CheckResult, Mismatch

CHECK = "exact products"
OPERAND_LIMITS = ((63, 31), (2047, 1), (1, 2047))
"""Exact sums leave 11 or 12 bits for both factors together, so these give each of them all of fp16's in turn."""

RETRIES = 16
MAX_SHOWN = 4
MAX_NAMED = 8


class Products:
    def __init__(self, case: SoakCase, kernels: Kernels, seed: int) -> None:
        shape, device = case.shape, kernels.device
        self._on_host = [known_product(shape, limits, case.dtype, seed) for limits in OPERAND_LIMITS]
        self._known = [known.to(device) for known in self._on_host]
        self._kernels, self._operand_set = kernels, 0
        self.a, self.b = self._known[0].operands()
        self.y = torch.full((shape.m, shape.n), torch.nan, device=device)
        self._unchecked_y = torch.empty_like(self.y, dtype=case.dtype)
        self._writers = torch.full((shape.m // TILE, shape.n // TILE), UNKNOWN, dtype=torch.int32, device=device)
        self.library = "cuBLAS" if self.y.is_cuda else "torch"

    def take_operands(self, turn: int) -> None:
        self._operand_set = turn % len(OPERAND_LIMITS)
        self.a, self.b = self._known[self._operand_set].operands()

    def unchecked(self, count: int) -> None:
        """Runs the library's usual product with no check, to give the rate that the soak's is compared with."""
        for _ in range(count):
            torch.mm(self.a, self.b.T, out=self._unchecked_y)

    def checked(self, count: int, ours: bool) -> Finding | None:
        """Runs and checks `count` products, by our kernel or by the library. Returns the failure, if there is one."""
        outcome = self._run(count, ours)
        return None if outcome.is_clean else Finding(CHECK, failure=self._explain(outcome, count, ours))

    def multiply(self, ours: bool) -> None:
        if ours:
            # A tile that is never made must not be blamed on its earlier writer.
            self._writers.fill_(UNKNOWN)
            self._kernels.multiply(self.a, self.b, self.y, self._writers)
        elif self.y.is_cuda:
            # Rounded to fp16, an output would hide an error in the low bits of its sum.
            torch.mm(self.a, self.b.T, out_dtype=torch.float32, out=self.y)
        else:
            torch.mm(self.a.float(), self.b.float().T, out=self.y)

    def _run(self, count: int, ours: bool) -> CheckResult:
        for _ in range(count):
            self.multiply(ours)
            self._kernels.check_outputs(self.y, self._known[self._operand_set].table, self._writers if ours else None)
        return self._kernels.log.take(count * self.y.numel())

    def _explain(self, outcome: CheckResult, count: int, ours: bool) -> str:
        names = {True: "our own kernel", False: self.library}
        lines = [f"of the outputs of {count} × a product by {names[ours]}, {outcome}"]
        lines += [self._describe(one, ours) for one in outcome.mismatches[:MAX_SHOWN]]
        lines += [f"Wrong outputs came from {writers}"] if (writers := _writers_of(outcome)) else []
        if damaged := self._damaged():
            lines.append(f"In memory, {damaged} no longer as the host made it, so the arithmetic may be sound")
        for by_our_kernel in (ours, not ours):
            retry = self._run(RETRIES, by_our_kernel)
            writers = _writers_of(retry)
            line = f"A retry of {RETRIES} products by {names[by_our_kernel]} {retry.as_a_retry_of(outcome)}"
            lines.append(line + (f", from {writers}" if writers else ""))
        return "\n".join(lines)

    def _describe(self, one: Mismatch, ours: bool) -> str:
        row, column = divmod((one.address - self.y.data_ptr()) // self.y.element_size(), self.y.shape[1])
        line = f"address {one.address:#x}, row {row}, column {column}: {one.bits(32)}"
        if one.reader == UNKNOWN:
            return line
        why = "its block moved or never ended" if ours else f"{self.library} does not tell"
        writer = f"an unknown multiprocessor ({why})" if one.writer == UNKNOWN else f"multiprocessor {one.writer}"
        return f"{line}; computed by {writer}, checked by multiprocessor {one.reader}"

    def _damaged(self) -> str:
        """Wrong operands or a wrong table would put the blame on sound multiprocessors."""
        made = self._on_host[self._operand_set]
        held = {"operand a": self.a, "operand b": self.b, "the table of answers": self._known[self._operand_set].table}
        pairs = zip(held.items(), (*made.operands(), made.table), strict=True)
        damaged = [name for (name, tensor), original in pairs if not torch.equal(tensor.cpu(), original)]
        return f"{' and '.join(damaged)} {'is' if len(damaged) == 1 else 'are'}" if damaged else ""


def _writers_of(outcome: CheckResult) -> str:
    counts = Counter(one.writer for one in outcome.mismatches if one.writer != UNKNOWN)
    if not counts:
        return ""
    named = ", ".join(str(writer) for writer, _ in counts.most_common(MAX_NAMED))
    more = f" and {len(counts) - MAX_NAMED} more" if len(counts) > MAX_NAMED else ""
    return f"multiprocessor{'s' * (len(counts) > 1)} {named}{more}, going by the {len(outcome.mismatches)} kept"
