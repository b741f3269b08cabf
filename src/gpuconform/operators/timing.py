"""Timing any operator's subject on one case."""

from dataclasses import replace
from typing import Any

from gpuconform.device.discovery import Device
from gpuconform.measure.draws import TimingDraws
from gpuconform.measure.readings import Timing
from gpuconform.measure.timer import cold_copies, time_calls
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.operators.catalogue import operator_of
from gpuconform.operators.subjects import Subject

MAX_COPIES = 512
"""Operands so small that they need more copies than this are cached in a model too."""


def copies_of(operand_bytes: int, device: Device) -> int:
    """Make operands wholly cold or wholly warm. What stays in a cache that they nearly fill depends on addresses."""
    return count if (count := cold_copies(max(operand_bytes, 1), device)) <= MAX_COPIES else 1


def time_case(subject: Subject, case: Any, device: Device) -> Timing:
    """Time the forward pass, rotating through copies of the operands so that each is read from memory."""
    operator = operator_of(subject).specialized(subject)
    draws = TimingDraws(case, device.torch, HOST) if subject.built_in else RandomSource(0, case, HOST)
    operands = operator.random(case, replace(subject, differentiable=False), draws)
    placed = {name: tensor.to(device.torch) for name, tensor in operands.items()}
    count = copies_of(sum(tensor.nbytes for tensor in placed.values()), device)
    copies = [placed, *({name: tensor.clone() for name, tensor in placed.items()} for _ in range(count - 1))]
    with subject.running():
        return time_calls([operator.timed_call(subject, case, copy) for copy in copies], device)
