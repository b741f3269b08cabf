"""Softmaxes and cross-entropies that are correct but for one fault."""

import torch
from torch import Tensor
from torch.nn import functional

from gpuconform.mutants.mutant import Kind
from gpuconform.mutants.operators import FormulaMutants
from gpuconform.operators.language.softmax import IGNORED, cross_entropy, softmax

mutant = FormulaMutants()
MUTANTS = mutant.mutants


@mutant(softmax, Kind.NAN, "extreme_values")
def first_block_all_masked(x: Tensor) -> Tensor:
    """The running maximum starts at minus infinity, and is subtracted from itself if a whole block is masked."""
    h = x.float()
    maximum, total = torch.full_like(h[:, :1], -torch.inf), torch.zeros_like(h[:, :1])
    for block in h.split(32, -1):
        before, maximum = maximum, torch.maximum(maximum, block.amax(-1, keepdim=True))
        total = total * (before - maximum).exp() + (block - maximum).exp().sum(-1, keepdim=True)
    return ((h - maximum).exp() / total).to(x.dtype)


@mutant(softmax, Kind.OVERFLOW)
def maximum_starts_at_zero(x: Tensor) -> Tensor:
    weights = (x.float() - x.amax(-1, keepdim=True).clamp_min(0)).exp()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


@mutant(cross_entropy, Kind.COMBINATION, "typical")
def ignored_labels_counted_in_the_mean(logits: Tensor, labels: Tensor, reduction: str) -> Tensor:
    losses = functional.cross_entropy(logits.float(), labels, reduction="none")
    return _reduced(losses, reduction, len(labels)).to(logits.dtype)


@mutant(cross_entropy, Kind.GRADIENT, "typical", differentiable=True)
def ignored_labels_get_a_gradient(logits: Tensor, labels: Tensor, reduction: str) -> Tensor:
    """The loss of an ignored row is zero, but its softmax stays in the gradient."""
    log_sums, counted = logits.float().logsumexp(-1), labels != IGNORED
    losses = log_sums - logits.float().gather(1, labels.clamp_min(0)[:, None])[:, 0].where(counted, log_sums.detach())
    return _reduced(losses, reduction, counted.sum()).to(logits.dtype)


@mutant(cross_entropy, Kind.ROUNDING, "long_sums", torch.float32)
def rows_counted_in_16_bits(logits: Tensor, labels: Tensor, reduction: str) -> Tensor:
    losses = functional.cross_entropy(logits.float(), labels, reduction="none")
    return _reduced(losses, reduction, (labels != IGNORED).sum().bfloat16()).to(logits.dtype)


@mutant(cross_entropy, Kind.OFFSET, "past_the_grid")
def labels_kept_in_16_bits(logits: Tensor, labels: Tensor, reduction: str) -> Tensor:
    return cross_entropy(logits, labels.where(labels == IGNORED, labels & 0xFFFF), reduction)


def _reduced(losses: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    return losses if reduction == "none" else losses.sum() / (count if reduction == "mean" else 1)
