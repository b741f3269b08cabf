"""Attention and its gradients in float64, with first-order error budgets. docs/attention.md derives them."""

import functools
from collections.abc import Mapping

import torch

from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.numerics.bounds import FP32_ROUNDOFF, product_error, roundoff, squared_sum_error
from gpuconform.numerics.reference import Reference
from gpuconform.probes.operator import OUTPUT, UPSTREAM
from gpuconform.sdpa.case import AttentionCase

AXES = ("sample", "head", "position", "feature")
EXP_ROUNDOFFS = 20
"""The error of the fast exponentials that attention kernels use, in fp32 roundings."""

SCORE_ROUNDINGS = 4
"""Scaling, adding the mask, changing the base to 2, and subtracting the largest score."""


def references(case: AttentionCase, operands: Mapping[str, torch.Tensor]) -> dict[str, Reference]:
    exact = _Attention(case, operands)

    def reference(name: str, value: torch.Tensor) -> Reference:
        def budget(arithmetic: Arithmetic, dtype: torch.dtype, on_gpu: bool) -> torch.Tensor:
            return exact.squared_budgets(arithmetic, dtype, on_gpu)[name].sqrt()

        # The features of one position share their weights' errors, and those of all its keys one row's.
        independent = min(value[..., 0].numel(), case.batch * case.heads * case.queries)
        return Reference(value, value.abs(), case.keys, AXES, independent, own_budget=budget)

    return {name: reference(name, value) for name, value in exact.values.items()}


class _Attention:
    def __init__(self, case: AttentionCase, operands: Mapping[str, torch.Tensor]) -> None:
        self.case, self.q = case, operands["query"].double()
        self.k, self.v = (operands[name].double().repeat_interleave(case.group, 1) for name in ("key", "value"))
        self.products = scores = case.score_scale * self.q @ self.k.mT
        mask = operands.get("mask")
        if case.mask == "causal":
            mask = torch.ones(case.queries, case.keys, dtype=torch.bool).tril()
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        self.p, self.log_sum = scores.softmax(-1), scores.logsumexp(-1, keepdim=True)
        self.scores = scores.masked_fill(self.p == 0, 0)
        self.values = {OUTPUT: self.p @ self.v}
        if UPSTREAM in operands:
            self.upstream = operands[UPSTREAM].double()
            self.dp = self.upstream @ self.v.mT
            self.delta = (self.p * self.dp).sum(-1, keepdim=True)
            self.ds = self.p * (self.dp - self.delta)
            self.by_head = {"key": case.score_scale * self.ds.mT @ self.q, "value": self.p.mT @ self.upstream}
            self.values["query"] = case.score_scale * self.ds @ self.k
            self.values |= {name: self._over_group(gradient) for name, gradient in self.by_head.items()}
        self.squared_budgets = functools.cache(self._squared_budgets)

    def _over_group(self, by_head: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(by_head, 1, (-1, self.case.group)).sum(2)

    def _squared_budgets(self, arithmetic: Arithmetic, dtype: torch.dtype, on_gpu: bool) -> dict[str, torch.Tensor]:
        """Every local here is a square: of a value, or of the budget of its error."""
        case, info = self.case, torch.finfo(dtype)
        q, k, v, p, out = (t.square() for t in (self.q, self.k, self.v, self.p, self.values[OUTPUT]))
        scale, unit, stored = case.score_scale**2, FP32_ROUNDOFF**2, roundoff(dtype) ** 2
        # fp16 has gradual underflow. The others may be flushed to zero, far below anything that matters.
        underflow = (info.smallest_normal * (roundoff(dtype) if dtype == torch.float16 else 1)) ** 2

        def summing(terms: int) -> float:
            return squared_sum_error(terms, arithmetic, dtype, on_gpu) + product_error(arithmetic) ** 2

        magnitudes = self.products.square() + self.scores.square() + self.log_sum.square()
        score_error = summing(case.head_size + 2) * (scale * q @ k.mT + self.products.square())
        score_error += SCORE_ROUNDINGS * unit * magnitudes + EXP_ROUNDOFFS**2 * unit
        p_error = p * (score_error + stored) + underflow
        out_error = 2 * (p_error @ v + p_error.sum(-1, keepdim=True) * out) + 2 * summing(case.keys) * (p @ v + out)
        if "query" not in self.values:
            return {OUTPUT: out_error}

        upstream, dp, ds, delta = (t.square() for t in (self.upstream, self.dp, self.ds, self.delta))
        # These two are shared by a whole row, so they add up along it in step.
        log_sum_error = (p * score_error).sum(-1, keepdim=True) + summing(case.keys)
        log_sum_error += SCORE_ROUNDINGS * unit * self.log_sum.square()
        delta_error = (upstream * (out_error + (stored + summing(v.shape[-1])) * out)).sum(-1, keepdim=True)
        delta_error += summing(max(case.keys, v.shape[-1])) * delta
        dp_error = summing(v.shape[-1]) * (upstream @ v.mT + dp)
        ds_error = ds * (score_error + 2 * stored) + p * dp_error + underflow * (1 + dp + delta)
        delta_error += (p * dp_error).sum(-1, keepdim=True)

        dq = self.values["query"].square()
        dq_error = scale * (ds_error @ k + delta_error * (self.p @ self.k).square()) + log_sum_error * dq
        dq_error += summing(case.keys) * (scale * ds @ k + dq)
        by_head = {
            "key": (scale * (ds_error + p * delta_error + ds * log_sum_error).mT @ q, scale * ds.mT @ q),
            "value": ((p_error + p * log_sum_error).mT @ upstream, p.mT @ upstream),
        }
        budgets = {OUTPUT: out_error, "query": dq_error}
        for name, (error, norm) in by_head.items():
            gradient = self.by_head[name].square()
            # With grouped heads, each head's gradient may be rounded before they are added.
            error += summing(case.queries * case.group) * (norm + gradient)
            budgets[name] = self._over_group(error + (case.group > 1) * (stored * gradient + underflow))
        return budgets
