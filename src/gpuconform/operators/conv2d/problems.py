"""Operands with their reference, kept while all subjects meet them."""

import functools

import torch

from gpuconform.device.discovery import Device
from gpuconform.measure.draws import TimingDraws
from gpuconform.measure.readings import Timing
from gpuconform.measure.timer import time_calls
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.numerics.exact import largest_product
from gpuconform.numerics.reference import Reference
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs, integer_inputs, random_inputs
from gpuconform.operators.conv2d.reference import solved_on
from gpuconform.operators.subjects import Subject


def problem(
    subject: Subject, case: ConvCase, device: Device, seed: int, exact: bool = False
) -> tuple[ConvInputs, Reference]:
    """Random operands, or integers with an `exact` answer. The subject gets a copy of its own."""
    subject.require_support(case)
    limit = largest_product(case.terms, subject.dtype, subject.arithmetic) if exact else None
    inputs, answer = _solved(case, case.name, subject.dtype, device, seed, limit)
    return inputs.copy(), answer


def time_warm(subject: Subject, case: ConvCase, device: Device) -> Timing:
    """Operands stay cached where they fit: in a network, the layer before has just written the input."""
    inputs = _timed_inputs(case, subject.dtype, device).copy()
    with subject.running():
        return time_calls([lambda: subject.function(*inputs)], device)


@functools.lru_cache(maxsize=3)
def _solved(
    case: ConvCase, name: str, dtype: torch.dtype, device: Device, seed: int, limit: int | None
) -> tuple[ConvInputs, Reference]:
    return solved_on(device.torch, _drawn(case, name, seed, limit).to(dtype))


@functools.lru_cache(maxsize=2)
def _drawn(case: ConvCase, name: str, seed: int, limit: int | None) -> ConvInputs:
    """Every dtype rounds these. Cases compare by shape; the name gives layers of one shape different operands."""
    draws, dtype = RandomSource(seed, (case, name), HOST), torch.float32
    return random_inputs(case, dtype, draws) if limit is None else integer_inputs(case, dtype, draws, limit)


@functools.lru_cache(maxsize=1)
def _timed_inputs(case: ConvCase, dtype: torch.dtype, device: Device) -> ConvInputs:
    return random_inputs(case, dtype, TimingDraws(case, device.torch))
