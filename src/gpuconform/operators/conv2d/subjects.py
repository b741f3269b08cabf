"""The built-in convolution subjects."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.nn import functional

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.device.precision import fp32_precision, with_backward_precision
from gpuconform.kernels.conv.algorithm import Algorithm
from gpuconform.kernels.conv.spatial import direct, direct_tiled, im2col, implicit
from gpuconform.kernels.conv.transforms import fft, fused_fft, winograd
from gpuconform.kernels.conv.transforms.winograd_tuned import WINOGRAD4
from gpuconform.numerics.arithmetic import Arithmetic, Fft, Winograd
from gpuconform.operators.conv2d.vendors import cudnn_algorithms, inductor
from gpuconform.operators.conv2d.vendors.filtering import filter_rows
from gpuconform.operators.subjects import Subject, register, registered

CUDNN_TRANSFORMS = (Winograd(4, filter_size=3), Winograd(9, filter_size=5), Fft())
"""The loosest that cuDNN may pick for fp32 tensors: its 6 × 6 and 13 × 13 Winograd tiles, and FFT."""


CUDNN_PRECISIONS: tuple[tuple[torch.dtype, Literal["ieee", "tf32"], Arithmetic], ...] = (
    (torch.float32, "ieee", Arithmetic(transform=CUDNN_TRANSFORMS)),
    (torch.float32, "tf32", Arithmetic("tf32", transform=CUDNN_TRANSFORMS)),
    # torch adds the bias in a second kernel, to the output that cuDNN has already rounded.
    (torch.float16, "ieee", Arithmetic(bias="after-rounding")),
)
OURS = functools.partial(Subject, "conv", dtype=torch.float32, devices=("cpu", "cuda"), strength=2)
VENDORS = functools.partial(Subject, "conv", devices=("cuda",), strength=2, vendor=True)


def subjects(device: Device, level: Level) -> list[Subject]:
    """Those that meet every layer. One that compiles for each shape meets only a few small cases."""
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


def _untimed(name: str, function: Callable[..., torch.Tensor], arithmetic: Arithmetic) -> Subject:
    return VENDORS(name, function, torch.float32, arithmetic=arithmetic, timed=False, level=Level.STANDARD)


@functools.cache
def register_inductor() -> None:
    """On demand, since listing the tiles imports Inductor."""
    for tile in inductor.tiles():
        subject = _untimed(f"inductor.{tile.name}", tile, tile.arithmetic)
        register(replace(subject, level=Level.DEEP, compiles_each_shape=True))


register(OURS("direct", Algorithm(direct), arithmetic=Arithmetic()))
register(OURS("im2col", Algorithm(im2col), arithmetic=Arithmetic()))
register(OURS("fft", Algorithm(fft), arithmetic=Arithmetic(transform=Fft())))
register(
    OURS(
        "winograd",
        Algorithm(winograd),
        arithmetic=Arithmetic(transform=Winograd(winograd.TILE, filter_size=winograd.TAPS)),
        supports=winograd.why_not,
    )
)

for dtype, precision, arithmetic in CUDNN_PRECISIONS:
    # torch takes some tens of milliseconds to pick cuDNN's plans for a new shape.
    register(VENDORS("cudnn", _cudnn(precision), dtype, arithmetic=arithmetic, differentiable=True, case_stride=2))

register(replace(_untimed("torchfft", filter_rows, Arithmetic(transform=Fft())), devices=("cpu", "cuda")))
for algorithm in cudnn_algorithms.ALGORITHMS:
    register(_untimed(f"cudnn.{algorithm.name}", algorithm, algorithm.arithmetic))

TUNED = functools.partial(OURS, level=Level.STANDARD, cpu_level=Level.DEEP)

register(TUNED("direct.tiled", Algorithm(direct_tiled), arithmetic=Arithmetic()))
register(TUNED("fft.fused", Algorithm(fused_fft), arithmetic=Arithmetic(transform=Fft())))
register(TUNED("winograd4", Algorithm(WINOGRAD4), arithmetic=WINOGRAD4.arithmetic, supports=WINOGRAD4.why_not))
for dtype, timed in ((torch.float16, True), (torch.bfloat16, False)):
    register(TUNED("implicit", Algorithm(implicit, any_layout=True), dtype=dtype, arithmetic=Arithmetic(), timed=timed))
