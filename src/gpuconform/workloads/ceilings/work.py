"""The work behind each ceiling, with the answer that it must leave.

A baseline holds a hash of its ceiling's repr, so renaming a ceiling's class or field invalidates every stored one.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.cuda import Source, architecture_on, read_source
from gpuconform.device.precision import fp32_precision, fp32_sums
from gpuconform.numerics.draws import HOST
from gpuconform.numerics.known_product import ProductShape, known_product

LOADS = 8
WORDS_PER_WARP = LOADS * 32 * 4
DRAWN_ROWS = 1021
"""A prime, so that rows whose addresses differ in one bit come from different draws."""

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
OPERAND_LIMITS = (63, 31)
FP32_OPERAND_LIMITS = (4095, 1)
"""These need one bit more than TF32 keeps, so that a drop to TF32 is a wrong answer and not a gain in speed."""


@dataclass(frozen=True)
class CheckedCall:
    """`call` writes `output`, which must then equal `expected`."""

    call: Callable[[], object]
    output: torch.Tensor
    expected: torch.Tensor

    def poison(self) -> None:
        self.output.copy_(self.expected * torch.nan if self.output.is_floating_point() else ~self.expected)


@dataclass(frozen=True)
class Traffic:
    """A ceiling that is measured in bytes moved."""

    id: str
    size_bytes: int

    unit = "GB/s"

    def rate(self, time_us: float) -> float:
        return self.size_bytes / time_us / 1e3

    def rows(self, device: torch.device, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns rows of random words, since memory that compresses would move zeros faster, and the host's sums.

        The host draws only the first rows. They repeat, and each has its own number added so that no two are equal.
        """
        drawn = np.random.PCG64(seed).random_raw((DRAWN_ROWS, WORDS_PER_WARP // 2)).view(np.int32)
        numbers = torch.arange(self.size_bytes // (4 * WORDS_PER_WARP), dtype=torch.int32)
        sums = torch.from_numpy(drawn.sum(axis=1, dtype=np.int32))[numbers % DRAWN_ROWS] + numbers * WORDS_PER_WARP
        numbers = numbers.to(device)
        return torch.from_numpy(drawn).to(device)[numbers % DRAWN_ROWS].add_(numbers[:, None]), sums


class Read(Traffic):
    def work(self, device: torch.device, seed: int) -> CheckedCall:
        words, expected = self.rows(device, seed)
        sums = torch.empty_like(expected, device=device)
        add_up = add_up_on_cuda if words.is_cuda else _add_up_on_cpu
        return CheckedCall(functools.partial(add_up, words, sums), sums, expected.to(device))


@dataclass(frozen=True)
class Transfer(Traffic):
    """A copy between pinned host memory and the device."""

    to_device: bool

    def work(self, device: torch.device, seed: int) -> CheckedCall:
        words, _ = self.rows(HOST, seed)
        ends = words.pin_memory(), words.to(device)
        source, target = ends if self.to_device else reversed(ends)
        return CheckedCall(lambda: target.copy_(source, non_blocking=True), target, words.to(target.device))


@dataclass(frozen=True)
class Matrix:
    """A matrix product by the device's BLAS library."""

    precision: str
    shape: ProductShape

    unit = "TFLOP/s"

    @property
    def id(self) -> str:
        return f"matrix-{self.precision}"

    def rate(self, time_us: float) -> float:
        return self.shape.operations / time_us / 1e6

    def require_format(self, device: torch.device) -> None:
        """Where a GPU lacks the format, its library multiplies in fp32, which says nothing of the format."""
        if device.type == "cuda":
            architecture = architecture_on(device)
            if not {"tf32": architecture.has_tf32, "bf16": architecture.has_bf16}.get(self.precision, True):
                raise NotApplicable(f"{architecture.name} has no {self.precision}")

    def work(self, device: torch.device, seed: int) -> CheckedCall:
        self.require_format(device)
        dtype, limits = DTYPES[self.precision], FP32_OPERAND_LIMITS if self.precision == "fp32" else OPERAND_LIMITS
        known = known_product(self.shape, limits, dtype, seed).to(device)
        (a, b), expected = known.operands(), known.answer().to(dtype)
        output = torch.empty_like(expected)
        allowed: Literal["ieee", "tf32"] = "tf32" if self.precision == "tf32" else "ieee"

        def multiply() -> None:
            with fp32_precision(allowed), fp32_sums():
                torch.mm(a, b.T, out=output)

        return CheckedCall(multiply, output, expected)


Ceiling = Read | Transfer | Matrix


def source() -> Source:
    return read_source(Path(__file__).with_name("read.cu"), LOADS=LOADS)


def add_up_on_cuda(words: torch.Tensor, sums: torch.Tensor) -> None:
    """The rows must fill whole blocks."""
    source().launch_each("add_up", len(sums) * 32, words, sums)


def _add_up_on_cpu(words: torch.Tensor, sums: torch.Tensor) -> None:
    torch.sum(words, dim=1, dtype=torch.int32, out=sums)
