"""The instructions of the tensor cores and the formats of their operands. tensor_cores.cuh issues them."""

from dataclasses import dataclass
from pathlib import Path

import torch

from gpuconform.device.architectures import Architecture
from gpuconform.device.cuda import Source, read_source

ROW_BYTES = 32
"""One instruction sums this many bytes of a row, whatever the format."""


@dataclass(frozen=True)
class OperandFormat:
    name: str
    dtype: torch.dtype
    first_capability: tuple[int, int]

    @property
    def terms(self) -> int:
        """The number of products in each sum of one instruction."""
        return ROW_BYTES // self.dtype.itemsize

    def exists_on(self, architecture: Architecture) -> bool:
        return architecture.capability >= self.first_capability


FORMATS = (
    OperandFormat("fp16", torch.float16, (7, 5)),
    OperandFormat("bf16", torch.bfloat16, (8, 0)),
    OperandFormat("tf32", torch.float32, (8, 0)),
    OperandFormat("e4m3", torch.float8_e4m3fn, (8, 9)),
    OperandFormat("e5m2", torch.float8_e5m2, (8, 9)),
    OperandFormat("int8", torch.int8, (7, 5)),
)
"""They are in the order of enum Format in tensor_cores.cuh."""

MMA_SYNC, WGMMA = INSTRUCTIONS = ("mma.sync", "wgmma")


def instructions_on(architecture: Architecture) -> tuple[str, ...]:
    return INSTRUCTIONS if architecture.has_wgmma else (MMA_SYNC,)


def specialized_source(path: Path, instruction: str, format_: OperandFormat, **constants: int) -> Source:
    """Read a source that includes tensor_cores.cuh, for one instruction and one format."""
    wgmma = instruction == WGMMA
    target = "sm_90a" if wgmma else None
    return read_source(path, target, WGMMA=wgmma, FORMAT=FORMATS.index(format_), BF16=False, **constants)
