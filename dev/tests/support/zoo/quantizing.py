"""Operators with 8-bit operands or outputs."""

import torch

import gpuconform
from gpuconform import Operand
from zoo.listing import BF16, FP16, FP32, mutant, sound

E4M3 = torch.float8_e4m3fn


@gpuconform.operator(x="rows width")
def quantize_rows(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-4) / 448
    return (x / scale).clamp(-448, 448).to(E4M3), scale


@sound(quantize_rows, BF16)
def by_a_reciprocal(x):
    largest = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-4)
    return (x * (448 / largest)).clamp(-448, 448).to(E4M3), largest * (1 / 448)


@mutant(quantize_rows, BF16)
def no_floor_under_the_scale(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x / scale).clamp(-448, 448).to(E4M3), scale


@mutant(quantize_rows, BF16)
def scale_returned_in_fp16(x):
    codes, scale = quantize_rows(x)
    return codes, scale.half().float()


@mutant(quantize_rows, BF16)
def subnormal_codes_flushed(x):
    codes, scale = quantize_rows(x)
    return codes.float().where(~(codes.float().abs() < 2**-7), 0).to(E4M3), scale


@gpuconform.operator(
    x="rows inputs",
    codes=Operand("outputs inputs", dtype=torch.int8),
    scales=Operand("outputs", dtype=FP32, low=2**-10, high=2**-8),
)
def w8a8(x, codes, scales):
    step = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-4) / 127
    return ((x / step).round() @ codes.float().T * step * scales).to(x.dtype)


def _packed(codes, scales, finish=lambda sums, step, scales: sums * (step * scales), rounding=torch.round):
    columns, scales = codes.T.long().contiguous(), scales.clone()

    def product(x):
        largest = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-4)
        return finish(rounding(x * (127 / largest)).long() @ columns, largest / 127, scales).to(x.dtype)

    return product


@sound(w8a8, FP16, packs=("codes", "scales"))
def integer_sums(codes, scales):
    return _packed(codes, scales)


@mutant(w8a8, FP16, packs=("codes", "scales"))
def scales_joined_in_fp16(codes, scales):
    return _packed(codes, scales, lambda sums, step, scales: sums * (step * scales).half().float())


@mutant(w8a8, FP16, packs=("codes", "scales"))
def weight_scales_in_bf16(codes, scales):
    return _packed(codes, scales.bfloat16().float())
