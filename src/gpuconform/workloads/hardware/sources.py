"""The hardware checks' CUDA sources."""

from pathlib import Path

from gpuconform.device.cuda import Source, read_source

FOLDER = Path(__file__).parent
CELLS = 4
ROUNDS = 4


def mma_source() -> Source:
    return read_source(FOLDER / "mma.cu")


def ieee_source() -> Source:
    return read_source(FOLDER / "ieee.cu")


def atomics_source() -> Source:
    return read_source(FOLDER / "atomics.cu", CELLS=CELLS, ROUNDS=ROUNDS)


def all_sources() -> list[Source]:
    return [mma_source(), ieee_source(), atomics_source()]
