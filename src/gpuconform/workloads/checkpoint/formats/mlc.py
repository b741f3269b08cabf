"""MLC's q4f16_1: `q_weight` is uint32 [N, 4 G], `q_scale` is fp16 [N, G], and a group has 32 columns."""

import torch
from torch.nn import functional

from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.workloads.checkpoint.formats.fields import pack_fields, unpack_fields
from gpuconform.workloads.checkpoint.formats.format import (
    FormatError,
    Rounded,
    Scheme,
    Tensors,
    TensorSpec,
    WeightFormat,
)

ZERO = 7
GROUP_SIZE = 32
SCHEME = Scheme(4, GROUP_SIZE, zero_points=True)
"""The codes are symmetric about 7. A kernel needs a zero point for that, since its default is 8."""


class Mlc(WeightFormat):
    name = "mlc-q4f16_1"
    parts = ("q_weight", "q_scale")
    bit_widths = (4,)

    def unmet_requirement(self, n: int, k: int, scheme: Scheme) -> str | None:
        return None if scheme == SCHEME else f"groups of {GROUP_SIZE}, zero points of {ZERO} and no activation order"

    def _round(self, groups: torch.Tensor, scheme: Scheme) -> Rounded:
        # All in fp16, and the offset is added before the rounding: both decide codes near a tie.
        narrow = groups.half()
        scales = narrow.abs().amax(2) / ZERO
        codes = ((narrow / scales[..., None]).nan_to_num(0) + ZERO).round().clamp(0, 2 * ZERO)
        return codes, scales, torch.full_like(scales, ZERO)

    def _size(self, tensors: Tensors, scheme: Scheme) -> tuple[int, int]:
        """The tensors do not record K, so that of a short last group comes back padded."""
        n, words = tensors["q_weight"].shape
        return n, 8 * words

    def _tensor_specs(self, n: int, k: int, scheme: Scheme) -> dict[str, TensorSpec]:
        groups = scheme.groups(k)
        return {
            "q_weight": TensorSpec((torch.uint32,), (n, 4 * groups)),
            "q_scale": TensorSpec((torch.float16,), (n, groups)),
        }

    def _pack(self, weights: Weights, scheme: Scheme) -> dict[str, torch.Tensor]:
        if weights.scales.dtype != torch.float16:
            raise FormatError(f"{self.name} has scales in float16, not in {weights.scales.dtype}")
        codes = functional.pad(weights.codes, (0, -weights.codes.shape[1] % GROUP_SIZE))
        return {"q_weight": pack_fields(codes, 4, torch.uint32), "q_scale": weights.scales}

    def _unpack(self, tensors: Tensors, n: int, k: int, scheme: Scheme) -> Weights:
        codes, scales = unpack_fields(tensors["q_weight"], 4, k), tensors["q_scale"]
        return Weights(codes, scales, torch.full_like(scales, ZERO), scheme.sequential_groups(k, codes.device), 4)
