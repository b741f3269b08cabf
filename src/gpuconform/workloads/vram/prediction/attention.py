"""What `scaled_dot_product_attention` does to its operands on a GPU, before and in each backend."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

from gpuconform.workloads.vram.prediction.sdpa_backends import SdpaCall, sdpa_backend
from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu

aten = torch.ops.aten
ALIGNMENT = 8


def attention(
    gpu: TargetGpu,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    operands, head = (query, key, value), query.shape[-1]
    trains = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, torch.scalar_tensor(0, dtype=query.dtype), -math.inf)
    chosen = sdpa_backend(gpu, SdpaCall(*operands, mask, dropout, enable_gqa, trains))
    if chosen == SDPBackend.CUDNN_ATTENTION:
        return aten._scaled_dot_product_cudnn_attention(*operands, mask, trains, dropout, causal, scale=scale)[0]
    if chosen == SDPBackend.FLASH_ATTENTION:
        output = aten._scaled_dot_product_flash_attention(*map(_padded, operands), dropout, causal, scale=scale)[0]
        return output[..., :head]
    if chosen == SDPBackend.EFFICIENT_ATTENTION:
        if mask is not None:
            mask = _padded(mask)[..., : key.shape[2]].expand(*query.shape[:3], key.shape[2])
        return aten._scaled_dot_product_efficient_attention(*operands, mask, trains, dropout, causal, scale=scale)[0]
    return _unfused(*operands, mask, dropout, causal, enable_gqa)


def _unfused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, enable_gqa: bool
) -> Tensor:
    """torch's own would add the mask out of place, as it does under any dispatch mode. No factor changes a size."""
    dtype = query.dtype
    query, key, value = (operand.float() if dtype.itemsize == 2 else operand for operand in (query, key, value))
    scaled = query * 1.0
    if causal:
        mask = torch.where(query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril(), 0.0, -math.inf)
    keys, values = key, value
    if enable_gqa and (repeats := query.shape[-3] // key.shape[-3]) > 1:
        keys, values = key.repeat_interleave(repeats, -3), value.repeat_interleave(repeats, -3)
    scores = scaled @ (keys.mT * 1.0)
    if mask is not None:
        scores.add_(mask)
    scores = aten._safe_softmax(scores, -1)
    scores = functional.dropout(scores, dropout)
    # It also returns the weights, in the operands' type.
    _, output = scores.to(dtype), (scores @ values).to(dtype)
    return output


def _padded(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % ALIGNMENT
    return functional.pad(tensor, (0, missing)) if missing else tensor
