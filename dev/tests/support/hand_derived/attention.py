"""Attention and its gradients in float64, with first-order error budgets that were derived step by step."""

from collections.abc import Mapping

import torch
from hand_derived.sums import (
    FP32_ROUNDOFF,
    FP32_SMALLEST_NORMAL,
    error_scale,
    product_error,
    roundoff,
    squared_sum_error,
)

from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.numerics.dependence import repeating_axes
from gpuconform.operators.attention.case import AttentionCase
from gpuconform.operators.definition import OUTPUT, UPSTREAM

SAMPLE, HEAD, POSITION, FEATURE = range(4)

EXP_ROUNDOFFS = 20
"""The error of a fast exponential, in fp32 roundoffs.

The loosest in use is `exp_u20` in torch's CPU attention, whose header states 20 units in the last place. CUDA
documents 2 + 1.173 |x| units for `__expf`. The part that grows with x is the change of base in SCORE_ROUNDINGS.
"""

SCORE_ROUNDINGS = 4
"""A score is rounded when it is scaled, masked, changed to base 2, and shifted by the largest score."""

TF32_BITS_LOST = 13


def budgets(case, operands, arithmetic, on_gpu):
    """Map each output and gradient to its value and its budget."""
    exact = _Attention(case, operands)
    squared = exact.squared_budgets(arithmetic, operands["query"].dtype, on_gpu)
    return {
        name if name == OUTPUT else f"d{name}": (value, squared[name].sqrt()) for name, value in exact.values.items()
    }


class _Attention:
    def __init__(self, case: AttentionCase, operands: Mapping[str, torch.Tensor]) -> None:
        self.case, self.q = case, operands["query"].double()
        self.k, self.v = (operands[name].double().repeat_interleave(case.group, 1) for name in ("key", "value"))
        self.repeats = {
            name: repeating_axes(operands[name]) if name in operands else set()
            for name in ("query", "key", "value", UPSTREAM)
        }
        self.products = scores = case.score_scale * self.q @ self.k.mT
        mask = operands.get("mask")
        if case.mask == "causal":
            mask = torch.ones(case.queries, case.keys, dtype=torch.bool).tril()
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        blind = scores.amax(-1, keepdim=True).isneginf()
        self.p = scores.softmax(-1).masked_fill_(blind, 0)
        self.scores, self.log_sum = scores, scores.logsumexp(-1, keepdim=True).masked_fill_(blind, 0)
        self.ties = _ties(self.p)
        self.values = {OUTPUT: self.p @ self.v}
        if UPSTREAM in operands:
            self.upstream = operands[UPSTREAM].double()
            self.dp = self.upstream @ self.v.mT
            self.delta = (self.p * self.dp).sum(-1, keepdim=True)
            self.ds = self.p * (self.dp - self.delta)
            self.by_head = {"key": case.score_scale * self.ds.mT @ self.q, "value": self.p.mT @ self.upstream}
            self.values["query"] = case.score_scale * self.ds @ self.k
            self.values |= {name: self._over_group(gradient) for name, gradient in self.by_head.items()}

    def _over_group(self, by_head: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(by_head, 1, (-1, self.case.group)).sum(2)

    def _copies(self, terms: int, axis: int, *operands: str) -> int:
        """The number of equal products in a sum of these operands' products along an axis."""
        return terms if all(axis in self.repeats[name] for name in operands) else 1

    def squared_budgets(self, arithmetic: Arithmetic, dtype: torch.dtype, on_gpu: bool) -> dict[str, torch.Tensor]:
        """Every local here is a square: of a value, or of the budget of its error."""
        case, info, width = self.case, torch.finfo(dtype), self.v.shape[-1]
        # The low part of a split operand is subnormal long before the operand is.
        floor = FP32_SMALLEST_NORMAL * (2**TF32_BITS_LOST if arithmetic.operands == "3xtf32" else 1)
        q, k, v = (error_scale(operand, floor).square() for operand in (self.q, self.k, self.v))
        p, out, products = (t.square() for t in (self.p, self.values[OUTPUT], self.products))
        scale, unit, stored = case.score_scale**2, FP32_ROUNDOFF**2, roundoff(dtype) ** 2
        # fp16 has gradual underflow. The others may be flushed to zero.
        underflow = (info.smallest_normal * (roundoff(dtype) if dtype == torch.float16 else 1)) ** 2
        tied = self.ties > 1

        def summing(
            terms: int, squares: torch.Tensor, total: torch.Tensor, copies: torch.Tensor | float = 1.0
        ) -> torch.Tensor | float:
            """Relative to `squares + total`, the mean square of the partial sums."""
            sums = squared_sum_error(terms, squares, total, arithmetic, dtype, on_gpu, copies)
            return sums + product_error(arithmetic) ** 2

        def summed(terms: int, squares: torch.Tensor, total: torch.Tensor, copies: int = 1) -> torch.Tensor:
            vanishing = (terms * FP32_ROUNDOFF * FP32_SMALLEST_NORMAL) ** 2
            return summing(terms, squares, total, copies) * (squares + total) + vanishing

        magnitudes = products + self.scores.masked_fill(self.p == 0, 0).square_() + self.log_sum.square()
        copies = self._copies(case.head_size, FEATURE, "query", "key")
        score_error = summed(case.head_size + 2, scale * q @ k.mT, products, copies)
        score_error += SCORE_ROUNDINGS * unit * magnitudes + EXP_ROUNDOFFS**2 * unit

        p_error = p * (score_error + stored) + underflow
        weighted = p @ v
        out_error = 2 * (p_error @ v + p_error.sum(-1, keepdim=True) * out) + 2 * summed(case.keys, weighted, out)
        # Equal weights are rounded alike, and lose the same each time that they are added.
        in_step = (stored + EXP_ROUNDOFFS**2 * unit + summing(case.keys, weighted, out, self.ties)) * tied
        out_error += 2 * in_step * out
        if "query" not in self.values:
            return {OUTPUT: out_error}

        upstream = error_scale(self.upstream, floor).square()
        dp, ds, delta = (t.square() for t in (self.dp, self.ds, self.delta))
        # These two are shared by a whole row, so they add up along it in step.
        log_sum_error = (p * score_error).sum(-1, keepdim=True) + summing(case.keys, delta, delta, self.ties)
        log_sum_error += SCORE_ROUNDINGS * unit * self.log_sum.square()
        copies = self._copies(width, FEATURE, UPSTREAM, "value")
        rounded_out = out_error + (stored + summing(width, out, out, copies)) * out
        delta_error = (upstream * rounded_out).sum(-1, keepdim=True) + 2 * in_step.amax(-1, keepdim=True) * delta
        if FEATURE in self.repeats["value"]:
            delta_error += (self.upstream * rounded_out.sqrt()).sum(-1, keepdim=True).square()
        delta_error += summing(max(case.keys, width), delta, delta, copies) * delta
        dp_error = summed(width, upstream @ v.mT, dp, copies)
        # A kernel may apply the scale before it stores ds, which then underflows sooner.
        ds_error = ds * (score_error + 2 * stored) + p * dp_error + underflow * (max(1, 1 / scale) + dp + delta)
        delta_error += ((self.p if POSITION in self.repeats["value"] else p) * dp_error).sum(-1, keepdim=True)
        if POSITION in self.repeats["key"]:
            # Equal keys have equal errors in their scores, which no longer average out in the log-sum-exp.
            log_sum_error += (self.p * score_error).sum(-1, keepdim=True)
            delta_error += log_sum_error * delta

        dq = self.values["query"].square()
        dq_error = scale * (ds_error @ k + delta_error * (self.p @ self.k).square()) + log_sum_error * dq
        dq_error += summed(case.keys, scale * ds @ k, dq)
        budgets = {OUTPUT: out_error, "query": dq_error}

        # Rows with the same query, the same upstream gradient or equal weights err alike.
        alike = self.repeats["query"] | self.repeats[UPSTREAM] | ({HEAD, POSITION} if tied.sum() > 1 else set())
        upstream_copies = self._copies(case.queries, POSITION, UPSTREAM) * self._copies(case.group, HEAD, UPSTREAM)
        copies = upstream_copies if self.repeats["query"] or tied.any() else 1
        for name, factor, weights, weight_error, squares, operand, operand_squares in (
            ("key", scale, self.ds, ds_error + p * delta_error + ds * log_sum_error, ds, self.q, q),
            ("value", 1.0, self.p, p_error + p * log_sum_error, p, self.upstream, upstream),
        ):
            gradient, error = self.by_head[name].square(), factor * weight_error.mT @ operand_squares
            if POSITION in alike:
                # The rows' errors are the same, or the same part of weights of either sign.
                for limits in (weight_error.sqrt(), weight_error.sqrt().copysign(weights)):
                    error += factor * (limits.mT @ operand).square()
            error += summed(case.queries * case.group, factor * squares.mT @ operand_squares, gradient, copies)
            # With grouped heads, each head's gradient may be rounded before they are added.
            error += (case.group > 1) * (stored * gradient + underflow)
            budgets[name] = self._over_group(error) * (case.group if HEAD in alike else 1)
        return budgets


def _ties(weights: torch.Tensor) -> torch.Tensor:
    """For each row, the number of keys that have a weight if most of those weights are equal, and else 1."""
    # fp32 hides the order in which float64 summed each score.
    narrow = weights.float()
    seen = narrow > 0
    count = seen.sum(-1, keepdim=True)
    at_the_top = (narrow == narrow.amax(-1, keepdim=True)).sum(-1, keepdim=True)
    like_the_last = ((narrow[..., 1:] == narrow[..., :-1]) & seen[..., 1:]).sum(-1, keepdim=True) + 1
    equal = torch.maximum(at_the_top, like_the_last)
    return count.where((equal > 1) & (2 * equal > count), 1).clamp_min(1).double()
