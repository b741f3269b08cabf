"""Copies of the direct convolution, each followed by a kernel that only spins. gate.py loads them.

DELAYS_US maps their names to its time. The kernel also runs with no delay, so its launch is in every figure.
"""

import json
import os

import torch

import gpuconform
from gpuconform.operators.subjects import registered

LAYER = "vgg19.conv3_2"
CALIBRATION_CYCLES = 20_000_000


def cycles_per_us() -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(CALIBRATION_CYCLES)
    start.record()
    torch.cuda._sleep(CALIBRATION_CYCLES)
    end.record()
    end.synchronize()
    return CALIBRATION_CYCLES / (start.elapsed_time(end) * 1e3)


def register(name: str, cycles: int) -> None:
    (direct,) = (subject.function for subject in registered("conv", "cuda") if subject.id == "direct-fp32")

    @gpuconform.conv2d(
        name, dtypes=[torch.float32], devices=["cuda"], supports=lambda case: None if case.name == LAYER else LAYER
    )
    def delayed(*arguments: object) -> torch.Tensor:
        y: torch.Tensor = direct(*arguments)
        torch.cuda._sleep(cycles)
        return y


for subject_name, delay_us in json.loads(os.environ.get("DELAYS_US", "{}")).items():
    register(subject_name, round(delay_us * cycles_per_us()))
