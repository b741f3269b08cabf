"""The sizes of a soak."""

from dataclasses import dataclass

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.numerics.known_product import ProductShape


@dataclass(frozen=True)
class SoakCase:
    """The soak tests `chunks` chunks of memory, or with None most of what is free. A turn lasts about `turn_s`."""

    shape: ProductShape
    chunk_bytes: int
    chunks: int | None
    turn_s: float

    @property
    def id(self) -> str:
        return f"m={self.shape.m}-n={self.shape.n}-k={self.shape.k}"


# The check's cost does not grow with k, so long sums keep it small beside the product's.
ON_A_GPU = SoakCase(ProductShape(8192, 8192, 16384), chunk_bytes=2**28, chunks=None, turn_s=0.25)
ON_THE_CPU = SoakCase(ProductShape(256, 256, 512, 61, 68), chunk_bytes=2**18, chunks=4, turn_s=0.01)


def soak_cases(device: Device, level: Level) -> list[SoakCase]:
    return [ON_A_GPU if device.is_cuda else ON_THE_CPU]
