"""The short accumulator of fp8 tensor cores: a fault if a subject claims better sums, and sound if it is declared."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuconform.device.discovery import Device
from gpuconform.mutants.mutant import Kind
from gpuconform.mutants.operators import FormulaMutants, truncated
from gpuconform.numerics.arithmetic import Accumulator, Arithmetic
from gpuconform.operators.language.scaled_products import BLOCK, E4M3, Scaling, scaled_gemm
from gpuconform.operators.language.subjects import FP8_BITS, FP8_TERMS, scaled_mm, why_not_by_tensor_or_row

PRODUCTS_PER_INSTRUCTION = 32
EMPTIED = Arithmetic(sums=Accumulator(FP8_BITS, FP8_TERMS))
NEVER_EMPTIED = Arithmetic(sums=Accumulator(FP8_BITS))

mutant = FormulaMutants()
MUTANTS = mutant.mutants


def hopper_sums(x: Tensor, weights: Tensor) -> Tensor:
    """Multiply e4m3 matrices [..., m, k] and [..., n, k] as a chain of Hopper's `wgmma` instructions does.

    Each aligns its products and the accumulator to their largest exponent, and truncates them and their sum. The
    exponent of a product is the sum of its factors', and a subnormal factor has that of the smallest normal number.
    """
    x, weights = x.float()[..., None, :], weights.float()[..., None, :, :]
    powers = (truncated(one.abs().clamp_min(torch.finfo(E4M3).tiny), 1) * (one != 0) for one in (x, weights))
    blocks = (one.split(PRODUCTS_PER_INSTRUCTION, -1) for one in (x, weights, *powers))
    total = x.new_zeros(())
    for a, b, power_of_a, power_of_b in zip(*blocks, strict=True):
        largest = torch.maximum((power_of_a * power_of_b).amax(-1), truncated(total.abs(), 1))
        unit = (largest * 2.0 ** (1 - FP8_BITS)).clamp_min(torch.finfo(torch.float32).tiny)
        units = (a * b).div_(unit[..., None]).trunc_().sum(-1) + (total / unit).trunc()
        total = truncated(units * unit, FP8_BITS)
    return total


def on_hopper(fast: bool) -> Callable[..., Tensor]:
    """Return a `scaled_gemm` that moves its sums to fp32 after each block, or if `fast` only where scales change."""

    def multiply(
        x: Tensor, weights: Tensor, x_scales: Tensor, weight_scales: Tensor, scaling: Scaling, out_dtype: torch.dtype
    ) -> Tensor:
        if fast and scaling != "block":
            return (hopper_sums(x, weights) * x_scales * weight_scales.T).to(out_dtype)
        parts = hopper_sums(_in_blocks(x), _in_blocks(weights))
        columns = torch.arange(len(weights), device=x.device) // scaling.columns
        return (parts * x_scales.T[..., None] * weight_scales[columns].T[:, None]).sum(0).to(out_dtype)

    return multiply


def _in_blocks(matrix: Tensor) -> Tensor:
    """Turn [rows, k] into [blocks, rows, BLOCK], or fewer columns if there is one block."""
    if (k := matrix.shape[1]) <= BLOCK:
        return matrix[None]
    return torch.nn.functional.pad(matrix.float(), (0, -k % BLOCK)).unflatten(1, (-1, BLOCK)).transpose(0, 1)


@mutant(scaled_gemm, Kind.SOUND, "extreme_values or long_sums", arithmetic=NEVER_EMPTIED)
def declared_fast_accumulation(*arguments: Any) -> Tensor:
    return on_hopper(fast=True)(*arguments)


@mutant(scaled_gemm, Kind.SOUND, "extreme_values or long_sums", arithmetic=EMPTIED)
def declared_short_accumulator(*arguments: Any) -> Tensor:
    return on_hopper(fast=False)(*arguments)


@mutant(scaled_gemm, Kind.ROUNDING, "long_sums")
def undeclared_short_accumulator(*arguments: Any) -> Tensor:
    return on_hopper(fast=False)(*arguments)


@mutant(scaled_gemm, Kind.ROUNDING, "extreme_values", arithmetic=EMPTIED)
def undeclared_fast_accumulation(*arguments: Any) -> Tensor:
    return on_hopper(fast=True)(*arguments)


def _is_ada_or_hopper(device: Device) -> bool:
    return device.architecture in ("sm_89", "sm_90")


@mutant(scaled_gemm, Kind.ROUNDING, "extreme_values", cards=_is_ada_or_hopper, supports=why_not_by_tensor_or_row)
def torch_claims_fp32_sums(*arguments: Any) -> Tensor:
    return scaled_mm(fast=False)(*arguments)


@mutant(scaled_gemm, Kind.ROUNDING, "extreme_values", cards=_is_ada_or_hopper, supports=why_not_by_tensor_or_row)
def fast_torch_claims_fp32_sums(*arguments: Any) -> Tensor:
    return scaled_mm(fast=True)(*arguments)
