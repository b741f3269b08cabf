"""A conformance suite for GPUs. The names below are the whole Python interface; the modules are internal."""

from gpuconform.numerics.arithmetic import Arithmetic, Fft, Winograd
from gpuconform.operators.subjects import attention, conv2d, quantized_gemm

__version__ = "0.1.0"
__all__ = ["Arithmetic", "Fft", "Winograd", "attention", "conv2d", "quantized_gemm"]
