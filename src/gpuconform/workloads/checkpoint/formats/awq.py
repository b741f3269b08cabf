"""AWQ's GEMM layout: `qweight` is int32 [K, N / 8], `qzeros` int32 [G, N / 8] and `scales` [G, N].

From its lowest nibble, a word holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7 of eight.
"""

import torch

from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.workloads.checkpoint.formats.fields import pack_fields, unpack_fields
from gpuconform.workloads.checkpoint.formats.format import (
    FLOATS,
    WORDS,
    Rounded,
    Scheme,
    Tensors,
    TensorSpec,
    WeightFormat,
)

MIN_RANGE = 1e-5


class Awq(WeightFormat):
    name = "awq"
    parts = ("qweight", "scales", "qzeros")
    bit_widths = (4,)

    def unmet_requirement(self, n: int, k: int, scheme: Scheme) -> str | None:
        if not scheme.zero_points or scheme.activation_order:
            return "zero points and no activation order"
        return "whole groups, and N in multiples of 8" if n % 8 or k % (scheme.group_size or k) else None

    def _round(self, groups: torch.Tensor, scheme: Scheme) -> Rounded:
        """Rounds to AWQ's grid, in the weights' dtype. AWQ's search for channel scales is a separate, earlier step."""
        # Unlike the others, this range need not contain 0, so a group that lies to one side of it is clipped.
        low, high = groups.aminmax(dim=2)
        scales = (high - low).clamp(min=MIN_RANGE) / 15
        zeros = (-low / scales).round().clamp(0, 15)
        return ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15), scales.half(), zeros

    def _size(self, tensors: Tensors, scheme: Scheme) -> tuple[int, int]:
        k, words = tensors["qweight"].shape
        return 8 * words, k

    def _tensor_specs(self, n: int, k: int, scheme: Scheme) -> dict[str, TensorSpec]:
        return {
            "qweight": TensorSpec(WORDS, (k, n // 8)),
            "qzeros": TensorSpec(WORDS, (scheme.groups(k), n // 8)),
            "scales": TensorSpec(FLOATS, (scheme.groups(k), n)),
        }

    def _pack(self, weights: Weights, scheme: Scheme) -> dict[str, torch.Tensor]:
        return {"qweight": _pack(weights.codes), "qzeros": _pack(weights.zeros), "scales": weights.scales.T}

    def _unpack(self, tensors: Tensors, n: int, k: int, scheme: Scheme) -> Weights:
        codes, zeros = _unpack(tensors["qweight"], n), _unpack(tensors["qzeros"], n)
        return Weights(codes, tensors["scales"].T, zeros, scheme.sequential_groups(k, codes.device), 4)


def _pack(table: torch.Tensor) -> torch.Tensor:
    return pack_fields(table.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)


def _unpack(words: torch.Tensor, n: int) -> torch.Tensor:
    return unpack_fields(words, 4, n).reshape(len(words), -1, 2, 4).transpose(2, 3).flatten(1).T
