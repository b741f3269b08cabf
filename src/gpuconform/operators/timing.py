"""Timing any operator's subject on one case."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from gpuconform.device.discovery import Device
from gpuconform.measure.readings import Timing
from gpuconform.measure.timer import cold_copies, time_calls
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.operators.catalogue import operator_of
from gpuconform.operators.subjects import Subject

MAX_COPIES = 32
"""Operands so small that this many copies fit the cache are cached in a model too."""


class _DrawnInPlace(RandomSource):
    """Draws normal values and bytes on the device, since the host would take longer than the timing."""

    def __init__(self, label: object, device: torch.device) -> None:
        super().__init__(0, label, HOST)
        self._on_device = torch.Generator(device).manual_seed(0)

    def normal(self, shape: Sequence[int], dtype: torch.dtype, deviation: float = 1.0) -> torch.Tensor:
        values = torch.empty(shape, device=self._on_device.device)
        return values.normal_(0, deviation, generator=self._on_device).to(dtype)

    def integers(self, shape: Sequence[int], dtype: torch.dtype, low: int, high: int) -> torch.Tensor:
        if dtype != torch.uint8:
            return super().integers(shape, dtype, low, high)
        values = torch.empty(shape, dtype=dtype, device=self._on_device.device)
        return values.random_(low, high + 1, generator=self._on_device)


def time_case(subject: Subject, case: Any, device: Device) -> Timing:
    """Time the forward pass, rotating through copies of the operands so that each is read from memory."""
    operator = operator_of(subject).specialized(subject)
    draws = _DrawnInPlace(case, device.torch) if subject.built_in else RandomSource(0, case, HOST)
    operands = operator.random(case, replace(subject, differentiable=False), draws)
    placed = {name: tensor.to(device.torch) for name, tensor in operands.items()}
    count = min(MAX_COPIES, cold_copies(sum(tensor.nbytes for tensor in placed.values()), device))
    copies = [placed, *({name: tensor.clone() for name, tensor in placed.items()} for _ in range(count - 1))]
    with subject.running():
        return time_calls([operator.timed_call(subject, case, copy) for copy in copies], device)
