"""Every weight-only kernel on ragged shapes, for compute-sanitizer to watch. See docs/int4-gemm.md."""

import os
from dataclasses import replace

import torch

from gpuconform.device.discovery import find_devices
from gpuconform.numerics.draws import Draws
from gpuconform.qgemm.case import QgemmCase, random_weights
from gpuconform.qgemm.linear import KERNELS

CASES = (
    (QgemmCase(1, 4424, 77, 128), torch.float16),
    (QgemmCase(1, 1000, 300, 32, bits=8, zero_points=True, activation_order=True), torch.bfloat16),
)
ROWS = (1, 13, 27, 50, 130)
LONG_AND_UNSPLIT = QgemmCase(130, 1160, 17_000, 128)
"""Enough tiles that none shares its K, and more steps than stages."""

if __name__ == "__main__":
    # Each tensor is then an allocation of its own, whose ends memcheck knows.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    (device,) = find_devices("cuda")
    runs = [(replace(case, m=m), dtype, name) for case, dtype in CASES for name in KERNELS for m in ROWS]
    for case, dtype, name in [*runs, (LONG_AND_UNSPLIT, torch.float16, "wgmma")]:
        draws = Draws(0, case, device.torch)
        product = KERNELS[name](random_weights(case, dtype, draws))
        x, bias, residual = (draws.normal(shape, dtype) for shape in ((case.m, case.k), (case.n,), (case.m, case.n)))
        finite = bool(product(x, bias, residual).isfinite().all())
        print(name, case, "ran" if finite else "GAVE NO NUMBER", flush=True)
