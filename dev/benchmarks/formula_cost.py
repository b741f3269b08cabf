"""Times `assert_conforms` beside the float64 formula, and the whole battery of a norm, on the CPU.

python dev/benchmarks/formula_cost.py
"""

import subprocess
import sys
import time

import torch
from torch.nn import functional

import gpuconform

SIDE = 4096
REPEATS = 3


@gpuconform.operator(x="rows width", weight="width", eps=[1e-6, 1e-2])
def rms_norm(x, weight, eps):
    h = x.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


@rms_norm.subject("torch", dtypes=[torch.bfloat16], devices=["cpu"], differentiable=True)
def torchs(x, weight, eps):
    return functional.rms_norm(x, weight.shape, weight, eps)


test_torchs = gpuconform.battery(torchs)


def in_float64(x, weight):
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight
    if x.requires_grad:
        torch.autograd.grad(y, (x, weight), y.detach())


def best_s(function, *arguments):
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}")
    for gradients in (False, True):
        operands = [torch.randn(shape).bfloat16().requires_grad_(gradients) for shape in ((SIDE, SIDE), (SIDE,))]
        peer = best_s(in_float64, *(tensor.detach().double().requires_grad_(gradients) for tensor in operands))
        ours = best_s(gpuconform.assert_conforms, torchs, rms_norm, *operands, 1e-6)
        print(f"gradients={gradients}: float64 {peer:.2f} s, assert_conforms {ours:.2f} s, {ours / peer:.0f} times")
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-c", "dev/pytest.ini", __file__], check=True)
    print(f"the battery, with gradients and pytest's start: {time.perf_counter() - start:.1f} s")
