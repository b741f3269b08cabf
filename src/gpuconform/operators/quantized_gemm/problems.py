"""Operands with their reference, kept while all subjects meet them."""

import functools
from dataclasses import replace

import torch

from gpuconform.device.discovery import Device
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.numerics.exact import largest_product
from gpuconform.numerics.reference import Reference
from gpuconform.operators.quantized_gemm.case import QgemmCase, Weights, integer_activations, random_weights
from gpuconform.operators.quantized_gemm.reference import solved_on
from gpuconform.operators.subjects import Subject


def problem(
    subject: Subject, case: QgemmCase, device: Device, seed: int, exact: bool = False
) -> tuple[torch.Tensor, Weights, Reference]:
    """Random operands, or integers with an `exact` answer. The subject gets a copy of its own."""
    case = case.for_subject(subject)
    subject.require_support(case)
    limit = largest_product(case.k, subject.dtype, subject.arithmetic) if exact else None
    x, weights, answer = _solved(case, subject.dtype, device, seed, limit)
    return x.clone(), weights.copy(), answer


def fused_problem(
    subject: Subject, case: QgemmCase, device: Device, seed: int, addends: str
) -> tuple[torch.Tensor, Weights, dict[str, torch.Tensor], Reference]:
    """Integers, with "bias", "residual" or "bias+residual" half as large as the product: two roundings show."""
    x, weights, answer = problem(subject, case, device, seed, exact=True)
    draws, size = RandomSource(seed, (case, addends), device.torch), float(answer.value.square().mean().sqrt())
    shapes = {"bias": (case.n,), "residual": (case.m, case.n)}
    added = {name: draws.normal(shapes[name], subject.dtype, size / 2).round() for name in addends.split("+")}
    total = sum((tensor.double() for tensor in added.values()), torch.zeros_like(answer.value))
    return x, weights, added, replace(answer, value=answer.value + total, bias=total)


@functools.lru_cache(maxsize=1)
def _solved(
    case: QgemmCase, dtype: torch.dtype, device: Device, seed: int, limit: int | None
) -> tuple[torch.Tensor, Weights, Reference]:
    x, weights = _drawn(case, seed, limit)
    return solved_on(
        device.torch, x.to(dtype), replace(weights, scales=weights.scales.to(dtype), zeros=weights.zeros.to(dtype))
    )


@functools.lru_cache(maxsize=1)
def _drawn(case: QgemmCase, seed: int, limit: int | None) -> tuple[torch.Tensor, Weights]:
    """Every dtype rounds these."""
    draws, dtype = RandomSource(seed, case, HOST), torch.float32
    weights = random_weights(case, dtype, draws, integers=limit is not None)
    x = draws.normal((case.m, case.k), dtype) if limit is None else integer_activations(case, dtype, draws, limit)
    return x, weights
