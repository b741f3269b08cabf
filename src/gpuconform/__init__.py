"""A conformance suite for GPUs. The names below are the whole Python interface; the modules are internal."""

from gpuconform.numerics.arithmetic import Accumulator, Arithmetic, Fft, Winograd
from gpuconform.operators.declared.operands import Axis, Index, Lengths, Offsets, Operand
from gpuconform.operators.decorators import attention, conv2d, operator, quantized_gemm
from gpuconform.testing import assert_conforms, battery

__version__ = "0.1.0"
__all__ = [
    "Accumulator",
    "Arithmetic",
    "Axis",
    "Fft",
    "Index",
    "Lengths",
    "Offsets",
    "Operand",
    "Winograd",
    "assert_conforms",
    "attention",
    "battery",
    "conv2d",
    "operator",
    "quantized_gemm",
]
