"""Registers our weight-only GEMMs, with the decorator that users call."""

import torch

import gpuconform
from gpuconform.kernels.qgemm.linear import KERNELS
from gpuconform.kernels.qgemm.packing import why_not

for name, pack in KERNELS.items():
    # "auto" is a plain function, and may pick a kernel that rounds its weights.
    rounds_weights = getattr(pack, "rounds_weights", True)
    gpuconform.quantized_gemm(
        name,
        bits=[4, 8],
        dtypes=[torch.float16, torch.bfloat16],
        devices=["cpu", "cuda"],
        supports=why_not,
        arithmetic=gpuconform.Arithmetic("exact" if rounds_weights else "unrounded"),
    )(pack)
