"""The built-in quantized GEMM subjects."""

import torch

from gpuconform import Arithmetic, quantized_gemm
from gpuconform.device.discovery import Device
from gpuconform.levels import Level
from gpuconform.qgemm.gemm import Gemm
from gpuconform.qgemm.gemv import Gemv
from gpuconform.qgemm.packing import why_not
from gpuconform.subjects import Subject, registered


def subjects(device: Device, level: Level) -> list[Subject]:
    return registered("qgemm", device.kind)


for product in (Gemv, Gemm):
    quantized_gemm(
        product.kernel,
        bits=[4],
        dtypes=[torch.float16],
        devices=["cpu", "cuda"],
        supports=why_not,
        arithmetic=Arithmetic(operands="unrounded"),
    )(product)
