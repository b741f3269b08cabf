"""torchao's scaled products as subjects: gpuconform run --kernels=examples/torchao_subjects.py -k torchao

Written for torchao 0.18.0 on Hopper. Autotuned kernels keep one configuration, or each shape would compile all.
"""

import functools
import inspect

import torch
from torch.nn import functional
from torchao.kernel import blockwise_quantization as inference
from torchao.prototype.blockwise_fp8_training import kernels as training
from torchao.prototype.mx_formats.mx_tensor import to_dtype
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

from gpuconform import Accumulator, Arithmetic, operators

ON_GPU = {"dtypes": [torch.bfloat16], "devices": ["cuda"]}
BLOCK = 128


def why_not_blocks(case):
    if case.scaling != "block":
        return "it takes only block scales"
    return "torchao quantizes only whole blocks of 128" if case.k % BLOCK or case.n % BLOCK else None


def why_not_cublas(case):
    return why_not_blocks(case) or ("m must be a multiple of 4" if case.m % 4 else None)


def keep_one_configuration(kernel):
    kernel.configs = [next(config for config in kernel.configs if config.kwargs["BLOCK_SIZE_M"] == 64)]


@functools.cache
def inference_gemm():
    """The kernel is built on first use, and only the operator's closure holds it."""
    gemm = inference._get_triton_impls().gemm
    keep_one_configuration(inspect.getclosurevars(gemm._init_fn).nonlocals["blockwise_fp8_gemm_kernel"])
    return inference.blockwise_fp8_gemm


def column_major(scales):
    return scales.T.clone(memory_format=torch.contiguous_format).T


keep_one_configuration(training.triton_fp8_gemm_1x128_128x128_kernel)
block_gemm = functools.partial(
    operators.scaled_gemm.subject, **ON_GPU, arithmetic=Arithmetic(sums=Accumulator(14, BLOCK))
)


@block_gemm("torchao.inference", supports=why_not_blocks)
def for_inference(x, weights, x_scales, weight_scales, scaling, out_dtype):
    return inference_gemm()(x, x_scales, weights, weight_scales)


@block_gemm("torchao.training", supports=why_not_blocks)
def for_training(x, weights, x_scales, weight_scales, scaling, out_dtype):
    scales = column_major(x_scales), weight_scales.T
    return training.triton_fp8_gemm_1x128_128x128(x, weights.T, *scales, out_dtype=out_dtype)


@block_gemm("torchao.cublas", supports=why_not_cublas)
def through_cublas(x, weights, x_scales, weight_scales, scaling, out_dtype):
    rows, blocks = functional.ScalingType.BlockWise1x128.value, functional.ScalingType.BlockWise128x128.value
    return training.blockwise_scaled_mm(x, weights.T, column_major(x_scales), rows, weight_scales.T, blocks, out_dtype)


@operators.scaled_gemm_mxfp4.subject("torchao", **ON_GPU, arithmetic=Arithmetic(sums="16-bit"))
def mxfp4(x, codes, exponents):
    """The weights are decoded exactly. By default torch lets cuBLAS add the parts of a split product in 16 bits."""
    return functional.linear(x, to_dtype(codes, exponents, torch.float4_e2m1fn_x2, 32, x.dtype))


@operators.scaled_gemm_nvfp4.subject("torchao", **ON_GPU, arithmetic=Arithmetic(sums="16-bit", intermediates="16-bit"))
def nvfp4(x, codes, scales, tensor_scale):
    """The decoded weights are rounded to the dtype of x."""
    return functional.linear(x, NVFP4Tensor(codes, scales, 16, x.dtype, tensor_scale))
