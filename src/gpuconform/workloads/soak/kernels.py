"""The soak's four steps in CUDA, and their CPU implementations."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gpuconform.device.cuda import THREADS_PER_BLOCK, Source, architecture_on, multiprocessors_of, read_source
from gpuconform.device.tensor_cores import FORMATS, OperandFormat, instructions_on, specialized_source
from gpuconform.workloads.soak.log import MAX_MISMATCHES, UNKNOWN, Log
from gpuconform.workloads.soak.patterns import Pattern, PatternKind

FOLDER = Path(__file__).parent
TILE = 128
MAX_STAGES = 3
STAGE_BYTES = 2 * TILE * 128
BLOCKS_PER_MULTIPROCESSOR = 16
POISON = 0x7FFFFFFF
"""What a checked output is replaced by: a NaN in fp32, and in int32 more than any sum."""

_FORMAT_OF = {format_.dtype: format_ for format_ in FORMATS}


def patterns_source() -> Source:
    return read_source(
        FOLDER / "patterns.cu",
        MAX_MISMATCHES=MAX_MISMATCHES,
        UNKNOWN=UNKNOWN,
        WALKING=PatternKind.WALKING,
        RANDOM=PatternKind.RANDOM,
    )


def products_source(instruction: str, format_: OperandFormat, stages: int = MAX_STAGES) -> Source:
    constants = {"MAX_MISMATCHES": MAX_MISMATCHES, "UNKNOWN": UNKNOWN, "TILE": TILE, "STAGES": stages}
    return specialized_source(FOLDER / "products.cu", instruction, format_, **constants)


def outputs_source() -> Source:
    return read_source(FOLDER / "outputs.cu", MAX_MISMATCHES=MAX_MISMATCHES, UNKNOWN=UNKNOWN, TILE=TILE, POISON=POISON)


class CudaKernels:
    def __init__(self, device: torch.device) -> None:
        self.device, self.log = device, Log(device)
        self._grid = multiprocessors_of(device) * BLOCKS_PER_MULTIPROCESSOR, THREADS_PER_BLOCK
        architecture = architecture_on(device)
        self.instructions = instructions_on(architecture)
        self.formats = tuple(format_ for format_ in FORMATS if format_.exists_on(architecture))
        self._stages = min(MAX_STAGES, architecture.block_shared_bytes // STAGE_BYTES)

    def write_pattern(self, words: Tensor, pattern: Pattern, origin: int) -> None:
        described = (len(words) // 2, int(pattern.kind), origin, pattern.inversion)
        patterns_source().launch("write_pattern", *self._grid, words, *described)

    def check_pattern(self, words: Tensor, pattern: Pattern, origin: int) -> None:
        described = (len(words) // 2, int(pattern.kind), origin, pattern.inversion)
        patterns_source().launch("check_pattern", *self._grid, words, *described, self.log.words)

    def multiply(self, instruction: str, a: Tensor, b: Tensor, y: Tensor, writers: Tensor) -> None:
        source = products_source(instruction, _FORMAT_OF[a.dtype], self._stages)
        grid, sizes = (writers.numel(), THREADS_PER_BLOCK), (len(b), b.shape[1] * b.itemsize)
        source.launch("multiply", *grid, a, b, y, writers, *sizes, shared_bytes=self._stages * STAGE_BYTES)

    def check_outputs(self, y: Tensor, table: Tensor, writers: Tensor | None) -> None:
        described = (*y.shape, *table.shape, int(not y.is_floating_point()))
        outputs_source().launch("check_outputs", *self._grid, y, table, writers, *described, self.log.words)


class CpuKernels:
    instructions = ("einsum",)
    formats = FORMATS

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.log = Log(self.device)

    def write_pattern(self, words: Tensor, pattern: Pattern, origin: int) -> None:
        words.numpy()[:] = pattern.words(origin, len(words))

    def check_pattern(self, words: Tensor, pattern: Pattern, origin: int) -> None:
        self.log.compare_on_cpu(words.numpy(), pattern.words(origin, len(words)))

    def multiply(self, instruction: str, a: Tensor, b: Tensor, y: Tensor, writers: Tensor) -> None:
        """Uses no BLAS, so that it is independent of the library here too."""
        np.einsum("ik,jk->ij", a.to(y.dtype).numpy(), b.to(y.dtype).numpy(), out=y.numpy())

    def check_outputs(self, y: Tensor, table: Tensor, writers: Tensor | None) -> None:
        beyond = [(0, size - period) for size, period in zip(y.shape, table.shape, strict=True)]
        self.log.compare_on_cpu(y.numpy(), np.pad(table.numpy(), beyond, mode="wrap"))
        y.view(torch.int32).fill_(POISON)


Kernels = CudaKernels | CpuKernels
