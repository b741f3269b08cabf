"""The hardware checks' CUDA sources."""

from pathlib import Path

from gpuconform.device.cuda import Source, read_source
from gpuconform.device.tensor_cores import OperandFormat, specialized_source

FOLDER = Path(__file__).parent
CELLS = 4
ROUNDS = 4


def mma_source(instruction: str, format_: OperandFormat) -> Source:
    return specialized_source(FOLDER / "mma.cu", instruction, format_)


def ieee_source() -> Source:
    return read_source(FOLDER / "ieee.cu")


def atomics_source() -> Source:
    return read_source(FOLDER / "atomics.cu", CELLS=CELLS, ROUNDS=ROUNDS)
