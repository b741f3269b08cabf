"""The decoder's CUDA sources, all in fp16."""

from pathlib import Path

from gpuconform.device.cuda import Source, read_source

FOLDER = Path(__file__).parent


def source(name: str, **constants: int) -> Source:
    return read_source(FOLDER / f"{name}.cu", BF16=0, **constants)


def all_sources() -> list[Source]:
    """Lists every file, and attention twice: for the smallest and the largest head, and for both sizes of block."""
    attention = [source("attention", HEAD=head, WARPS=warps) for head, warps in ((64, 16), (256, 8))]
    return [*map(source, ("norm", "activation", "tokens", "cache")), *attention]
