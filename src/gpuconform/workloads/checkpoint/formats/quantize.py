"""Quantizes dense weights by rounding to nearest."""

import torch

from gpuconform.operators.quantized_gemm.case import Weights


def quantize(
    dense: torch.Tensor, bits: int, group_size: int | None, dtype: torch.dtype, zero_points: bool = False
) -> Weights:
    """Quantizes [N, K] weights, each to within half a scale. `group_size` is None for one scale a row.

    Zero points are integers: 2^(bits − 1) or, with `zero_points`, wherever 0 falls in the group's range.
    """
    groups = grouped(dense, bits, group_size)
    top = 2**bits - 1
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    steps = (high - low) / top if zero_points else torch.maximum(high, -low) / (top // 2)
    scales = _rounded_up(steps.where(steps > 0, 1), dtype)
    zeros = (-low / scales).round().clamp(0, top) if zero_points else torch.full_like(low, 2 ** (bits - 1))
    codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, top)
    return ungrouped(codes, scales, zeros, dense.shape[1], bits)


def grouped(dense: torch.Tensor, bits: int, group_size: int | None) -> torch.Tensor:
    """Reshapes weights to [N, G, group size], in fp32 or better. A short last group is filled with zeros."""
    if dense.ndim != 2 or not dense.numel():
        raise ValueError(f"weights must be a matrix [N, K] that is not empty, but have the shape {list(dense.shape)}")
    if not 2 <= bits <= 8:
        raise ValueError(f"bits must be from 2 to 8, not {bits}")
    if group_size is not None and group_size < 1:
        raise ValueError(f"group_size must be positive, or None for one scale a row, not {group_size}")
    if not all(end.isfinite() for end in dense.aminmax()):
        raise ValueError("weights that hold NaN or infinity cannot be quantized")
    n, k = dense.shape
    size = min(group_size or k, k)
    wide = dense.detach().to(torch.promote_types(dense.dtype, torch.float32))
    return torch.nn.functional.pad(wide, (0, -k % size)).reshape(n, -1, size)


def ungrouped(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, k: int, bits: int) -> Weights:
    """Makes Weights from `codes` that are laid out as `grouped` gives them."""
    if not scales.isfinite().all():
        raise ValueError(f"the weights are too large for scales in {scales.dtype}")
    group_index = torch.arange(k, device=codes.device) // codes.shape[2]
    return Weights(codes.flatten(1)[:, :k].to(torch.uint8).contiguous(), scales, zeros.to(scales), group_index, bits)


def _rounded_up(steps: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A scale that was rounded down would clip the group's largest weight, or be zero."""
    nearest = steps.to(dtype)
    return nearest.where(nearest >= steps, nearest.nextafter(torch.full_like(nearest, torch.inf)))
