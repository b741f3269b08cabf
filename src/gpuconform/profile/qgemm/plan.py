"""The plan of `gpuconform profile qgemm`: each kernel, peer and floor on each projection, with cold weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from gpuconform.device.discovery import Device
from gpuconform.kernels.decode.activation import activate
from gpuconform.kernels.qgemm.linear import ENTRY_POINT, KERNELS
from gpuconform.measure.draws import TimingDraws
from gpuconform.measure.timer import cold_copies, time_calls
from gpuconform.operators.quantized_gemm.case import QgemmCase, Weights, random_weights
from gpuconform.operators.quantized_gemm.projections import LAYER_OF_VICUNA_7B, projection
from gpuconform.operators.quantized_gemm.timing import Pack, Product
from gpuconform.profile.plan import Plan, Profile, Row
from gpuconform.profile.qgemm.peers import CUBLAS, HUMMING, TORCH, peers, read_floor_us
from gpuconform.profile.section import MAX_POINTS, Line, Panel, Plot, Statement, Table

GROUP_SIZE = 128
GPU_ROWS, CPU_ROWS = [2**power for power in range(12)], [1, 4, 16, 64, 128]
GEMV, TENSOR_CORES = "gemv-fp16", ("gemm-fp16", "wgmma-fp16")
MAX_GEMV_ROWS = 128
"""The GEMV's time grows with every row, and it has lost long before this many."""

OVERLAPPED_FLOOR, FLOOR = FLOORS = "overlapped-floor", "read-floor"
"""The overlapped floor is the stronger peer, and so comes first: it starts as early as our kernels do."""

DEPENDENT = "auto-dependent-fp16"
"""This is the entry point as a model runs it: a small kernel waits for each product and writes the next one's input."""

RATIOS = {
    "over_overlapped_floor": OVERLAPPED_FLOOR,
    "over_read_floor": FLOOR,
    "over_cublas": CUBLAS,
    "over_torch": TORCH,
    "over_humming": HUMMING,
}

Times = dict[int, float]
"""Times are medians in µs, keyed by M."""


class ProjectionStep(NamedTuple):
    subject: str
    case: QgemmCase

    def __str__(self) -> str:
        return f"{self.subject} on {self.case.name}"


@dataclass(frozen=True)
class ProjectionTimes:
    """profile.json stores one of these for each projection and M, with the times keyed by subject."""

    projection: str
    m: int
    k: int
    n: int
    median_us: dict[str, float]


class QgemmPlan(Plan[ProjectionStep, Times]):
    def __init__(self, device: Device, row_counts: Sequence[int] | None) -> None:
        self.devices, self.peers = [device], list(RATIOS.values())
        self._row_counts = sorted(row_counts or (GPU_ROWS if device.is_gpu else CPU_ROWS))

    def steps(self, device: Device) -> Sequence[ProjectionStep]:
        subjects = [FLOOR, *([OVERLAPPED_FLOOR] if device.is_gpu else []), *_packers(device)]
        cases = [projection("vicuna7b", name, 1, GROUP_SIZE, device) for name in LAYER_OF_VICUNA_7B]
        return [ProjectionStep(subject, case) for case in cases for subject in subjects]

    def measure(self, step: ProjectionStep, device: Device) -> Row[Times]:
        subject, case = step
        draws = TimingDraws(case, device.torch)
        weights = random_weights(case, torch.float16, draws)
        if subject in FLOORS:
            floor_us = read_floor_us(weights.packed_bytes, device, overlap=subject == OVERLAPPED_FLOOR)
            return Row(dict.fromkeys(self._row_counts, floor_us))
        x = draws.normal((max(self._row_counts), case.k), torch.float16)
        x, pack = x.bfloat16() if subject.endswith("bf16") else x, _packers(device)[subject]
        products = [pack(weights.copy()) for _ in range(cold_copies(weights.packed_bytes, device))]
        row_counts = [m for m in self._row_counts if subject != GEMV or m <= MAX_GEMV_ROWS]
        return Row({m: time_calls([partial(p, x[:m]) for p in products], device).median_us for m in row_counts})

    def present(self, rows: Mapping[ProjectionStep, Row[Times]]) -> Profile:
        times: dict[tuple[QgemmCase, int], ProjectionTimes] = {}
        for (subject, case), row in rows.items():
            for m in self._row_counts:
                entry = times.setdefault((case, m), ProjectionTimes(case.name, m, case.k, case.n, {}))
                if row.figures and m in row.figures:
                    entry.median_us[subject] = row.figures[m]
        return profile_of(list(times.values()), self.devices[0])


def profile_of(times: Sequence[ProjectionTimes], device: Device) -> Profile:
    names = list(dict.fromkeys(name for entry in times for name in entry.median_us))
    totals, floors = _totals_us(times), [floor for floor in FLOORS if floor in names]
    ratios = {ratio: by_m for ratio, peer in RATIOS.items() if (by_m := _over(totals, ENTRY_POINT, peer))}
    if dependent := _over(totals, DEPENDENT, OVERLAPPED_FLOOR):
        ratios["dependent_over_overlapped_floor"] = dependent
    gemm_from = gemm_wins_from(totals)

    def cells(median_us: Mapping[str, float]) -> list[str]:
        return [f"{median_us[name]:.1f}" if name in median_us else "" for name in names]

    rows = [[entry.projection, *map(str, (entry.m, entry.k, entry.n)), *cells(entry.median_us)] for entry in times]
    by_projection = Table("Median µs", ["projection", "M", "K", "N", *names], rows)
    sums = Table("Summed over the projections", ["M", *names], [[str(m), *cells(totals[m])] for m in totals], left=0)
    columns = {ratio.replace("_", " "): {m: f"{by_m[m]:.2f}" for m in by_m} for ratio, by_m in ratios.items()}
    for floor in floors:
        columns[f"share of {floor}"] = {m: f"{share:.0%}" for m, share in _over(totals, floor, ENTRY_POINT).items()}
    rows = [[str(m), *(column.get(m, "") for column in columns.values())] for m in totals]
    over = Table(f"The time of {ENTRY_POINT}, the entry point, over that of others", ["M", *columns], rows, left=0)

    crossover = f"The GEMV gives way to a GEMM {f'from M = {gemm_from} on' if gemm_from else 'at none of these M'}."
    statements = [
        Statement(f"{name} over {floor}", ", ".join(f"{x:.2f} at M = {m}" for m, x in by_m.items()))
        for name, floor in (*((ENTRY_POINT, floor) for floor in FLOORS), (DEPENDENT, OVERLAPPED_FLOOR))
        if (by_m := _over(totals, name, floor))
    ]
    statements.append(Statement("Crossover", crossover))
    if HUMMING not in names:
        statements.append(Statement("Humming", "It was not timed. It needs a GPU, and the package humming-kernels."))
    title = f"{device.id}: {device.hardware}; int4 in groups of {GROUP_SIZE}"
    title += ", cold weights" if device.is_gpu else "; the CPU forms, on shrunken projections"
    fields = {"rows": times, "summary": {**ratios, "gemm_wins_from": gemm_from}}
    images = {"qgemm": _plot(title, totals, names, floors[0] if floors else FLOOR, crossover)}
    tables = [by_projection, sums, over]
    return Profile("int4 GEMM", [title], tables, statements, fields, {"qgemm": by_projection}, images)


def gemm_wins_from(totals: Mapping[int, Mapping[str, float]]) -> int | None:
    """Return the smallest M from which on a tensor-core kernel beats the GEMV, or None if the GEMV wins at its last."""
    first = None
    for m, total in sorted(totals.items()):
        if GEMV in total:
            wins = any(total[name] < total[GEMV] for name in TENSOR_CORES if name in total)
            first = (first or m) if wins else None
    return first


def _packers(device: Device) -> dict[str, Pack]:
    return {f"{name}-fp16": pack for name, pack in KERNELS.items()} | peers(device) | {DEPENDENT: _dependent}


def _dependent(weights: Weights) -> Product:
    product = KERNELS["auto"](weights)
    return lambda x: product(activate("gated_silu", x))


def _totals_us(times: Sequence[ProjectionTimes]) -> dict[int, dict[str, float]]:
    """Sum over the projections, by M and subject. A subject that lacks a projection has no sum."""
    by_m: dict[int, list[dict[str, float]]] = {}
    for entry in times:
        by_m.setdefault(entry.m, []).append(entry.median_us)
    return {
        m: {name: sum(us[name] for us in parts) for name in parts[0] if all(name in us for us in parts)}
        for m, parts in by_m.items()
    }


def _over(totals: Mapping[int, Mapping[str, float]], name: str, other: str) -> dict[int, float]:
    return {m: total[name] / total[other] for m, total in totals.items() if name in total and other in total}


def _plot(title: str, totals: Mapping[int, Mapping[str, float]], names: list[str], floor: str, note: str) -> Plot:
    ticks = list(totals)[:: math.ceil(len(totals) / MAX_POINTS)]

    def panel(heading: str, shown: list[str], by_m: Callable[[str], Mapping[int, float]]) -> Panel:
        groups = {name: None if name in FLOORS else name for name in shown}
        return Panel(heading, [Line(n, [*map(by_m(n).get, ticks)], groups[n], n in RATIOS.values()) for n in shown])

    kernels = [name for name in names if name not in FLOORS]
    others = [name for name in names if name in RATIOS.values()]
    panels = [
        panel("Time (µs)", names, lambda name: {m: total[name] for m, total in totals.items() if name in total}),
        panel(f"Share of {floor}", kernels, partial(_over, totals, floor)),
        panel(f"Time of {ENTRY_POINT} over a peer's; lower is better", others, partial(_over, totals, ENTRY_POINT)),
    ]
    return Plot(
        f"{title}; summed over four projections", "M, the rows of activations", [*map(str, ticks)], panels, note
    )
