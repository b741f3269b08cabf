"""Products and scans."""

import torch

import gpuconform
from zoo.listing import BF16, FP16, FP32, in_order, mutant, sound, truncated


@gpuconform.operator(x="rows inputs", weight="outputs inputs", bias="outputs")
def linear_silu(x, weight, bias):
    return torch.nn.functional.silu(x.float() @ weight.float().T + bias).to(x.dtype)


@sound(linear_silu, BF16, differentiable=True)
def split_in_three(x, weight, bias):
    parts = (a.float() @ b.float().T for a, b in zip(x.chunk(3, 1), weight.chunk(3, 1), strict=True))
    h = sum(parts, bias.float())
    return (h * torch.sigmoid(h)).to(x.dtype)


@sound(linear_silu, BF16)
def one_product_at_a_time(x, weight, bias):
    h = in_order(x.float()[:, None] * weight) + bias
    return (h / (1 + torch.exp2(h * -1.4426950408889634))).to(x.dtype)


@mutant(linear_silu, FP32)
def operands_of_sixteen_bits(x, weight, bias):
    return linear_silu(truncated(x, 16), truncated(weight, 16), bias)


@mutant(linear_silu, FP16)
def halves_joined_in_fp16(x, weight, bias):
    parts = (a.float() @ b.float().T for a, b in zip(x.chunk(2, 1), weight.chunk(2, 1), strict=True))
    return torch.nn.functional.silu(sum(part.half().float() for part in parts) + bias).half()


@mutant(linear_silu, FP16)
def output_truncated(x, weight, bias):
    return truncated(linear_silu(x.float(), weight, bias), 11).half()


@gpuconform.operator(x="batch time")
def running_sum(x):
    return x.float().cumsum(1).to(x.dtype)


@sound(running_sum, FP32)
def one_after_another(x):
    return torch.from_numpy(x.numpy().cumsum(1, dtype="float32"))


@sound(running_sum, FP32, differentiable=True)
def by_doubling(x):
    for power in range((x.shape[1] - 1).bit_length()):
        x = x + torch.nn.functional.pad(x, (2**power, -(2**power)))
    return x.clone()


@mutant(running_sum, FP16)
def carry_kept_in_fp16(x):
    blocks = [x[:, :0]]
    for block in x.split(32, 1):
        blocks.append((block.float().cumsum(1) + blocks[-1][:, -1:].sum(1, keepdim=True)).half())
    return torch.cat(blocks, 1)


@mutant(running_sum, FP32)
def carry_lost_after_4096(x):
    return torch.cat([block.cumsum(1) for block in x.split(4096, 1)], 1)


@mutant(running_sum, FP32)
def one_scan_through_all_rows(x):
    total = x.flatten().cumsum(0).view(x.shape)
    return total - (total[:, :1] - x[:, :1])


@gpuconform.operator(x="batch time channels", decay=gpuconform.Operand("batch time channels", low=0, high=1))
def linear_recurrence(x, decay):
    states = [torch.zeros_like(x[:, 0], dtype=FP32)]
    for t in range(x.shape[1]):
        states.append(decay[:, t] * states[-1] + x[:, t])
    return torch.stack(states[1:], 1).to(x.dtype)


@sound(linear_recurrence, FP32)
def associative_scan(x, decay):
    for shift in (2**power for power in range((x.shape[1] - 1).bit_length())):
        x = x + decay * torch.nn.functional.pad(x, (0, 0, shift, -shift))
        decay = decay * torch.nn.functional.pad(decay, (0, 0, shift, -shift))
    return x.clone()


@mutant(linear_recurrence, FP16)
def state_kept_in_fp16(x, decay):
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(torch.addcmul(x[:, t], decay[:, t], states[-1]))
    return torch.stack(states, 1)


@mutant(linear_recurrence, FP32)
def decay_clamped_for_a_logarithm(x, decay):
    return linear_recurrence(x, decay.clamp_min(1e-3))
