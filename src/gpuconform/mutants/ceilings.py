"""Ceilings that run at half speed, which the GPU's own peak must expose without a baseline."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch

from gpuconform.device.architectures import architecture_named
from gpuconform.device.discovery import Device
from gpuconform.mutants.mutant import Kind, Mutant
from gpuconform.workloads.ceilings.cases import ON_A_GPU
from gpuconform.workloads.ceilings.work import Ceiling, CheckedCall, Matrix


@contextmanager
def at_half_speed(ceiling: Ceiling, device: Device) -> Iterator[None]:
    """Makes each call of this kind of ceiling do its work twice."""
    original = type(ceiling).work

    def work(self: Ceiling, on: torch.device, seed: int) -> CheckedCall:
        real = original(self, on, seed)  # type: ignore[arg-type]
        return replace(real, call=lambda: (real.call(), real.call()))

    with patch.object(type(ceiling), "work", work):
        yield


def _has_a_peak(ceiling: Ceiling, device: Device) -> bool:
    if not isinstance(ceiling, Matrix):
        return not device.hardware.mig_profile
    architecture = architecture_named(device.architecture or "")
    return bool(architecture.operations_per_clock(ceiling.precision, device.hardware.model))


MUTANTS = [
    Mutant(
        "ceilings",
        f"{ceiling.id}-at-half-speed",
        Kind.SLOW,
        functools.partial(at_half_speed, ceiling),
        backend="cuda",
        keyword=f"{ceiling.id} and (peak or implies)",
        alone=True,
        supports=functools.partial(_has_a_peak, ceiling),
    )
    for ceiling in ON_A_GPU
    if ceiling.id in ("memory-read", "host-to-device", "matrix-fp16")
]
