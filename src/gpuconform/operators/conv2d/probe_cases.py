"""The convolutions that each probe takes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.covering import CaseSpace
from gpuconform.operators.definition import OUTPUT, PAST_THE_GRID, TAIL_SIZES, LargeCase, ProbeCases

ALIGNED = ConvCase(2, 16, 32, (16, 16), (3, 3), padding=(1, 1))
RAGGED = ConvCase(3, 5, 7, (11, 14), (3, 3), padding=(1, 1))
GENERAL = ConvCase(4, 6, 10, (15, 18), (3, 2), stride=(2, 1), padding=(2, 1), dilation=(1, 3), groups=2)
POINTWISE = ConvCase(3, 24, 8, (7, 9), (1, 1), bias=False)
SEVERAL_TILES = ConvCase(2, 37, 35, (45, 52), (3, 3), stride=(2, 3), padding=(2, 3))
SMALL = replace(ALIGNED, batch=1, in_channels=8, out_channels=8, size=(8, 8))

FACTORS: dict[str, list[Any]] = {
    "filter_size": [(1, 1), (2, 2), (3, 3), (5, 5), (1, 4), (7, 2)],
    "stride": [(1, 1), (2, 2), (1, 3), (3, 2)],
    "padding": [(0, 0), (1, 1), (2, 0), (3, 6)],
    "dilation": [(1, 1), (2, 2), (1, 3), (2, 1)],
    "channels": [(1, 37, 35), (2, 3, 5), (4, 8, 16), (6, 1, 1), (3, 1, 2)],
    "size": [(16, 16), (13, 29), (22, 15)],
    "batch": [1, 3],
    "bias": [True, False],
}
"""`channels` is the groups, and the input and output channels of each."""

DENSE_3X3 = FACTORS | {"filter_size": [(3, 3)], "stride": [(1, 1)], "dilation": [(1, 1)], "size": [(3, 4), (13, 29)]}

PATHS: dict[str, list[Any]] = {
    "geometry": [(1, 1, 1), (3, 1, 1), (5, 1, 1), (3, 2, 1), (2, 1, 2)],
    "channels": [(1, 3, 8), (1, 32, 64), (1, 17, 33), (8, 1, 1)],
    "out_size": [(4, 16), (2, 33), (9, 7)],
    "batch": [1, 3],
    "padding": [0, 1],
    "bias": [True, False],
}
"""`geometry` is the filter's side, the stride and the dilation."""

DEGENERATE: dict[str, list[Any]] = {
    "geometry": [(1, 1, 1), (3, 1, 1), (3, 4, 1), (2, 1, 3)],
    "channels": [(1, 1, 1), (1, 1, 8), (1, 8, 1), (4, 1, 1)],
    "out_size": [(1, 1), (1, 9), (9, 1)],
    "batch": [1, 2],
    "padding": [0, 1, 4],
    "bias": [True, False],
}
IN_MODELS: dict[str, list[Any]] = {
    "batch": [1, 2],
    "out_size": [(side, side) for side in (8, 14, 32, 56)],
    "channels": [(1, 3, 64), (1, 3, 768), (1, 64, 64), (1, 64, 128), (1, 256, 256), (64, 1, 1), (32, 4, 4)],
    "geometry": [
        *((taps, stride, 1) for taps in (1, 3, 5, 7) for stride in (1, 2)),
        *((patch, patch, 1) for patch in (2, 4, 14, 16, 32)),
    ],
    "padding": [0, 1, 2, 3],
    "bias": [True, False],
}


def _path(geometry: tuple[int, int, int], out_size: tuple[int, int], padding: int, **fields: Any) -> ConvCase:
    """Padding is cut back where it would leave no input."""
    taps, stride, dilation = geometry
    spans = [(side - 1) * stride + dilation * (taps - 1) + 1 for side in out_size]
    paddings = tuple(min(padding, (span - 1) // 2) for span in spans)
    size = tuple(span - 2 * pad for span, pad in zip(spans, paddings, strict=True))
    squares: dict[str, Any] = {
        "filter_size": (taps, taps),
        "stride": (stride, stride),
        "dilation": (dilation, dilation),
    }
    return _combination(size=size, padding=paddings, **squares, **fields)


def _repeats_along(axis: int) -> Callable[[ConvCase], bool]:
    return lambda case: (case.filter_size[axis], case.stride[axis], case.padding[axis]) == (1, 1, 0)


def _combination(channels: tuple[int, int, int], **fields: Any) -> ConvCase:
    groups, inputs, outputs = channels
    return ConvCase(in_channels=groups * inputs, out_channels=groups * outputs, groups=groups, **fields)


def _tails(size: int) -> list[ConvCase]:
    return [
        replace(SMALL, batch=size, size=(4, 4)),
        replace(SMALL, in_channels=size, size=(4, 8)),
        replace(SMALL, out_channels=size),
        replace(SMALL, size=(size, 4)),
        replace(SMALL, size=(4, size)),
    ]


CASES = ProbeCases(
    typical=(ALIGNED, RAGGED, GENERAL, POINTWISE, SEVERAL_TILES),
    # From no padding to so much that whole windows lie in it.
    several_tiles=[replace(SEVERAL_TILES, padding=(rows, rows + 1)) for rows in range(6)],
    tails=[case for size in TAIL_SIZES for case in _tails(size)],
    combinations=[
        *(case for factors in (FACTORS, DENSE_3X3) for case in CaseSpace(factors, _combination).cases(2)),
        ConvCase(2, 3, 8, (35, 35), (11, 11), stride=(4, 4), padding=(2, 2)),
        ConvCase(2, 4, 6, (5, 7), (5, 7)),
    ],
    for_views=CaseSpace(PATHS | {"channels": [*PATHS["channels"], (2, 8, 8)]}, _path),
    for_values=CaseSpace(PATHS | {"batch": [1, 2, 17], "out_size": [(4, 16), (3, 5)]}, _path),
    degenerate=CaseSpace(DEGENERATE, _path),
    in_models=CaseSpace(IN_MODELS, _path),
    past_the_grid=[
        ConvCase(PAST_THE_GRID, 1, 2, (3, 4), (3, 3)),
        ConvCase(1, 1, PAST_THE_GRID, (3, 4), (3, 3)),
        ConvCase(1, 1, 1, (PAST_THE_GRID + 2, 3), (3, 3)),
        ConvCase(1, 1, 1, (3, PAST_THE_GRID + 2), (3, 3)),
        ConvCase(1, PAST_THE_GRID, 1, (3, 3), (3, 3)),
        ConvCase(1, PAST_THE_GRID, PAST_THE_GRID, (3, 3), (3, 3), groups=PAST_THE_GRID),
    ],
    other_paths=[{"filter_size": (1, 1)}, {"stride": (2, 2), "padding": (1, 1), "bias": False}],
    short_sums=[
        ConvCase(2, 1, 8, (12, 12), (1, 1)),
        ConvCase(2, 1, 8, (12, 12), (3, 3)),
        replace(ALIGNED, filter_size=(1, 1)),
        replace(ALIGNED, in_channels=32, size=(8, 8)),
    ],
    long_sums=[ConvCase(2, 256, 16, (8, 8), (3, 3), padding=(1, 1)), ConvCase(1, 2049, 8, (6, 6), (3, 3))],
    # Libraries that transform real rows may pack two into one complex row, at some lengths and counts only.
    many_rows=[ConvCase(2050, 1, 1, (1, length), (1, 9), bias=False) for length in (127, 1001)],
    same_shapes=[
        replace(ALIGNED, **change)
        for change in (
            {},
            {"padding": (0, 0)},
            {"padding": (2, 2), "dilation": (2, 2)},
            {"padding": (2, 2)},
            {"stride": (2, 2)},
            {"bias": False},
            {"groups": 2},
            {"size": (8, 32)},
            {"size": (32, 8)},
        )
    ],
    gpu_filling=ConvCase(8, 32, 64, (56, 56), (3, 3), padding=(1, 1)),
    large_cases=lambda: [
        LargeCase(ConvCase(3, 16, 16, (96, 96), (3, 3), padding=(1, 1)), "batch", {"x": 0, OUTPUT: 0}),
        LargeCase(
            ConvCase(1, 1024, 7, (3, 3), (3, 3)),
            "out_channels",
            {"weight": 0, "bias": 0, OUTPUT: 1},
            lambda case: case.groups == 1,
        ),
        LargeCase(
            ConvCase(1, 8, 7, (96, 96), (3, 3), padding=(1, 1)),
            "out_channels",
            {OUTPUT: 1, "weight": 0, "bias": 0},
            lambda case: case.groups == 1,
        ),
        LargeCase(ConvCase(1, 16, 16, (7, 1024), (1, 1)), "size", {"x": 2, OUTPUT: 2}, _repeats_along(0)),
        LargeCase(ConvCase(1, 16, 16, (1024, 7), (1, 1)), "size", {"x": 3, OUTPUT: 3}, _repeats_along(1)),
    ],
    long_strides=[replace(ALIGNED, batch=3, size=(8, 8))],
)
