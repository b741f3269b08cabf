"""compressed-tensors' pack-quantized: `weight_packed` is int32 [N, K × bits / 32] and `weight_scale` [N, G].

Signed codes and zero points are stored plus 2^(bits − 1), which makes them ours. Zero points are packed along N.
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

SHAPE = "weight_shape"


class CompressedTensors(WeightFormat):
    name = "compressed-tensors"
    parts = ("weight_packed", "weight_scale", SHAPE, "weight_zero_point", "weight_g_idx")

    def _round(self, groups: torch.Tensor, scheme: Scheme) -> Rounded:
        # All in the weights' own dtype, and the zero point is added before the rounding: both decide codes near a tie.
        top, middle = 2**scheme.bits - 1, 2 ** (scheme.bits - 1)
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        if scheme.zero_points:
            scales = (high - low) / top
            zeros = (-middle - low / scales).clamp(-middle, middle - 1).round().nan_to_num(0)
        else:
            scales, zeros = torch.maximum(high, -low) / (top / 2), torch.zeros_like(low)
        scales = scales.masked_fill(scales == 0, torch.finfo(scales.dtype).eps)
        signed = (groups / scales[..., None] + zeros[..., None]).clamp(-middle, middle - 1).round()
        return signed + middle, scales, zeros + middle

    def _size(self, tensors: Tensors, scheme: Scheme) -> tuple[int, int]:
        if (shape := tensors.get(SHAPE)) is None:
            raise FormatError("is missing", SHAPE)
        if shape.shape != (2,) or shape.dtype not in INDEXES or shape.min() < 1:
            raise FormatError("must hold N and K, as two positive integers", SHAPE)
        return int(shape[0]), int(shape[1])

    def _tensor_specs(self, n: int, k: int, scheme: Scheme) -> dict[str, TensorSpec]:
        specs = {
            "weight_packed": TensorSpec(WORDS, (n, words_for(k, scheme.bits))),
            "weight_scale": TensorSpec(FLOATS, (n, scheme.groups(k))),
            SHAPE: TensorSpec(INDEXES, (2,)),
            "weight_g_idx": TensorSpec(INDEXES, (k,), optional=not scheme.activation_order),
        }
        if scheme.zero_points:
            specs["weight_zero_point"] = TensorSpec(WORDS, (words_for(n, scheme.bits), scheme.groups(k)))
        return specs

    def _pack(self, weights: Weights, scheme: Scheme) -> dict[str, torch.Tensor]:
        tensors = {
            "weight_packed": pack_fields(weights.codes, scheme.bits),
            "weight_scale": weights.scales,
            SHAPE: torch.tensor(weights.codes.shape),
        }
        if scheme.zero_points:
            tensors["weight_zero_point"] = pack_fields(weights.zeros.T, scheme.bits).T
        if scheme.activation_order:
            tensors["weight_g_idx"] = weights.group_index.int()
        return tensors

    def _unpack(self, tensors: Tensors, n: int, k: int, scheme: Scheme) -> Weights:
        codes, scales = unpack_fields(tensors["weight_packed"], scheme.bits, k), tensors["weight_scale"]
        if scheme.zero_points:
            zeros = unpack_fields(tensors["weight_zero_point"].T, scheme.bits, n).T
        else:
            zeros = torch.full_like(scales, 2 ** (scheme.bits - 1))
        group_index = tensors.get("weight_g_idx")
        # The library fills the index with −1 until calibration orders the columns.
        if group_index is None or (group_index == -1).all():
            group_index = scheme.sequential_groups(k, codes.device)
        return Weights(codes, scales, zeros, group_index, scheme.bits)
