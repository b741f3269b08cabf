"""Registers our convolutions, with the decorator that users call."""

import functools

import torch

import gpuconform
from gpuconform import Arithmetic, Fft, Winograd
from gpuconform.kernels.conv.algorithm import ConvAlgorithm
from gpuconform.kernels.conv.spatial import direct, direct_tiled, im2col, implicit, implicit_portable
from gpuconform.kernels.conv.transforms import fft, fused_fft, winograd, winograd_tuned

FFT = Arithmetic(transform=Fft())
WINOGRAD = Arithmetic(transform=Winograd(winograd.TILE, filter_size=winograd.TAPS))
WINOGRAD4 = Arithmetic(transform=Winograd(winograd_tuned.TILE))

conv2d = functools.partial(gpuconform.conv2d, dtypes=[torch.float32], devices=["cpu", "cuda"])

conv2d("direct")(ConvAlgorithm(direct))
conv2d("direct.tiled")(ConvAlgorithm(direct_tiled))
conv2d("im2col")(ConvAlgorithm(im2col))
conv2d("implicit", dtypes=[torch.float16, torch.bfloat16])(ConvAlgorithm(implicit, any_layout=True))
conv2d("implicit.portable", dtypes=[torch.float16], devices=["cuda"])(ConvAlgorithm(implicit_portable, any_layout=True))
conv2d("fft", arithmetic=FFT)(ConvAlgorithm(fft))
conv2d("fft.fused", arithmetic=FFT)(ConvAlgorithm(fused_fft))
conv2d("winograd", arithmetic=WINOGRAD, supports=winograd.why_not)(ConvAlgorithm(winograd))
conv2d("winograd4", arithmetic=WINOGRAD4, supports=winograd_tuned.why_not)(ConvAlgorithm(winograd_tuned))
