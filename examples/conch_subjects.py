"""conch's kernels as subjects: gpuconform run --kernels=examples/conch_subjects.py -k conch

Written for conch-triton-kernels 1.3.
"""

import functools

import torch
from conch.ops.activation.silu_and_mul import silu_and_mul
from conch.ops.attention.paged_attention import paged_attention
from conch.ops.attention.varlen_attention import varlen_attention
from conch.ops.embedding.rotary_embedding import rotary_embedding
from conch.ops.normalization.rms_norm import rms_norm
from conch.ops.quantization.gemm import scaled_gemm
from torch.nn import functional

from gpuconform import Accumulator, Arithmetic, operators

ON_GPU = {"dtypes": [torch.bfloat16], "devices": ["cuda"]}
SLOW_TO_COMPILE = "it holds a row in one block, and a larger one is slow to compile"
ALL_IN_16_BITS = Arithmetic(sums="16-bit", intermediates="16-bit")
SLOTS = 16


def rounded_before_the_weight(x, weight, eps):
    h = x.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def why_too_wide(case):
    return SLOW_TO_COMPILE if case.width > 32_768 else None


@operators.rms_norm.subject("conch", **ON_GPU, supports=why_too_wide, formula=rounded_before_the_weight)
def norm(x, weight, eps):
    return rms_norm(x, weight, eps)


@operators.swiglu.subject("conch", **ON_GPU, formula=lambda gate, up: functional.silu(gate) * up)
def swiglu(gate, up):
    return silu_and_mul(torch.cat([gate, up], 1))


def why_not_rope(case):
    return "it turns only halves" if case.interleaved else SLOW_TO_COMPILE if case.half > 1024 else None


@operators.rope.subject("conch", **ON_GPU, supports=why_not_rope, arithmetic=Arithmetic(intermediates="16-bit"))
def rope(x, cos, sin, positions, interleaved):
    """It turns a query and a key in place."""
    query, key = x.clone().flatten(1), x.new_zeros(len(x), x.shape[2])
    return rotary_embedding(positions, query, key, x.shape[2], torch.cat([cos, sin], 1))[0].reshape(x.shape)


def why_not_gemm(case):
    return "it takes no block scales" if case.scaling == "block" else None


def why_not_whole_tiles(case):
    return why_not_gemm(case) or ("k and n must be multiples of 64" if case.k % 64 or case.n % 64 else None)


fp8_gemm = functools.partial(operators.scaled_gemm.subject, **ON_GPU, arithmetic=Arithmetic(sums=Accumulator(14)))


@fp8_gemm("conch", supports=why_not_gemm)
@fp8_gemm("conch.tiles", supports=why_not_whole_tiles)
def gemm(x, weights, x_scales, weight_scales, scaling, out_dtype):
    """It states no limit on sizes, but masks no tail of k or n. The second subject shows what else is wrong."""
    return scaled_gemm(x, weights.T, x_scales, weight_scales, out_dtype, strict=True)


def why_not_varlen(case):
    return "it has no window" if case.window else None


def why_not_paged(case):
    return why_not_varlen(case) or ("tl.dot needs pages of 16 slots or more" if case.slots < SLOTS else None)


@operators.paged_attention.subject("conch", **ON_GPU, supports=why_not_paged, arithmetic=ALL_IN_16_BITS, outputs=1)
def paged(query, key_pages, value_pages, table, lengths, window, cap):
    """It ignores the stride of `lengths`. They are copied, since a stray one could keep its loop going for minutes."""
    return paged_attention(query, key_pages, value_pages, table, lengths.contiguous(), softcap=cap or 0.0)


@operators.varlen_attention.subject("conch", **ON_GPU, supports=why_not_varlen, arithmetic=ALL_IN_16_BITS, outputs=1)
def varlen(query, key, value, starts, causal, window, cap):
    """It reads keys and values from pages. These overlap, so that one starts at each token."""
    pages = (functional.pad(t, (0, 0, 0, 0, 0, SLOTS - 1)).contiguous() for t in (key, value))
    pages = (t.unfold(0, SLOTS, 1).movedim(-1, 1) for t in pages)
    table = starts[:-1, None] + torch.arange(0, len(key), SLOTS, dtype=starts.dtype, device=starts.device)
    options = {"causal": causal, "softcap": cap or 0.0, "strict": True}
    return varlen_attention(query, *pages, starts, len(query), starts.diff(), len(key), table, **options)
