"""Registers the libraries' convolutions, and lists the subjects of the convolution tests."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.nn import functional

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.device.precision import fp32_precision, with_backward_precision
from gpuconform.numerics.arithmetic import Arithmetic, Fft, Winograd
from gpuconform.operators.conv2d.vendors import cudnn_algorithms, inductor
from gpuconform.operators.conv2d.vendors.filtering import filter_rows
from gpuconform.operators.subjects import Subject, register, registered

CUDNN_TRANSFORMS = (Winograd(4, filter_size=3), Winograd(9, filter_size=5), Fft())
"""The least accurate transforms that cuDNN may pick for fp32 tensors: its 6 × 6 and 13 × 13 Winograd tiles, and FFT."""

CUDNN_PRECISIONS: tuple[tuple[torch.dtype, Literal["ieee", "tf32"], Arithmetic], ...] = (
    (torch.float32, "ieee", Arithmetic(transform=CUDNN_TRANSFORMS)),
    (torch.float32, "tf32", Arithmetic("tf32", transform=CUDNN_TRANSFORMS)),
    # torch adds the bias in a second kernel, to the output that cuDNN has already rounded.
    (torch.float16, "ieee", Arithmetic(bias="after-rounding")),
)
VendorSubject = functools.partial(Subject, "conv", dtype=torch.float32, devices=("cuda",), vendor=True)


def subjects(device: Device, level: Level) -> list[Subject]:
    """The subjects that meet every layer. One that compiles for each shape meets only a few small cases."""
    return [subject for subject in registered("conv", device.kind, level) if not subject.compiles_each_shape]


def timed_subjects(device: Device, level: Level) -> list[Subject]:
    return [subject for subject in subjects(device, level) if subject.timed]


def _cudnn(precision: Literal["ieee", "tf32"]) -> Callable[..., torch.Tensor]:
    def convolve(*arguments: Any) -> torch.Tensor:
        # Without cuDNN torch would quietly run its own kernels under this name.
        if not torch.backends.cudnn.is_acceptable(arguments[0]):
            raise RuntimeError("torch cannot use cuDNN: it is missing or switched off")
        with fp32_precision(precision):
            y = functional.conv2d(*arguments)
        return with_backward_precision(y, precision)

    return convolve


def register_inductor() -> None:
    for tile in inductor.tiles():
        register(VendorSubject(f"inductor.{tile.name}", tile, arithmetic=Arithmetic(), compiles_each_shape=True))


for dtype, precision, arithmetic in CUDNN_PRECISIONS:
    register(VendorSubject("cudnn", _cudnn(precision), dtype=dtype, arithmetic=arithmetic, differentiable=True))
register(VendorSubject("torchfft", filter_rows, devices=("cpu", "cuda"), arithmetic=Arithmetic(transform=Fft())))
for algorithm in cudnn_algorithms.ALGORITHMS:
    register(VendorSubject(f"cudnn.{algorithm.name}", algorithm, arithmetic=algorithm.arithmetic))
