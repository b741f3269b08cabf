"""The cases of each level. All levels have the same ones, and differ only in their sizes. The CPU has none."""

import itertools

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.device.tensor_cores import FORMATS, INSTRUCTIONS
from gpuconform.workloads.hardware.atomics import UPDATES, AtomicCase
from gpuconform.workloads.hardware.ieee import ScalarCase
from gpuconform.workloads.hardware.operations import OPERATIONS
from gpuconform.workloads.hardware.tensor_cores import TensorCase

PRODUCTS = {Level.SMOKE: 16, Level.STANDARD: 128, Level.DEEP: 512}
DRAWS = {Level.SMOKE: 2**12, Level.STANDARD: 2**16, Level.DEEP: 2**17}
BLOCKS = {Level.SMOKE: 16, Level.STANDARD: 256, Level.DEEP: 512}


def tensor_cases(device: Device, level: Level) -> list[TensorCase]:
    kinds = itertools.product(INSTRUCTIONS, FORMATS)
    return [TensorCase(*kind, PRODUCTS[level]) for kind in kinds] if device.kind == "cuda" else []


def scalar_cases(device: Device, level: Level) -> list[ScalarCase]:
    return [ScalarCase(operation, DRAWS[level]) for operation in OPERATIONS] if device.kind == "cuda" else []


def atomic_cases(device: Device, level: Level) -> list[AtomicCase]:
    kinds = itertools.product(("global", "shared"), (32, 64), UPDATES)
    return [AtomicCase(*kind, BLOCKS[level]) for kind in kinds] if device.kind == "cuda" else []
