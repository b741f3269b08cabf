"""The one entry point to the weight-only products, and the kernels by name."""

from collections.abc import Callable

import torch

from gpuconform.qgemm.case import Weights
from gpuconform.qgemm.dequant import Dequant
from gpuconform.qgemm.gemm import Gemm
from gpuconform.qgemm.gemv import Gemv
from gpuconform.qgemm.product import PackedProduct
from gpuconform.qgemm.wgmma import Wgmma

Product = PackedProduct


def linear(weights: Weights) -> Product:
    """Packs for the best kernel that the device has. That picks its tiles by the shape of each call."""
    if not weights.codes.is_cuda:
        return Dequant(weights)
    capability = torch.cuda.get_device_capability(weights.codes.device)
    able = (kernel for kernel in (Wgmma, Gemm) if not kernel.why_not_on(capability, weights.scales.dtype))
    return next(able, Gemv)(weights)


KERNELS: dict[str, Callable[[Weights], Product]] = {"auto": linear} | {
    product.kernel: product for product in (Gemv, Gemm, Wgmma, Dequant)
}
