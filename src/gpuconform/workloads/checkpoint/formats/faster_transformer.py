"""FasterTransformer's row-wise weights, as they are before it interleaves them for one GPU architecture.

`weight` is int8 [K, N × bits / 8] in two's complement, with the even output in the low nibble. `scales` is [N].
"""

import torch

from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.workloads.checkpoint.formats.fields import pack_fields, unpack_fields
from gpuconform.workloads.checkpoint.formats.format import FLOATS, Rounded, Scheme, Tensors, TensorSpec, WeightFormat


class FasterTransformer(WeightFormat):
    name = "faster-transformer"
    parts = ("weight", "scales")

    def unmet_requirement(self, n: int, k: int, scheme: Scheme) -> str | None:
        if scheme.group_size or scheme.zero_points or scheme.activation_order:
            return "one scale a row, with neither zero points nor activation order"
        return "an even N for 4 bits" if n * scheme.bits % 8 else None

    def _round(self, groups: torch.Tensor, scheme: Scheme) -> Rounded:
        middle, wide = 2 ** (scheme.bits - 1), groups.float()
        scales = wide.abs().amax(2) / middle
        # The original divides 0 by 0 in an empty row. Its scale is 0, so any code gives the same weights.
        ratios = (wide / scales[..., None]).nan_to_num(0).double()
        away_from_zero = (ratios.abs() + 0.5).floor().copysign(ratios)
        codes = away_from_zero.clamp(-middle, middle - 1) + middle
        return codes, scales.to(groups.dtype), torch.full_like(scales, middle)

    def _size(self, tensors: Tensors, scheme: Scheme) -> tuple[int, int]:
        k, row_bytes = tensors["weight"].shape
        return row_bytes * 8 // scheme.bits, k

    def _tensor_specs(self, n: int, k: int, scheme: Scheme) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec((torch.int8,), (k, n * scheme.bits // 8)), "scales": TensorSpec(FLOATS, (n,))}

    def _pack(self, weights: Weights, scheme: Scheme) -> dict[str, torch.Tensor]:
        # Flipping the top bit turns an offset code into two's complement, and back.
        signed = weights.codes.T ^ 2 ** (scheme.bits - 1)
        return {"weight": pack_fields(signed, scheme.bits, torch.int8), "scales": weights.scales[:, 0]}

    def _unpack(self, tensors: Tensors, n: int, k: int, scheme: Scheme) -> Weights:
        middle, scales = 2 ** (scheme.bits - 1), tensors["scales"][:, None]
        codes = unpack_fields(tensors["weight"], scheme.bits, n).T ^ middle
        return Weights(
            codes, scales, torch.full_like(scales, middle), scheme.sequential_groups(k, codes.device), scheme.bits
        )
