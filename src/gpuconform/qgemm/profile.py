"""Timing quantized products on cold weights, alone or beside fp16 cuBLAS."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from gpuconform.device.discovery import Device
from gpuconform.levels import Level
from gpuconform.measure.readings import Timing
from gpuconform.measure.timer import cold_copies, time_calls
from gpuconform.numerics.draws import Draws
from gpuconform.qgemm.case import QgemmCase, Weights, random_weights
from gpuconform.qgemm.projections import TIMED_ROWS, VICUNA_7B, projection
from gpuconform.qgemm.subjects import timed_subjects

PEER = "dense-fp16"
GROUP_SIZE = 128

Product = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Row:
    """The median time of each subject, and of the peer, on one projection."""

    projection: str
    m: int
    k: int
    n: int
    median_us: dict[str, float]

    @property
    def best_us(self) -> float:
        return min(us for name, us in self.median_us.items() if name != PEER)

    @property
    def speed_up(self) -> float:
        return self.median_us[PEER] / self.best_us


def time_cold(pack: Callable[[Weights], Product], case: QgemmCase, dtype: torch.dtype, device: Device) -> Timing:
    """Rotate through enough copies of the weights that each is read from memory, as in a pass through a model."""
    draws = Draws(0, case, device.torch)
    weights, x = random_weights(case, dtype, draws), draws.normal((case.m, case.k), dtype)
    copies = cold_copies(weights.packed_bytes, device)
    return time_calls([partial(pack(weights.copy()), x) for _ in range(copies)], device)


def profiled_cases(device: Device) -> list[QgemmCase]:
    return [projection(name, m, GROUP_SIZE, device) for name in VICUNA_7B for m in TIMED_ROWS]


def over_peer(rows: list[Row]) -> dict[int, float]:
    """By M: the time of the better kernel over the peer's, both summed over the projections."""
    return {
        m: sum(row.best_us for row in rows if row.m == m) / sum(row.median_us[PEER] for row in rows if row.m == m)
        for m in TIMED_ROWS
    }


def time_beside_peer(case: QgemmCase, device: Device) -> Row:
    packers = {subject.id: subject.function for subject in timed_subjects(device, Level.STANDARD)} | {PEER: _dense}
    times = {name: time_cold(pack, case, torch.float16, device).median_us for name, pack in packers.items()}
    return Row(case.name, case.m, case.k, case.n, times)


def _dense(weights: Weights) -> Product:
    return partial(functional.linear, weight=weights.dequantized(torch.float16))
