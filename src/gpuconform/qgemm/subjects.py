"""The built-in quantized GEMM subjects."""

import torch

from gpuconform import Arithmetic, quantized_gemm
from gpuconform.device.discovery import Device
from gpuconform.levels import Level
from gpuconform.qgemm import vendor
from gpuconform.qgemm.gemm import Gemm
from gpuconform.qgemm.gemv import Gemv
from gpuconform.qgemm.packing import why_not
from gpuconform.subjects import Subject, register, registered


def subjects(device: Device, level: Level) -> list[Subject]:
    return registered("qgemm", device.kind, level)


def timed_subjects(device: Device, level: Level) -> list[Subject]:
    return [subject for subject in subjects(device, level) if subject.timed]


for product in (Gemv, Gemm):
    quantized_gemm(
        product.kernel,
        bits=[4],
        dtypes=[torch.float16],
        devices=["cpu", "cuda"],
        supports=why_not,
        arithmetic=Arithmetic(operands="unrounded"),
    )(product)

for function, why_not_vendor, bits, dtype in (
    (vendor.int4, vendor.why_not_int4, 4, torch.bfloat16),
    (vendor.int8, vendor.why_not_int8, 8, torch.float16),
):
    described = (function, dtype, ("cuda",), Arithmetic(), why_not_vendor, bits)
    register(Subject("qgemm", "torch", *described, timed=False, level=Level.STANDARD))
