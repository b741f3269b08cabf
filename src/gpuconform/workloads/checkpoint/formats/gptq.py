"""GPTQ: `qweight` is int32 [K × bits / 32, N], `qzeros` int32 [G, N × bits / 32], `scales` [G, N] and `g_idx` [K].

Version 1 stores each zero point less one, so it holds 1 to 2^bits and cannot hold 0.
"""

import torch

from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.workloads.checkpoint.formats.fields import pack_fields, unpack_fields, words_for
from gpuconform.workloads.checkpoint.formats.format import (
    FLOATS,
    INDEXES,
    WORDS,
    FormatError,
    Rounded,
    Scheme,
    Tensors,
    TensorSpec,
    WeightFormat,
)


class Gptq(WeightFormat):
    parts = ("qweight", "scales", "qzeros", "g_idx")

    def __init__(self, version: int) -> None:
        self.name, self._zero_offset = f"gptq-v{version}", 1 if version == 1 else 0

    def unmet_requirement(self, n: int, k: int, scheme: Scheme) -> str | None:
        return f"K in multiples of {32 // scheme.bits}" if k * scheme.bits % 32 else None

    def _not_symmetric(self, zero: float, middle: int) -> str:
        cause = super()._not_symmetric(zero, middle)
        if zero - middle != (1 if self._zero_offset else -1):
            return cause
        return f"{cause}: qzeros is stored as checkpoint_format {'gptq_v2' if self._zero_offset else 'gptq'} has it"

    def _round(self, groups: torch.Tensor, scheme: Scheme) -> Rounded:
        """Rounds to GPTQ's grid. Its error compensation needs calibration data, and only picks other codes."""
        top, wide = 2**scheme.bits - 1, groups.float()
        low, high = wide.amin(2).clamp(max=0), wide.amax(2).clamp(min=0)
        if not scheme.zero_points:
            high = torch.maximum(high, -low)
            # A group with no negative weight keeps its low end at 0, so the upper half of its range is clipped.
            low = low.where(low == 0, -high)
        empty = low == high
        low, high = low.masked_fill(empty, -1), high.masked_fill(empty, 1)
        scales = (high - low) / top
        zeros = (-low / scales).round() if scheme.zero_points else torch.full_like(scales, (top + 1) // 2)
        return ((wide / scales[..., None]).round() + zeros[..., None]).clamp(0, top), scales.half(), zeros

    def _size(self, tensors: Tensors, scheme: Scheme) -> tuple[int, int]:
        words, n = tensors["qweight"].shape
        return n, words * 32 // scheme.bits

    def _tensor_specs(self, n: int, k: int, scheme: Scheme) -> dict[str, TensorSpec]:
        return {
            "qweight": TensorSpec(WORDS, (words_for(k, scheme.bits), n)),
            "qzeros": TensorSpec(WORDS, (scheme.groups(k), words_for(n, scheme.bits))),
            "scales": TensorSpec(FLOATS, (scheme.groups(k), n)),
            "g_idx": TensorSpec(INDEXES, (k,), optional=not scheme.activation_order),
        }

    def _pack(self, weights: Weights, scheme: Scheme) -> dict[str, torch.Tensor]:
        if self._zero_offset and (weights.zeros == 0).any():
            raise FormatError("gptq-v1 cannot hold the zero point 0, since it stores each less one; use gptq-v2")
        return {
            "qweight": pack_fields(weights.codes, scheme.bits).T,
            "qzeros": pack_fields(weights.zeros.T.int() - self._zero_offset, scheme.bits),
            "scales": weights.scales.T,
            "g_idx": weights.group_index.int(),
        }

    def _unpack(self, tensors: Tensors, n: int, k: int, scheme: Scheme) -> Weights:
        codes = unpack_fields(tensors["qweight"].T, scheme.bits, k)
        zeros = unpack_fields(tensors["qzeros"], scheme.bits, n).T.int() + self._zero_offset
        group_index = tensors.get("g_idx", scheme.sequential_groups(k, codes.device))
        return Weights(codes, tensors["scales"].T, zeros, group_index, scheme.bits)
