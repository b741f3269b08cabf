"""Registers our convolutions, with the decorator that users call."""

import functools

import torch

import gpuconform
from gpuconform import Arithmetic, Fft, Winograd
from gpuconform.kernels.conv import other_plans
from gpuconform.kernels.conv.algorithm import ConvAlgorithm
from gpuconform.kernels.conv.spatial import direct, direct_tiled, im2col, implicit
from gpuconform.kernels.conv.transforms import fft, fused_fft, winograd, winograd_tuned

FFT = Arithmetic(transform=Fft())
WINOGRAD = Arithmetic(transform=Winograd(winograd.TILE, filter_size=winograd.TAPS))
WINOGRAD4 = Arithmetic(transform=Winograd(winograd_tuned.TILE))
HALVES = [torch.float16, torch.bfloat16]

conv2d = functools.partial(gpuconform.conv2d, dtypes=[torch.float32], devices=["cpu", "cuda"])

conv2d("direct")(ConvAlgorithm(direct))
conv2d("direct.tiled")(ConvAlgorithm(direct_tiled))
conv2d("im2col")(ConvAlgorithm(im2col))
conv2d("implicit", dtypes=HALVES)(ConvAlgorithm(implicit, any_layout=True))
conv2d("fft", arithmetic=FFT)(ConvAlgorithm(fft))
conv2d("fft.fused", arithmetic=FFT)(ConvAlgorithm(fused_fft))
conv2d("winograd", arithmetic=WINOGRAD, supports=winograd.why_not)(ConvAlgorithm(winograd))
conv2d("winograd4", arithmetic=WINOGRAD4, supports=winograd_tuned.why_not)(ConvAlgorithm(winograd_tuned))

on_gpus = functools.partial(conv2d, devices=["cuda"])

on_gpus("direct.tiled.portable", supports=other_plans.why_not_tiled)(ConvAlgorithm(other_plans.PORTABLE_DIRECT))
on_gpus("im2col.rotating")(ConvAlgorithm(other_plans.ROTATING_IM2COL))
on_gpus("fft.fused.rotating", arithmetic=FFT)(ConvAlgorithm(other_plans.ROTATING_FFT))
on_gpus("implicit.rotating", dtypes=[torch.float16])(ConvAlgorithm(other_plans.ROTATING_IMPLICIT, any_layout=True))
on_gpus("implicit.portable", dtypes=HALVES)(ConvAlgorithm(other_plans.PORTABLE_IMPLICIT, any_layout=True))
