"""A real layer as one subject's operands, with their reference."""

import functools
from dataclasses import dataclass

import torch

from gpuconform.core.outcomes import Inconclusive
from gpuconform.device.discovery import Device
from gpuconform.numerics.bounds import roundoff
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.numerics.reference import Reference
from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.operators.quantized_gemm.reference import solved_on
from gpuconform.operators.subjects import DTYPE_NAMES, Subject
from gpuconform.workloads.checkpoint.cases import LayerCase
from gpuconform.workloads.checkpoint.formats.format import dtype_name
from gpuconform.workloads.checkpoint.layers import QuantizedLayer

_loaded = functools.lru_cache(maxsize=1)(QuantizedLayer.load)


@dataclass(frozen=True)
class Problem:
    """A subject's operands and their reference. `caveat` says how the weights differ from the checkpoint's."""

    x: torch.Tensor
    weights: Weights
    reference: Reference
    caveat: str | None


def problem(subject: Subject, case: LayerCase, device: Device, seed: int) -> Problem:
    """Pairs random activations with the layer, whose scales take the subject's dtype. Each subject gets a copy."""
    subject.require_support(case.product)
    shared = _solved(case, subject.dtype, device, seed)
    return Problem(shared.x.clone(), shared.weights.copy(), shared.reference, shared.caveat)


@functools.lru_cache(maxsize=len(DTYPE_NAMES))
def _solved(case: LayerCase, dtype: torch.dtype, device: Device, seed: int) -> Problem:
    stored, name = _loaded(case.layer), dtype_name(dtype)
    scales = stored.scales.to(dtype)
    change = float((scales.double() - stored.scales.double()).abs().max())
    if change > roundoff(dtype) * float(stored.scales.abs().max()):
        raise Inconclusive(f"the {dtype_name(stored.scales.dtype)} scales of {case.layer.id} do not fit {name}")
    weights = Weights(stored.codes, scales, stored.zeros.to(dtype), stored.group_index, stored.bits)
    x = RandomSource(seed, case.id, HOST).normal((case.m, case.layer.k), dtype)
    x, weights, answer = solved_on(device.torch, x, weights)
    if not answer.value.to(dtype).isfinite().all():
        raise Inconclusive(f"the outputs of {case.layer.id} overflow {name} on activations of unit variance")
    caveat = f"{dtype_name(stored.scales.dtype)} scales rounded to {name}, for subject and reference alike"
    return Problem(x, weights, answer, caveat if change else None)
