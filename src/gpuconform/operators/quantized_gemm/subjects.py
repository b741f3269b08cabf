"""Registers torch's weight-only GEMMs, and lists the subjects of the quantized GEMM tests."""

import torch

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.quantized_gemm import vendor
from gpuconform.operators.subjects import Subject, register, registered


def subjects(device: Device, level: Level) -> list[Subject]:
    return registered("qgemm", device.kind, level)


def timed_subjects(device: Device, level: Level) -> list[Subject]:
    return [subject for subject in subjects(device, level) if subject.timed]


for function, why_not, bits, dtype in (
    (vendor.int4, vendor.why_not_int4, 4, torch.bfloat16),
    (vendor.int8, vendor.why_not_int8, 8, torch.float16),
):
    register(Subject("qgemm", "torch", function, dtype, ("cuda",), Arithmetic(), why_not, bits, vendor=True))
