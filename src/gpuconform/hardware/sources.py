"""The workload's CUDA sources, and faults to plant in them."""

from pathlib import Path

from gpuconform.device.cuda import Source, read_source

FOLDER = Path(__file__).parent
CELLS = 4
ROUNDS = 4

# Name, file, old text, new text. None of them changes an address or a loop's bound.
MUTATIONS = (
    ("flushed-subnormals", "ieee.cu", "mul.rn.f32", "mul.rn.ftz.f32"),
    ("approximate-divide", "ieee.cu", "div.rn.f32", "div.full.f32"),
    ("truncating-conversion", "ieee.cu", "cvt.rn.bf16.f32", "cvt.rz.bf16.f32"),
    (
        "non-atomic-add",
        "atomics.cu",
        "return atomicAdd(cell, value);",
        "{ volatile Word* plain = cell; const Word old = *plain; *plain = old + value; return old; }",
    ),
    (
        "one-multiprocessor-flips-a-bit",
        "mma.cu",
        "__float_as_uint(sums[i])",
        "__float_as_uint(sums[i]) ^ unsigned(multiprocessor() == 7 && step == 5)",
    ),
)


def mma_source() -> Source:
    return read_source(FOLDER / "mma.cu")


def ieee_source() -> Source:
    return read_source(FOLDER / "ieee.cu")


def atomics_source() -> Source:
    return read_source(FOLDER / "atomics.cu", CELLS=CELLS, ROUNDS=ROUNDS)


def all_sources() -> list[Source]:
    return [mma_source(), ieee_source(), atomics_source()]
