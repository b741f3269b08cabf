"""Checks tensor-core instructions against a bit-exact model, where the GPU has one."""

from dataclasses import dataclass

import numpy as np
import torch

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.cuda import THREADS_PER_BLOCK, architecture_on
from gpuconform.workloads.hardware import hopper_mma
from gpuconform.workloads.hardware.bit_patterns import generator
from gpuconform.workloads.hardware.every_multiprocessor import check_every_multiprocessor
from gpuconform.workloads.hardware.formats import in_hex
from gpuconform.workloads.hardware.mma_operands import FAMILIES, STEPS
from gpuconform.workloads.hardware.sources import mma_source
from gpuconform.workloads.hardware.transfer import upload

WARPS_PER_BLOCK = THREADS_PER_BLOCK // 32


@dataclass(frozen=True)
class TensorCase:
    family: str
    chains: int

    @property
    def id(self) -> str:
        return self.family


def matches_the_model(case: TensorCase, device: torch.device, seed: int) -> Finding:
    if (name := architecture_on(device).name) != hopper_mma.ARCHITECTURE:
        raise NotApplicable(f"tensor cores are modelled for {hopper_mma.ARCHITECTURE}, and this GPU is {name}")
    drawn = FAMILIES[case.family](generator(seed, case.id), case.chains)
    sums = hopper_mma.chained(drawn.a, drawn.b, drawn.start)
    expected = sums[:, 1:]

    def describe(index: int) -> str:
        # A thread reports its first wrong result, so the accumulator that went in was still the model's.
        chain, step, row, column = np.unravel_index(index, expected.shape)
        return (
            f"step {step}, c = {in_hex(sums[chain, step, row, column], 32)}, "
            f"a = {in_hex(drawn.a[chain, step, row], 16)}, b = {in_hex(drawn.b[chain, step, column], 16)}"
        )

    a, b = upload(drawn.a, np.uint16, device), upload(drawn.b, np.uint16, device)
    arguments = (a, b, upload(drawn.start, np.uint32, device), case.chains, STEPS)
    return check_every_multiprocessor(
        "tensor-core bits", mma_source(), "chains_of_mma", arguments, expected, WARPS_PER_BLOCK, describe, device
    )
