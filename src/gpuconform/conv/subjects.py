"""The built-in convolution subjects."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import torch
from torch.nn import functional

from gpuconform import Arithmetic, Fft, Winograd, conv2d
from gpuconform.conv import direct, fft, im2col, winograd
from gpuconform.conv.case import ConvInputs
from gpuconform.device.discovery import Device
from gpuconform.device.precision import fp32_precision
from gpuconform.levels import Level
from gpuconform.subjects import Subject, registered

CUDNN_TRANSFORMS = (Winograd(4, filter_size=3), Winograd(9, filter_size=5), Fft())
"""The loosest that cuDNN may pick for fp32 tensors: its 6 × 6 and 13 × 13 Winograd tiles, and FFT."""


def subjects(device: Device, level: Level) -> list[Subject]:
    return registered("conv", device.kind)


def _own(algorithm: ModuleType) -> Callable[..., torch.Tensor]:
    def convolve(*arguments: Any) -> torch.Tensor:
        inputs = ConvInputs(*arguments).contiguous()
        with fp32_precision("ieee"):
            y: torch.Tensor = algorithm.on_cuda(inputs) if inputs.x.is_cuda else algorithm.on_cpu(inputs)
        return y

    return convolve


def _cudnn(precision: Literal["ieee", "tf32"]) -> Callable[..., torch.Tensor]:
    def convolve(*arguments: Any) -> torch.Tensor:
        # Without cuDNN torch would quietly run its own kernels under this name.
        if not torch.backends.cudnn.is_acceptable(arguments[0]):
            raise RuntimeError("torch cannot use cuDNN: it is missing or switched off")
        with fp32_precision(precision):
            return functional.conv2d(*arguments)

    return convolve


FP32, BOTH = [torch.float32], ["cpu", "cuda"]

conv2d("direct", dtypes=FP32, devices=BOTH)(_own(direct))
conv2d("im2col", dtypes=FP32, devices=BOTH)(_own(im2col))
conv2d("fft", dtypes=FP32, devices=BOTH, arithmetic=Arithmetic(transform=Fft()))(_own(fft))
conv2d(
    "winograd",
    dtypes=FP32,
    devices=BOTH,
    supports=winograd.why_not,
    arithmetic=Arithmetic(transform=Winograd(winograd.TILE, filter_size=winograd.TAPS)),
)(_own(winograd))

conv2d("cudnn", dtypes=FP32, devices=["cuda"], arithmetic=Arithmetic(transform=CUDNN_TRANSFORMS))(_cudnn("ieee"))
conv2d("cudnn", dtypes=FP32, devices=["cuda"], arithmetic=Arithmetic("tf32", transform=CUDNN_TRANSFORMS))(
    _cudnn("tf32")
)
# torch adds the bias in a second kernel, to the output that cuDNN has already rounded.
conv2d("cudnn", dtypes=[torch.float16], devices=["cuda"], arithmetic=Arithmetic(bias="after-rounding"))(_cudnn("ieee"))
