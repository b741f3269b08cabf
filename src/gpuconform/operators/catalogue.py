"""The operators that have probes, and their subjects."""

from typing import Any

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.operators.attention.operator import Attention
from gpuconform.operators.conv2d.operator import Conv
from gpuconform.operators.definition import Operator
from gpuconform.operators.quantized_gemm.operator import Qgemm
from gpuconform.operators.subjects import Subject, registered

OPERATORS: dict[str, Operator[Any]] = {operator.name: operator for operator in (Conv(), Qgemm(), Attention())}


def all_subjects(device: Device, level: Level) -> list[Subject]:
    return [subject for operator in OPERATORS for subject in registered(operator, device.kind, level)]


def tiled_subjects(device: Device, level: Level) -> list[Subject]:
    return all_subjects(device, level) if level >= Level.STANDARD else []


def probed_subjects(device: Device, level: Level) -> list[Subject]:
    return [subject for subject in tiled_subjects(device, level) if not subject.compiles_each_shape]


def stretched_subjects(device: Device, level: Level) -> list[Subject]:
    return probed_subjects(device, level) if level == Level.DEEP else []


def spread_subjects(device: Device, level: Level) -> list[Subject]:
    """A user's subject does not wait for the deep level. The others would hold the whole GPU for too long."""
    return [subject for subject in probed_subjects(device, level) if level == Level.DEEP or not subject.built_in]
