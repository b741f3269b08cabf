"""Timing quantized products on cold weights, alone or beside their peers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.discovery import Device
from gpuconform.kernels.qgemm.linear import ENTRY_POINT, KERNELS
from gpuconform.measure.timer import cold_copies, time_calls
from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.quantized_gemm.case import random_weights
from gpuconform.operators.quantized_gemm.projections import LAYER_OF_VICUNA_7B, projection
from gpuconform.profile.qgemm.peers import CUBLAS, HUMMING, TORCH, Pack, peers, read_floor_us

GROUP_SIZE = 128
GEMV, FLOOR, OVERLAPPED_FLOOR = "gemv-fp16", "read-floor", "overlapped-floor"
TENSOR_CORES = ("gemm-fp16", "wgmma-fp16")
RATIOS = {
    "over_read_floor": FLOOR,
    "over_overlapped_floor": OVERLAPPED_FLOOR,
    "over_cublas": CUBLAS,
    "over_torch": TORCH,
    "over_humming": HUMMING,
}
MAX_GEMV_ROWS = 128
"""Its time grows with every row, and it has lost long before."""


@dataclass(frozen=True)
class Row:
    """The median time of each kernel, peer and floor on one projection."""

    projection: str
    m: int
    k: int
    n: int
    median_us: dict[str, float]


def contenders(device: Device) -> dict[str, Pack]:
    return {f"{name}-fp16": pack for name, pack in KERNELS.items()} | peers(device)


def time_projections(row_counts: Sequence[int], device: Device, rows: list[Row]) -> Iterator[str]:
    """Fills `rows`, and names each step before it. A kernel that the device lacks is left out."""
    for name in LAYER_OF_VICUNA_7B:
        case = projection("vicuna7b", name, 1, GROUP_SIZE, device)
        draws = RandomSource(0, case, device.torch)
        weights = random_weights(case, torch.float16, draws)
        x = draws.normal((max(row_counts), case.k), torch.float16)
        floors = {FLOOR: False} | ({OVERLAPPED_FLOOR: True} if device.is_gpu else {})
        floors_us = {floor: read_floor_us(weights.packed_bytes, device, overlap) for floor, overlap in floors.items()}
        by_m = {m: Row(case.name, m, case.k, case.n, dict(floors_us)) for m in row_counts}
        rows += by_m.values()
        for contender, pack in contenders(device).items():
            yield f"{contender} on {case.name}"
            try:
                copies = [pack(weights.copy()) for _ in range(cold_copies(weights.packed_bytes, device))]
            except NotApplicable:
                continue
            activations = x.bfloat16() if contender.endswith("bf16") else x
            for m, row in by_m.items():
                if contender != GEMV or m <= MAX_GEMV_ROWS:
                    calls = [partial(product, activations[:m]) for product in copies]
                    row.median_us[contender] = time_calls(calls, device).median_us


def totals_us(rows: Sequence[Row]) -> dict[int, dict[str, float]]:
    """By M and name, summed over the projections."""
    totals: dict[int, dict[str, float]] = {}
    for row in rows:
        total = totals.setdefault(row.m, {})
        for name, median_us in row.median_us.items():
            total[name] = total.get(name, 0) + median_us
    return totals


def ratios(totals: dict[int, dict[str, float]]) -> dict[str, dict[int, float]]:
    """The entry point's time over that of each floor and peer that was timed, by M."""
    return {
        ratio: {m: total[ENTRY_POINT] / total[other] for m, total in totals.items()}
        for ratio, other in RATIOS.items()
        if all(other in total for total in totals.values())
    }


def gemm_wins_from(totals: dict[int, dict[str, float]]) -> int | None:
    """The least M from which on a tensor-core kernel beats the GEMV. None if the GEMV still wins at its last."""
    first = None
    for m, total in sorted(totals.items()):
        if GEMV in total:
            wins = any(total[name] < total[GEMV] for name in TENSOR_CORES if name in total)
            first = (first or m) if wins else None
    return first
