"""The built-in quantized GEMM subjects."""

import itertools

import torch

from gpuconform import Arithmetic
from gpuconform.device.discovery import Device
from gpuconform.levels import Level
from gpuconform.qgemm import vendor
from gpuconform.qgemm.linear import KERNELS
from gpuconform.qgemm.packing import why_not
from gpuconform.subjects import Subject, register, registered

TIMED = ("gemv", "gemm")


def subjects(device: Device, level: Level) -> list[Subject]:
    return registered("qgemm", device.kind, level)


def timed_subjects(device: Device, level: Level) -> list[Subject]:
    return [subject for subject in subjects(device, level) if subject.timed]


def fusing_subjects(device: Device, level: Level) -> list[Subject]:
    """Those that also add a bias and a residual."""
    return [subject for subject in subjects(device, level) if subject.function in KERNELS.values()]


def _level(kernel: str, bits: int, dtype: torch.dtype) -> Level:
    """The standard level takes each kernel in both dtypes and both widths, and one kernel in all four pairs."""
    if (bits, dtype) == (4, torch.float16):
        return Level.SMOKE if kernel in TIMED else Level.STANDARD
    opposite = (bits, dtype) == (8, torch.bfloat16) and kernel != "auto"
    return Level.STANDARD if opposite or kernel == "wgmma" else Level.DEEP


# Subjects of one format are neighbours, so that they share a case's reference.
for bits, dtype, (kernel, pack) in itertools.product((4, 8), (torch.float16, torch.bfloat16), KERNELS.items()):
    # The entry point may pick a kernel that rounds.
    arithmetic = Arithmetic("exact" if getattr(pack, "rounds_weights", True) else "unrounded")
    level = _level(kernel, bits, dtype)
    ours = (pack, dtype, ("cpu", "cuda"), arithmetic, why_not, bits)
    register(Subject("qgemm", kernel, *ours, timed=level == Level.SMOKE, level=level))

for function, why_not_vendor, bits, dtype in (
    (vendor.int4, vendor.why_not_int4, 4, torch.bfloat16),
    (vendor.int8, vendor.why_not_int8, 8, torch.float16),
):
    described = (function, dtype, ("cuda",), Arithmetic(), why_not_vendor, bits)
    register(Subject("qgemm", "torch", *described, timed=False, level=Level.STANDARD))
