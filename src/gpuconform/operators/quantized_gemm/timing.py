"""Timing a quantized product on weights that are not in the cache."""

from collections.abc import Callable
from functools import partial

import torch

from gpuconform.device.discovery import Device
from gpuconform.measure.draws import TimingDraws
from gpuconform.measure.readings import Timing
from gpuconform.measure.timer import cold_copies, time_calls
from gpuconform.operators.quantized_gemm.case import QgemmCase, Weights, random_weights

Product = Callable[[torch.Tensor], torch.Tensor]
Pack = Callable[[Weights], Product]


def time_cold(pack: Pack, case: QgemmCase, dtype: torch.dtype, device: Device) -> Timing:
    """Rotate through enough copies of the weights that each is read from memory, as in a pass through a model."""
    draws = TimingDraws(case, device.torch)
    weights, x = random_weights(case, dtype, draws), draws.normal((case.m, case.k), dtype)
    copies = cold_copies(weights.packed_bytes, device)
    return time_calls([partial(pack(weights.copy()), x) for _ in range(copies)], device)
