"""Liger's kernels as subjects: gpuconform run --kernels=examples/liger_subjects.py -k liger

Written for liger-kernel 0.8.7. Operands that Liger overwrites to save memory are cloned.
"""

import torch
from liger_kernel import ops

from gpuconform import Arithmetic, operators

ON_GPU = {"dtypes": [torch.bfloat16], "devices": ["cuda"], "differentiable": True}


def why_too_wide(case):
    return "a row must fit one block of 65,536" if case.width > 65_536 else None


def rounded_before_the_weight(x, weight, eps):
    h = x.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


@operators.rms_norm.subject("liger", **ON_GPU, supports=why_too_wide, formula=rounded_before_the_weight)
def rms_norm(x, weight, eps):
    offset, casting_mode, in_place = 0.0, "llama", False
    return ops.LigerRMSNormFunction.apply(x, weight, eps, offset, casting_mode, in_place)


@operators.layer_norm.subject("liger", **ON_GPU, supports=why_too_wide)
def layer_norm(x, weight, bias, eps):
    return ops.LigerLayerNormFunction.apply(x, weight, bias, eps)


@operators.softmax.subject("liger", **ON_GPU, arithmetic=Arithmetic(sums="16-bit", intermediates="16-bit"))
def softmax(x):
    """The backward pass multiplies and sums in the dtype of x."""
    return ops.LigerSoftmaxFunction.apply(x)


def gradient_rounded_twice(logits, labels, reduction):
    """The gradient is stored in the logits' place, and later scaled by the upstream one. `* 1` stands for that."""
    logits = logits.clone()
    if logits.requires_grad:
        logits.register_hook(lambda gradient: gradient * 1)
    return operators.cross_entropy(logits, labels, reduction)


@operators.cross_entropy.subject("liger", **ON_GPU, formula=gradient_rounded_twice)
def cross_entropy(logits, labels, reduction):
    weight, ignored, z_loss, smoothing = None, -100, 0.0, 0.0
    return ops.LigerCrossEntropyFunction.apply(logits.clone(), labels, weight, ignored, z_loss, smoothing, reduction)[0]


def why_not_rope(case):
    if case.interleaved:
        return "it turns only halves"
    return (
        "it holds a token in one block, and a larger one is slow to compile" if case.heads * case.half > 4096 else None
    )


@operators.rope.subject("liger", **ON_GPU, supports=why_not_rope, arithmetic=Arithmetic(intermediates="16-bit"))
def rope(x, cos, sin, positions, interleaved):
    """The backward pass overwrites its upstream gradient, which here is the copy that indexing makes."""
    query, key = x.clone().transpose(0, 1)[None], x.new_zeros(1, 1, len(x), x.shape[2])
    query, _ = ops.LigerRopeFunction.apply(query, key, cos[positions], sin[positions], None, 1, x.shape[2])
    return query[0].transpose(0, 1)


def rounded_before_the_product(gate, up):
    return torch.nn.functional.silu(gate) * up


@operators.swiglu.subject("liger", **ON_GPU, supports=why_too_wide, formula=rounded_before_the_product)
def swiglu(gate, up):
    return ops.LigerSiLUMulFunction.apply(gate.clone(), up.clone())
