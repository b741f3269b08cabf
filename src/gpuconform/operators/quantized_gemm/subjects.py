"""The built-in quantized GEMM subjects."""

import itertools
from dataclasses import replace

import torch

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.kernels.qgemm.linear import ENTRY_POINT, KERNELS
from gpuconform.kernels.qgemm.packing import why_not
from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.quantized_gemm import vendor
from gpuconform.operators.subjects import Subject, register, registered

TIMED = ("gemv-fp16", "gemm-fp16")
STANDARD = (
    *(ENTRY_POINT, "wgmma-fp16", "dequant-fp16", "auto-bf16"),
    *("gemm-int8-fp16", "gemv-int8-bf16", "wgmma-int8-bf16"),
)
"""With the timed ones, every kernel and every format. The deep level takes every pair of them."""

STANDARD_ON_THE_CPU = (ENTRY_POINT, "wgmma-int8-bf16")
"""With the timed ones, every layout. The CPU forms differ in little else."""


def subjects(device: Device, level: Level) -> list[Subject]:
    return registered("qgemm", device.kind, level)


def timed_subjects(device: Device, level: Level) -> list[Subject]:
    return [subject for subject in subjects(device, level) if subject.timed]


def entry_point(device: Device, level: Level) -> list[Subject]:
    return [subject for subject in subjects(device, level) if subject.id == ENTRY_POINT]


def fusing_subjects(device: Device, level: Level) -> list[Subject]:
    """Those that also add a bias and a residual."""
    return [subject for subject in subjects(device, level) if subject.function in KERNELS.values()]


# Subjects of one format are neighbours, so that they share a case's reference.
for bits, dtype, (kernel, pack) in itertools.product((4, 8), (torch.float16, torch.bfloat16), KERNELS.items()):
    # The entry point may pick a kernel that rounds.
    arithmetic = Arithmetic("exact" if getattr(pack, "rounds_weights", True) else "unrounded")
    ours = Subject("qgemm", kernel, pack, dtype, ("cpu", "cuda"), arithmetic, why_not, bits)
    level = Level.SMOKE if ours.id in TIMED else Level.STANDARD if ours.id in STANDARD else Level.DEEP
    cpu_level = level if ours.id in TIMED + STANDARD_ON_THE_CPU else Level.DEEP
    register(replace(ours, timed=ours.id in TIMED, level=level, cpu_level=cpu_level, strength=2))

for function, why_not_vendor, bits, dtype in (
    (vendor.int4, vendor.why_not_int4, 4, torch.bfloat16),
    (vendor.int8, vendor.why_not_int8, 8, torch.float16),
):
    described = (function, dtype, ("cuda",), Arithmetic(), why_not_vendor, bits)
    register(Subject("qgemm", "torch", *described, timed=False, level=Level.STANDARD, strength=2, vendor=True))
