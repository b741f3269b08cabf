"""The products under test: by the library for the load, and by our own kernels to name multiprocessors."""

from collections import Counter
from dataclasses import dataclass

import torch

from gpuconform.core.finding import Finding
from gpuconform.device.tensor_cores import OperandFormat
from gpuconform.numerics.known_product import known_product
from gpuconform.workloads.soak.case import SoakCase
from gpuconform.workloads.soak.kernels import POISON, TILE, Kernels
from gpuconform.workloads.soak.log import UNKNOWN, CheckResult, Mismatch

CHECK = "exact products"
OPERAND_LIMITS = {
    "fp16": ((63, 31), (2047, 1), (1, 2047)),
    "bf16": ((255, 7), (7, 255)),
    "tf32": ((2047, 1), (1, 2047)),
    "e4m3": ((7, 3), (15, 1), (1, 15)),
    "e5m2": ((7, 3), (3, 7)),
    "int8": ((127, 127),),
}
"""Exact sums leave few bits for both factors together, so these give each of them all of its format's in turn."""

RETRIES = 16
MAX_SHOWN = 4
MAX_NAMED = 8


@dataclass(frozen=True)
class OperandSet:
    format: OperandFormat
    limits: tuple[int, int]

    @property
    def is_in_the_library(self) -> bool:
        """cuBLAS has no product of two e5m2 matrices."""
        return self.format.name != "e5m2"


class Products:
    """Where a method takes an `instruction`, that chooses one of our own kernels, and None chooses the library."""

    def __init__(self, case: SoakCase, kernels: Kernels, seed: int) -> None:
        shape, device = case.shape, kernels.device
        self.sets = [OperandSet(one, limits) for one in kernels.formats for limits in OPERAND_LIMITS[one.name]]
        self._on_host = {one: known_product(shape, one.limits, one.format.dtype, seed) for one in self.sets}
        self._known = {one: known.to(device) for one, known in self._on_host.items()}
        self._kernels = kernels
        # Nothing large is allocated later, since the memory patterns take the rest of the device.
        row_words = shape.k * max(one.dtype.itemsize for one in kernels.formats) // 8
        self._buffers = [torch.empty(rows * row_words, dtype=torch.int64, device=device) for rows in (shape.m, shape.n)]
        self._outputs = torch.full((shape.m, shape.n), POISON, dtype=torch.int32, device=device)
        self._unchecked_y = torch.empty_like(self._outputs, dtype=torch.float16)
        self._writers = torch.full((shape.m // TILE, shape.n // TILE), UNKNOWN, dtype=torch.int32, device=device)
        self._one = torch.ones((), dtype=torch.float32, device=device)
        self.library = "cuBLAS" if device.type == "cuda" else "torch"
        self.take_operands(self.sets[0])

    def take_operands(self, operands: OperandSet) -> None:
        known, self._set = self._known[operands], operands
        self.a, self.b = known.operands(self._buffers)
        self.y = self._outputs.view(known.table.dtype)

    def unchecked(self, count: int) -> None:
        """Runs the library's usual fp16 product with no check, to give the rate that the soak's is compared with."""
        for _ in range(count):
            if self.y.is_cuda:
                torch.mm(self.a, self.b.T, out=self._unchecked_y)
            else:
                torch.mm(self.a.float(), self.b.float().T)

    def checked(self, count: int, instruction: str | None) -> Finding | None:
        """Runs and checks `count` products. Returns the failure, if there is one."""
        outcome = self._run(count, instruction)
        return None if outcome.is_clean else Finding(CHECK, failure=self._explain(outcome, count, instruction))

    def multiply(self, instruction: str | None) -> None:
        a, b, y = self.a, self.b.T, self.y
        if instruction:
            # A tile that is never made must not be blamed on its earlier writer.
            self._writers.fill_(UNKNOWN)
            self._kernels.multiply(instruction, a, self.b, y, self._writers)
        elif not y.is_cuda or a.dtype == y.dtype:
            torch.mm(a.to(y.dtype), b.to(y.dtype), out=y)
        elif a.dtype == torch.int8:
            torch._int_mm(a, b, out=y)
        elif a.itemsize == 1:
            torch._scaled_mm(a, b, self._one, self._one, out_dtype=y.dtype, out=y)
        else:
            # Rounded to 16 bits, an output would hide an error in the low bits of its sum.
            torch.mm(a, b, out_dtype=y.dtype, out=y)

    def _run(self, count: int, instruction: str | None) -> CheckResult:
        for _ in range(count):
            self.multiply(instruction)
            self._kernels.check_outputs(self.y, self._known[self._set].table, self._writers if instruction else None)
        return self._kernels.log.take(count * self.y.numel())

    def _name(self, instruction: str | None) -> str:
        return f"our {instruction} kernel" if instruction else self.library

    def _explain(self, outcome: CheckResult, count: int, instruction: str | None) -> str:
        product = f"a product in {self._set.format.name} by {self._name(instruction)}"
        lines = [f"of the outputs of {count} × {product}, {outcome}"]
        lines += [self._describe(one, instruction) for one in outcome.mismatches[:MAX_SHOWN]]
        lines += [f"Wrong outputs came from {writers}"] if (writers := _writers_of(outcome)) else []
        if damaged := self._damaged():
            lines.append(f"In memory, {damaged} no longer as the host made it, so the arithmetic may be sound")
        library = [None] if self._set.is_in_the_library else []
        for again in dict.fromkeys([instruction, *library, *self._kernels.instructions]):
            retry = self._run(RETRIES, again)
            writers = _writers_of(retry)
            line = f"A retry of {RETRIES} products by {self._name(again)} {retry.as_a_retry_of(outcome)}"
            lines.append(line + (f", from {writers}" if writers else ""))
        return "\n".join(lines)

    def _describe(self, one: Mismatch, instruction: str | None) -> str:
        row, column = divmod((one.address - self.y.data_ptr()) // self.y.element_size(), self.y.shape[1])
        line = f"address {one.address:#x}, row {row}, column {column}: {one.bits(32)}"
        if one.reader == UNKNOWN:
            return line
        why = "its block moved or never ended" if instruction else f"{self.library} does not tell"
        writer = f"an unknown multiprocessor ({why})" if one.writer == UNKNOWN else f"multiprocessor {one.writer}"
        return f"{line}; computed by {writer}, checked by multiprocessor {one.reader}"

    def _damaged(self) -> str:
        """Wrong operands or a wrong table would put the blame on sound multiprocessors."""
        made = self._on_host[self._set]
        operands = made.operands()
        held = {"operand a": self.a, "operand b": self.b, "the table of answers": self._known[self._set].table}
        damaged = [
            name
            for (name, tensor), original in zip(held.items(), (*operands, made.table), strict=True)
            if not torch.equal(tensor.view(torch.int32).cpu(), original.view(torch.int32))
        ]
        return f"{' and '.join(damaged)} {'is' if len(damaged) == 1 else 'are'}" if damaged else ""


def _writers_of(outcome: CheckResult) -> str:
    counts = Counter(one.writer for one in outcome.mismatches if one.writer != UNKNOWN)
    if not counts:
        return ""
    named = ", ".join(str(writer) for writer, _ in counts.most_common(MAX_NAMED))
    more = f" and {len(counts) - MAX_NAMED} more" if len(counts) > MAX_NAMED else ""
    return f"multiprocessor{'s' * (len(counts) > 1)} {named}{more}, going by the {len(outcome.mismatches)} kept"
