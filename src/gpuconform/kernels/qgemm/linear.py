"""The one entry point to the weight-only products, and the kernels by name."""

from collections.abc import Callable

import torch

from gpuconform.device.architectures import Architecture
from gpuconform.device.cuda import architecture_on
from gpuconform.kernels.qgemm.dequant import Dequant
from gpuconform.kernels.qgemm.gemm import Gemm
from gpuconform.kernels.qgemm.gemv import Gemv
from gpuconform.kernels.qgemm.hopper import NarrowOrWgmma, Wgmma
from gpuconform.kernels.qgemm.product import PackedProduct
from gpuconform.operators.quantized_gemm.case import Weights


def linear(weights: Weights) -> PackedProduct:
    """Packs once for the best kernels that the device has. The shape of each call picks among them and their tiles."""
    if not weights.codes.is_cuda:
        return Dequant(weights)
    return best_kernel(architecture_on(weights.codes.device), weights.scales.dtype)(weights)


def best_kernel(architecture: Architecture, dtype: torch.dtype) -> type[PackedProduct]:
    return next((kernel for kernel in (NarrowOrWgmma, Gemm) if not kernel.why_not_on(architecture, dtype)), Gemv)


KERNELS: dict[str, Callable[[Weights], PackedProduct]] = {"auto": linear} | {
    product.kernel: product for product in (Gemv, Gemm, Wgmma, Dequant)
}

ENTRY_POINT = "auto-fp16"
"""The entry point is timed under this subject id."""
