"""Norms and activations."""

import math

import torch
from torch.nn import functional

import gpuconform
from gpuconform import Operand
from zoo.listing import BF16, FP16, FP32, in_order, mutant, sound


@gpuconform.operator(x="batch groups size", weight="groups size", bias="groups size", eps=[1e-5, 1e-2])
def group_norm(x, weight, bias, eps):
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    return ((x - mean) * torch.rsqrt(variance + eps) * weight + bias).to(x.dtype)


@sound(group_norm, FP32, differentiable=True)
def torchs_layer_norm(x, weight, bias, eps):
    return functional.layer_norm(x, x.shape[-1:], eps=eps) * weight + bias


@sound(group_norm, FP32)
def scale_and_shift(x, weight, bias, eps):
    mean = (in_order(x, block=8) / x.shape[-1])[..., None]
    scale = weight / (in_order((x - mean) ** 2, block=8)[..., None] / x.shape[-1] + eps).sqrt()
    return x * scale + (bias - mean * scale)


@mutant(group_norm, FP32)
def variance_in_one_pass(x, weight, bias, eps):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x.square().mean(-1, keepdim=True) - mean.square()).relu() + eps) * weight + bias


@mutant(group_norm, FP32)
def eps_outside_the_root(x, weight, bias, eps):
    return (x - x.mean(-1, keepdim=True)) / (x.std(-1, correction=0, keepdim=True) + eps) * weight + bias


@mutant(group_norm, FP16)
def eps_ignored(x, weight, bias, eps):
    return group_norm(x, weight, bias, 1e-5)


@mutant(group_norm, FP16)
def mean_kept_in_fp16(x, weight, bias, eps):
    centred = x.float() - x.mean(-1, keepdim=True)
    return (centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps) * weight + bias).half()


@gpuconform.operator(x="rows width", residual=Operand("rows width", in_place=True), weight="width")
def add_rms_norm(x, residual, weight):
    h = residual.add_(x).float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


@sound(add_rms_norm, BF16)
def keeps_the_sum_in_fp32(x, residual, weight):
    residual.copy_(h := x.float() + residual)
    return (h * weight / (in_order(h * h, block=32)[:, None] / x.shape[1] + 1e-6).sqrt()).to(x.dtype)


@mutant(add_rms_norm, FP16)
def squares_in_fp16(x, residual, weight):
    h = residual.add_(x)
    return (h * torch.rsqrt(h.square().float().mean(-1, keepdim=True) + 1e-6) * weight).half()


@mutant(add_rms_norm, FP16)
def mean_over_the_padded_width(x, residual, weight):
    h = residual.add_(x).float()
    padded = x.shape[1] + -x.shape[1] % 64
    return (h * torch.rsqrt(h.square().sum(-1, keepdim=True) / padded + 1e-6) * weight).half()


@mutant(add_rms_norm, FP16)
def residual_written_to_a_dense_copy(x, residual, weight):
    return add_rms_norm(x, residual.contiguous(), weight)


@gpuconform.operator(gate="rows width", up="rows width")
def geglu(gate, up):
    return (functional.gelu(gate.float()) * up).to(gate.dtype)


@sound(geglu, FP32, differentiable=True)
def by_erfc(gate, up):
    return up * torch.erfc(-gate / math.sqrt(2)) * gate / 2


@sound(geglu, FP32, differentiable=True)
def torchs_gelu(gate, up):
    return functional.gelu(gate) * up


@mutant(geglu, FP16)
def tanh_approximation(gate, up):
    return (functional.gelu(gate.float(), approximate="tanh") * up).half()


@mutant(geglu, FP16)
def rounds_before_the_product(gate, up):
    return functional.gelu(gate) * up


@mutant(geglu, FP32, differentiable=True)
def gradient_of_the_approximation(gate, up):
    approximate = functional.gelu(gate, approximate="tanh")
    return (functional.gelu(gate).detach() + (approximate - approximate.detach())) * up


@gpuconform.operator(x="time samples", temperature=[1.0, 0.3])
def column_logsumexp(x, temperature):
    return (x.float() / temperature).logsumexp(0).to(x.dtype)


@sound(column_logsumexp, FP32)
def online_in_base_two(x, temperature):
    top, total = x.new_full(x.shape[1:], -math.inf), x.new_zeros(x.shape[1:])
    for block in (x * (math.log2(math.e) / temperature)).split(max(16, len(x) // 64)):
        top, before = torch.maximum(top, block.amax(0)), top
        total = total * (before - top).exp2() + (block - top).exp2().sum(0)
    return (top + total.log2()) * math.log(2)


@mutant(column_logsumexp, FP32)
def no_maximum_taken_off(x, temperature):
    return (x / temperature).exp().sum(0).log()


@mutant(column_logsumexp, FP32)
def maximum_starts_at_zero(x, temperature):
    top = (x / temperature).amax(0).relu()
    return top + (x / temperature - top).exp().sum(0).log()


@mutant(column_logsumexp, FP32)
def one_maximum_for_all_columns(x, temperature):
    top = (x / temperature).max()
    return top + (x / temperature - top).exp().sum(0).log()


@gpuconform.operator(
    weight=Operand("count", in_place=True),
    gradient="count",
    mean=Operand("count", dtype=FP32, in_place=True),
    square=Operand("count", dtype=FP32, low=0, in_place=True),
    step=[1000, 1],
)
def adam(weight, gradient, mean, square, step):
    mean.mul_(0.9).add_(0.1 * gradient.float())
    square.mul_(0.999).add_(0.001 * gradient.float().square())
    weight.copy_(weight - 1e-3 * (mean / (1 - 0.9**step)) / ((square / (1 - 0.999**step)).sqrt() + 1e-8))


@sound(adam, FP32)
def as_torchs_optimizer(weight, gradient, mean, square, step):
    mean.lerp_(gradient, 0.1)
    square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    weight.addcdiv_(mean, square.sqrt() / math.sqrt(1 - 0.999**step) + 1e-8, value=-1e-3 / (1 - 0.9**step))


@mutant(adam, FP32)
def step_off_by_one(weight, gradient, mean, square, step):
    adam(weight, gradient, mean, square, step + 1)


@mutant(adam, FP32)
def mean_kept_in_bf16(weight, gradient, mean, square, step):
    adam(weight, gradient, mean, square, step)
    mean.copy_(mean.bfloat16())


@mutant(adam, FP32)
def gradient_used_as_scratch(weight, gradient, mean, square, step):
    adam(weight, gradient, mean, square, step)
    gradient.copy_(gradient.square())
