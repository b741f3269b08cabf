"""The ceilings that each kind of device is measured on."""

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.numerics.known_product import ProductShape
from gpuconform.workloads.ceilings.work import Ceiling, Matrix, Read, Transfer

READ = Read("memory-read", 2**31)
"""It reads sixteen times a cache of 128 MiB, which can therefore add at most a fifteenth to the rate."""

ON_A_GPU: tuple[Ceiling, ...] = (
    READ,
    Transfer("host-to-device", 2**28, to_device=True),
    Transfer("device-to-host", 2**28, to_device=False),
    # Most cards have few fp64 units, and would take seconds for the larger product.
    *(Matrix(precision, ProductShape(4096, 4096, 4096)) for precision in ("fp64", "fp32")),
    *(Matrix(precision, ProductShape(8192, 8192, 8192)) for precision in ("tf32", "fp16", "bf16")),
)
ON_THE_CPU: tuple[Ceiling, ...] = (
    Read(READ.id, 2**26),
    *(Matrix(precision, ProductShape(512, 512, 512, 61, 68)) for precision in ("fp64", "fp32")),
)


def ceilings(device: Device, level: Level) -> tuple[Ceiling, ...]:
    return () if level == Level.SMOKE else ON_A_GPU if device.is_cuda else ON_THE_CPU


def gpu_memory_reads(device: Device, level: Level) -> list[Read]:
    return [READ] if READ in ceilings(device, level) else []


def products_and_transfers(device: Device, level: Level) -> list[Matrix | Transfer]:
    """Lists the ceilings whose peak follows from a GPU's attributes. A CPU's is unknown."""
    return [one for one in ceilings(device, level) if device.is_cuda and not isinstance(one, Read)]
