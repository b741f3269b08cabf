"""The projections of Vicuna 7B, and which products each level takes."""

from gpuconform.device.discovery import Device
from gpuconform.levels import Level
from gpuconform.qgemm.case import QgemmCase

VICUNA_7B = {"qkv": (4096, 12288), "out": (4096, 4096), "gate_up": (4096, 22016), "down": (11008, 4096)}
"""(K, N) of each projection. Q, K and V are one product, and so are gate and up."""

ROWS = {Level.SMOKE: (1, 16), Level.STANDARD: (1, 16, 128), Level.DEEP: (1, 16, 128, 512)}
TIMED_ROWS = (1, 16, 128)
GROUP_SIZES = (None, 128)
CPU_DIVISOR = 8


def projection(name: str, m: int, group_size: int | None, device: Device) -> QgemmCase:
    k, n = (side if device.is_gpu else side // CPU_DIVISOR for side in VICUNA_7B[name])
    return QgemmCase(m, k, n, group_size, name=f"vicuna7b.{name}")


def checked_cases(device: Device, level: Level) -> list[QgemmCase]:
    """The projections, and small shapes that fill no tile, in the formats that the projections leave out."""
    ragged = [
        QgemmCase(m, 1000, 77, group_size, zero_points=True, activation_order=scattered, name=name)
        for group_size, scattered, name in ((32, False, "ragged"), (64, True, "reordered"))
        for m in (3, 37)
    ]
    return _projections(device, level) + (ragged if level > Level.SMOKE else [])


def timed_cases(device: Device, level: Level) -> list[QgemmCase]:
    return [case for case in _projections(device, level) if case.m in TIMED_ROWS]


def _projections(device: Device, level: Level) -> list[QgemmCase]:
    names = ["out"] if level == Level.SMOKE else VICUNA_7B
    return [projection(name, m, size, device) for name in names for size in GROUP_SIZES for m in ROWS[level]]
