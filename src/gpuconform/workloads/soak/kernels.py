"""The soak's four steps in CUDA, and their CPU implementations."""

from pathlib import Path

import numpy as np
import torch

from gpuconform.device.cuda import THREADS_PER_BLOCK, Source, architecture_on, multiprocessors_of, read_source
from gpuconform.workloads.soak.log import MAX_MISMATCHES, UNKNOWN, Log
from gpuconform.workloads.soak.patterns import Pattern, PatternKind

FOLDER = Path(__file__).parent
TILE = 128
MAX_STAGES = 3
STAGE_BYTES = 2 * TILE * 128
BLOCKS_PER_MULTIPROCESSOR = 16


def patterns_source() -> Source:
    return read_source(
        FOLDER / "patterns.cu",
        MAX_MISMATCHES=MAX_MISMATCHES,
        UNKNOWN=UNKNOWN,
        WALKING=PatternKind.WALKING,
        RANDOM=PatternKind.RANDOM,
    )


def products_source(stages: int = MAX_STAGES) -> Source:
    return read_source(
        FOLDER / "products.cu", MAX_MISMATCHES=MAX_MISMATCHES, UNKNOWN=UNKNOWN, TILE=TILE, STAGES=stages, BF16=False
    )


class CudaKernels:
    def __init__(self, device: torch.device) -> None:
        self.device, self.log = device, Log(device)
        self._grid = multiprocessors_of(device) * BLOCKS_PER_MULTIPROCESSOR, THREADS_PER_BLOCK
        stages = min(MAX_STAGES, architecture_on(device).block_shared_bytes // STAGE_BYTES)
        self._products, self._shared_bytes = products_source(stages), stages * STAGE_BYTES

    def write_pattern(self, words: torch.Tensor, pattern: Pattern, origin: int) -> None:
        described = (len(words) // 2, int(pattern.kind), origin, pattern.inversion)
        patterns_source().launch("write_pattern", *self._grid, words, *described)

    def check_pattern(self, words: torch.Tensor, pattern: Pattern, origin: int) -> None:
        described = (len(words) // 2, int(pattern.kind), origin, pattern.inversion)
        patterns_source().launch("check_pattern", *self._grid, words, *described, self.log.words)

    def multiply(self, a: torch.Tensor, b: torch.Tensor, y: torch.Tensor, writers: torch.Tensor) -> None:
        grid = writers.numel(), THREADS_PER_BLOCK
        self._products.launch("multiply", *grid, a, b, y, writers, *b.shape, shared_bytes=self._shared_bytes)

    def check_outputs(self, y: torch.Tensor, table: torch.Tensor, writers: torch.Tensor | None) -> None:
        self._products.launch("check_outputs", *self._grid, y, table, writers, *y.shape, *table.shape, self.log.words)


class CpuKernels:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.log = Log(self.device)

    def write_pattern(self, words: torch.Tensor, pattern: Pattern, origin: int) -> None:
        words.numpy()[:] = pattern.words(origin, len(words))

    def check_pattern(self, words: torch.Tensor, pattern: Pattern, origin: int) -> None:
        self.log.compare_on_cpu(words.numpy(), pattern.words(origin, len(words)))

    def multiply(self, a: torch.Tensor, b: torch.Tensor, y: torch.Tensor, writers: torch.Tensor) -> None:
        """Uses no BLAS, so that it is independent of the library here too."""
        np.einsum("ik,jk->ij", a.numpy(), b.numpy(), out=y.numpy())

    def check_outputs(self, y: torch.Tensor, table: torch.Tensor, writers: torch.Tensor | None) -> None:
        beyond = [(0, size - period) for size, period in zip(y.shape, table.shape, strict=True)]
        self.log.compare_on_cpu(y.numpy(), np.pad(table.numpy(), beyond, mode="wrap"))
        y.fill_(torch.nan)


Kernels = CudaKernels | CpuKernels
