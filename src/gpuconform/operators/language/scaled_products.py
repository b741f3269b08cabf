"""Matrix products of 8-bit and 4-bit floats, with scales."""

from enum import StrEnum

import torch
from torch import Tensor

from gpuconform.operators.declared.operands import Axis, Operand
from gpuconform.operators.decorators import operator

E4M3 = torch.float8_e4m3fn
BLOCK = 128
WHOLE = 2**40
"""Longer than any axis, so that one scale covers it."""

MX_BIAS = 127


class Scaling(StrEnum):
    """What shares a scale: a whole tensor, a row, or as in DeepSeek-V3, 1 × 128 activations and 128 × 128 weights."""

    TENSOR = "tensor"
    ROW = "row"
    BLOCK = "block"

    @property
    def rows(self) -> int:
        return WHOLE if self == "tensor" else 1

    @property
    def columns(self) -> int:
        return {"tensor": WHOLE, "row": 1, "block": BLOCK}[self]

    @property
    def depth(self) -> int:
        return BLOCK if self == "block" else WHOLE


def _scales(axes: str) -> Operand:
    return Operand(axes, dtype=torch.float32, low=2**-12, high=1, differentiable=False)


@operator(
    x=Operand("m k", dtype=E4M3),
    weights=Operand("n k", dtype=E4M3),
    x_scales=_scales("ceil(m/scaling.rows) ceil(k/scaling.depth)"),
    weight_scales=_scales("ceil(n/scaling.columns) ceil(k/scaling.depth)"),
    scaling=list(Scaling),
    out_dtype=torch.dtype,
    k=Axis(),
)
def scaled_gemm(
    x: Tensor, weights: Tensor, x_scales: Tensor, weight_scales: Tensor, scaling: Scaling, out_dtype: torch.dtype
) -> Tensor:
    if scaling != "block":
        return (x.float() @ weights.float().T * x_scales * weight_scales.T).to(out_dtype)
    return (_scaled(x, x_scales, 1, BLOCK) @ _scaled(weights, weight_scales, BLOCK, BLOCK).T).to(out_dtype)


@operator(
    x="m k",
    codes=Operand("n k/2", dtype=torch.uint8),
    exponents=Operand("n k/32", dtype=torch.uint8, low=MX_BIAS - 10, high=MX_BIAS),
    k=Axis(),
)
def scaled_gemm_mxfp4(x: Tensor, codes: Tensor, exponents: Tensor) -> Tensor:
    """32 weights share an E8M0 scale, which is given as its byte."""
    scales = (exponents.short() - MX_BIAS).float().exp2()
    return (x.float() @ _scaled(e2m1_values(codes), scales, 1, 32).T).to(x.dtype)


@operator(
    x="m k",
    codes=Operand("n k/2", dtype=torch.uint8),
    scales=Operand("n k/16", dtype=E4M3, low=2**-9, high=448),
    tensor_scale=Operand("", dtype=torch.float32, low=2**-14, high=2**-10, differentiable=False),
    k=Axis(),
)
def scaled_gemm_nvfp4(x: Tensor, codes: Tensor, scales: Tensor, tensor_scale: Tensor) -> Tensor:
    """16 weights share an e4m3 scale."""
    return (x.float() @ _scaled(e2m1_values(codes), scales.float(), 1, 16).T * tensor_scale).to(x.dtype)


def e2m1_values(codes: Tensor) -> Tensor:
    """Decode two 4-bit floats from each byte, the low half first. They are ±0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    nibbles = torch.stack((codes & 15, codes >> 4), -1).flatten(-2).to(torch.int8)
    magnitudes = nibbles & 7
    doubled = magnitudes.where(magnitudes < 4, (2 + (magnitudes & 1)) * (magnitudes // 2 * 2 - 2))
    return doubled.where(nibbles < 8, -doubled).float() / 2


def _scaled(values: Tensor, scales: Tensor, rows: int, depth: int) -> Tensor:
    """Multiply each block of `rows` × `depth` values by its scale. The last blocks may be short."""
    row, column = (torch.arange(length, device=values.device) for length in values.shape)
    return values.float() * scales.index_select(1, column // depth).index_select(0, row // rows)
