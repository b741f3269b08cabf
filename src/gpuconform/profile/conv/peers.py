"""The peers that a convolution is timed against: torch's autotuned cuDNN, and cuDNN's algorithms by name."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch.nn import functional

from gpuconform.device.discovery import Device
from gpuconform.device.precision import fp32_precision
from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.conv2d.subjects import CUDNN_TRANSFORMS
from gpuconform.operators.conv2d.vendors import cudnn_algorithms
from gpuconform.operators.subjects import Subject, registered

FP32_ARITHMETIC = Arithmetic(transform=CUDNN_TRANSFORMS)
HALF_ARITHMETIC = Arithmetic(sums="16-bit", bias="after-rounding")
"""Autotuning may pick a plan of cuDNN's that rounds before the sum is complete."""


def autotune() -> None:
    """Switch autotuning on for good. Call this before the process's first convolution.

    torch's cache of plans is keyed without this switch, so a shape that it had met before would stay untuned.
    """
    torch.backends.cudnn.benchmark = True


def precision_of(subject: Subject) -> str:
    return subject.id.rpartition("-")[2]


def peer_of(subject: Subject, device: Device) -> Subject:
    """Return torch's convolution at the subject's precision. The CPU has no TF32."""
    precision: Literal["ieee", "tf32"]
    if device.is_gpu and precision_of(subject) == "tf32":
        precision, arithmetic = "tf32", Arithmetic("tf32", transform=CUDNN_TRANSFORMS)
    else:
        precision, arithmetic = "ieee", FP32_ARITHMETIC if subject.dtype == torch.float32 else HALF_ARITHMETIC
    name = "cudnn.autotuned" if device.is_gpu else "torch.conv2d"
    return Subject("conv", name, partial(_convolve, precision), subject.dtype, (device.kind,), arithmetic)


def layout_of(peer: Subject) -> torch.memory_format:
    """Return the layout in which cuDNN is fastest: its tensor-core kernels would first transpose NCHW."""
    return torch.contiguous_format if precision_of(peer) == "fp32" else torch.channels_last


def forced_algorithms() -> list[Subject]:
    """Return cuDNN's fp32 algorithms, each under cuDNN's own name for it."""
    return [
        replace(subject, name=subject.function.name)
        for subject in registered("conv", "cuda")
        if isinstance(subject.function, cudnn_algorithms.Algorithm)
    ]


def _convolve(precision: Literal["ieee", "tf32"], x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    # torch would quietly run its own kernels. Its `is_acceptable` cannot tell: it refuses bf16, which cuDNN takes.
    if x.is_cuda and not (torch.backends.cudnn.is_available() and torch.backends.cudnn.enabled):
        raise RuntimeError("torch cannot use cuDNN: it is missing or switched off")
    with fp32_precision(precision):
        return functional.conv2d(x, *arguments)
