"""Our kernels on ragged shapes, for compute-sanitizer to watch. See docs/contributing/tests.md."""

import os
from collections.abc import Iterator
from dataclasses import replace

import click
import torch

from gpuconform.built_in import our_convolutions
from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device, find_devices
from gpuconform.kernels.qgemm.linear import KERNELS
from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.conv2d.case import ConvCase, random_inputs
from gpuconform.operators.conv2d.probe_cases import GENERAL, RAGGED
from gpuconform.operators.quantized_gemm.case import QgemmCase, random_weights

CASES = (
    (QgemmCase(1, 4424, 77, 128), torch.float16),
    (QgemmCase(1, 1000, 300, 32, bits=8, zero_points=True, activation_order=True), torch.bfloat16),
)
ROWS = (1, 13, 27, 50, 130)
LONG_AND_UNSPLIT = (QgemmCase(130, 1160, 17_000, 128), QgemmCase(1000, 520, 4001, 128))
"""Enough tiles that none shares its K, of 128 rows and of 256, and more steps than stages."""

CONVOLUTIONS = (
    *(RAGGED, GENERAL),
    ConvCase(2, 72, 136, (14, 14), (3, 3), padding=(1, 1)),
    ConvCase(2, 8, 20, (27, 27), (5, 5), padding=(2, 2)),
    # More tiles than blocks, for kernels whose blocks take one tile after another.
    *(ConvCase(2, channels, 64, (120, 130), (3, 3), padding=(1, 1)) for channels in (3, 64)),
    ConvCase(1, 3, 64, (43, 43), (11, 11), stride=(4, 4), padding=(2, 2)),
)


def qgemm(device: Device) -> Iterator[tuple[str, torch.Tensor]]:
    runs = [(replace(case, m=m), dtype, name) for case, dtype in CASES for name in KERNELS for m in ROWS]
    for case, dtype, name in [*runs, *((case, torch.float16, "wgmma") for case in LONG_AND_UNSPLIT)]:
        draws = RandomSource(0, case, device.torch)
        product = KERNELS[name](random_weights(case, dtype, draws))
        x, bias, residual = (draws.normal(shape, dtype) for shape in ((case.m, case.k), (case.n,), (case.m, case.n)))
        yield f"{name} {case}", product(x, bias, residual)


def conv(device: Device) -> Iterator[tuple[str, torch.Tensor]]:
    for subject in our_convolutions(device, Level.DEEP):
        implementation = subject.function.implementation
        for case in (case for case in CONVOLUTIONS if not (subject.supports and subject.supports(case))):
            inputs = random_inputs(case, subject.dtype, RandomSource(0, case, device.torch))
            yield f"{subject.id} {case}", subject.function(*inputs)
            for plan in implementation.plans(case)[1:] if hasattr(implementation, "plans") else ():
                yield f"{subject.id} {case} {plan}", implementation.on_cuda(inputs, plan)


@click.command()
@click.argument("workload", type=click.Choice(["qgemm", "conv"]))
def main(workload: str) -> None:
    # Each tensor is then an allocation of its own, whose ends memcheck knows.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    (device,) = find_devices("cuda")
    for name, y in {"qgemm": qgemm, "conv": conv}[workload](device):
        print(name, "ran" if y.isfinite().all() else "GAVE NO NUMBER", flush=True)


if __name__ == "__main__":
    main()
