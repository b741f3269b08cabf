"""The quantized products that each probe takes."""

from dataclasses import replace
from typing import Any

from gpuconform.operators.covering import CaseSpace
from gpuconform.operators.definition import OUTPUT, PAST_THE_GRID, TAIL_SIZES, LargeCase, ProbeCases
from gpuconform.operators.quantized_gemm.case import QgemmCase

GROUP_SIZES = (None, 16, 32, 64, 128, 256)
ALIGNED = QgemmCase(16, 512, 64, 128, zero_points=True)
FACTORS: dict[str, list[Any]] = {
    "m": [1, 6, 16, 40, 130],
    "k": [256, 416, 1000, 2304],
    "n": [64, 77, 272],
    "group_size": list(GROUP_SIZES),
    "zero_points": [False, True],
    "activation_order": [False, True],
}
PATHS: dict[str, list[Any]] = {
    "m": [1, 5, 16, 33, 129],
    "k": [256, 200],
    "n": [64, 24, 129],
    "group_size": [None, 32, 128],
    "zero_points": [False, True],
    "activation_order": [False, True],
}
DEGENERATE: dict[str, list[Any]] = PATHS | {"m": [1, 2], "k": [1, 2, 128], "n": [1, 8]}
IN_MODELS: dict[str, list[Any]] = PATHS | {
    "m": [1, 16, 64, 256],
    "k": [256, 768, 1024, 2048, 4096],
    "n": [256, 768, 1024, 2048, 4096],
    "group_size": list(GROUP_SIZES),
}


def _tails(size: int) -> list[QgemmCase]:
    return [
        replace(ALIGNED, m=size, k=256),
        replace(ALIGNED, m=3, k=256, n=size),
        replace(ALIGNED, m=1, k=256, n=8 * size),
        replace(ALIGNED, m=3, k=size, group_size=32),
        replace(ALIGNED, m=1, k=32 * size, n=16, group_size=32),
    ]


CASES = ProbeCases(
    typical=(
        ALIGNED,
        QgemmCase(5, 200, 21, 32, zero_points=True, activation_order=True),
        QgemmCase(1, 384, 48, None),
        QgemmCase(37, 256, 128, 64),
    ),
    several_tiles=[QgemmCase(m, 1408, 600, 128, zero_points=True) for m in (1, 300)],
    tails=[case for size in TAIL_SIZES for case in _tails(size)],
    combinations=CaseSpace(FACTORS, QgemmCase).cases(2),
    for_views=CaseSpace(PATHS, QgemmCase),
    for_values=CaseSpace(PATHS | {"m": [*PATHS["m"], 513], "n": [64, 24]}, QgemmCase),
    degenerate=CaseSpace(DEGENERATE, QgemmCase),
    in_models=CaseSpace(IN_MODELS, QgemmCase),
    past_the_grid=[
        QgemmCase(PAST_THE_GRID, 32, 8, 32),
        QgemmCase(1, 32, PAST_THE_GRID, 32),
        QgemmCase(1, PAST_THE_GRID, 8, 32),
    ],
    other_paths=[{"zero_points": True, "activation_order": True}, {"group_size": None}],
    short_sums=[QgemmCase(m, k, 64, 32) for m, k in ((1, 64), (16, 32), (40, 128))],
    long_sums=[
        QgemmCase(16, 4096, 64, 128),
        *(QgemmCase(m, 16_384 + 768, 32, size, zero_points=True) for m, size in ((1, 32), (20, 128), (4, None))),
    ],
    many_rows=[QgemmCase(258, 128, 16, 64)],
    same_shapes=[
        replace(ALIGNED, **change)
        for change in ({}, {"zero_points": False}, {"group_size": 64}, {"activation_order": True}, {"k": 256, "n": 128})
    ],
    gpu_filling=QgemmCase(16, 1024, 8192, 128),
    large_cases=lambda: [
        LargeCase(QgemmCase(7, 1024, 1024, 128), "m", {"x": 0, OUTPUT: 0}),
        LargeCase(QgemmCase(2, 4096, 7 * 64, 128), "n", {"codes": 0, "scales": 0, "zeros": 0, OUTPUT: 1}),
        LargeCase(QgemmCase(7, 128, 16_384, 128), "m", {OUTPUT: 0, "x": 0}),
    ],
    long_strides=[ALIGNED],
)
