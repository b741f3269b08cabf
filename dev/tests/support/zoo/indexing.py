"""Gathers, scatters and selections."""

import torch
from torch.nn import functional

import gpuconform
from gpuconform import Axis, Index, Lengths
from zoo.listing import BF16, FP16, FP32, in_order, mutant, sound


@gpuconform.operator(
    table="vocabulary width", tokens=Index("bags places", into="vocabulary"), lengths=Lengths("bags", up_to="places")
)
def embedding_mean(table, tokens, lengths):
    used = torch.arange(tokens.shape[1]) < lengths[:, None]
    return (table.float()[tokens].where(used[..., None], 0).sum(1) / lengths[:, None]).to(table.dtype)


@sound(embedding_mean, BF16, differentiable=True)
def torchs_embedding_bag(table, tokens, lengths):
    flat = tokens[torch.arange(tokens.shape[1]) < lengths[:, None]]
    return functional.embedding_bag(flat, table.float().contiguous(), lengths.cumsum(0) - lengths).to(table.dtype)


@mutant(embedding_mean, FP32)
def tokens_in_sixteen_bits(table, tokens, lengths):
    return embedding_mean(table, tokens & 0xFFFF, lengths)


@mutant(embedding_mean, FP32)
def padding_multiplied_by_zero(table, tokens, lengths):
    used = torch.arange(tokens.shape[1]) < lengths[:, None]
    return (table[tokens] * used[..., None]).sum(1) / lengths[:, None]


@mutant(embedding_mean, BF16)
def reciprocal_in_bf16(table, tokens, lengths):
    return (
        embedding_mean(table.float(), tokens, lengths) * lengths[:, None] * (1 / lengths[:, None]).bfloat16()
    ).bfloat16()


@gpuconform.operator(start="segments width", rows="count width", segment=Index("count", into="segments"))
def segment_sum(start, rows, segment):
    return start.float().index_add(0, segment, rows.float()).to(start.dtype)


@sound(segment_sum, FP32, differentiable=True)
def last_rows_first(start, rows, segment):
    return torch.zeros_like(start).index_put((segment.flip(0),), rows.flip(0), accumulate=True) + start


@mutant(segment_sum, FP16)
def atomics_in_fp16(start, rows, segment):
    total = start.clone()
    for some, where in zip(rows.chunk(8), segment.chunk(8), strict=True):
        total = segment_sum(total, some, where)
    return total


@mutant(segment_sum, FP32)
def differences_of_one_scan(start, rows, segment):
    totals = functional.pad(rows[segment.argsort()].cumsum(0), (0, 0, 1, 0))
    return start + totals[functional.pad(segment.bincount(minlength=len(start)).cumsum(0), (1, 0))].diff(dim=0)


@gpuconform.operator(logits="tokens experts", experts=Axis(at_least=2))
def top_two_gates(logits):
    return logits.float().topk(2).values.softmax(-1).to(logits.dtype)


@sound(top_two_gates, FP32)
def softmax_and_then_renormalized(logits):
    exponentials = (logits - logits.amax(-1, keepdim=True)).exp()
    kept = (exponentials / in_order(exponentials)[:, None]).topk(2).values
    return kept / kept.sum(-1, keepdim=True)


@mutant(top_two_gates, FP32)
def ties_taken_out_together(logits):
    first = logits.amax(-1, keepdim=True)
    second = logits.masked_fill(logits == first, -torch.inf).amax(-1, keepdim=True)
    return torch.cat((first, second), 1).softmax(-1)


@mutant(top_two_gates, FP32)
def experts_padded_with_zeros(logits):
    return top_two_gates(functional.pad(logits, (0, -logits.shape[1] % 32)))
