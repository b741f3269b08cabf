"""torch's weight-only products. The adapters make torch's formats, and keep each operand's layout."""

from collections.abc import Callable

import torch

from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.cuda import architecture_on
from gpuconform.operators.quantized_gemm.case import QgemmCase, Weights

INT4_GROUP_SIZES = (32, 64, 128, 256)
INNER_K_TILES = 8


def why_not_int4(case: QgemmCase) -> str | None:
    if case.zero_points or case.activation_order:
        return "torch's int4 format has neither exact zero points nor activation order"
    if case.group_size not in INT4_GROUP_SIZES or case.k % max(case.group_size, 16 * INNER_K_TILES) or case.n % 8:
        return "torch's int4 kernel needs whole groups of 32 to 256, K in multiples of 128 and N in multiples of 8"
    return None


def why_not_int8(case: QgemmCase) -> str | None:
    return "torch's int8 format has one scale a row and no zero point" if case.groups > 1 or case.zero_points else None


def int4(weights: Weights) -> Callable[[torch.Tensor], torch.Tensor]:
    codes, scales = weights.codes, weights.scales
    if codes.is_cuda and not architecture_on(codes.device).has_mma_k16:
        raise NotApplicable("torch's int4 kernel needs compute capability 8.0")
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), INNER_K_TILES)
    table = torch.stack((scales, torch.zeros_like(scales)), dim=-1).transpose(0, 1)
    # The table [groups, N, 2] is dense if the scales are, and a view if they are one.
    table = table.contiguous() if scales.is_contiguous() else table
    return lambda x: torch._weight_int4pack_mm(x, packed, codes.shape[1] // scales.shape[1], table)


def int8(weights: Weights) -> Callable[[torch.Tensor], torch.Tensor]:
    # Flipping the top bit subtracts 128, and an element-wise operation keeps the order of the strides.
    signed = (weights.codes ^ 128).view(torch.int8)
    return lambda x: torch._weight_int8pack_mm(x, signed, weights.scales[:, 0])
