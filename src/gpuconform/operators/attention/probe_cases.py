"""The attentions that each probe takes."""

from dataclasses import replace
from typing import Any

from gpuconform.operators.attention.case import MASKS, MASKS_WITH_EMPTY_ROWS, AttentionCase, Mask
from gpuconform.operators.covering import CaseSpace
from gpuconform.operators.definition import OUTPUT, PAST_THE_GRID, TAIL_SIZES, LargeCase, ProbeCases

ALIGNED = AttentionCase(2, 2, 64, 64, 64)
SMALL = AttentionCase(1, 2, 32, 32, 32)
FACTORS: dict[str, list[Any]] = {
    "mask": list(MASKS),
    "lengths": [(128, 128), (1, 200), (77, 77), (40, 150), (150, 40)],
    "group": [1, 2, 4],
    "sizes": [(64, None), (128, None), (40, None), (32, 64)],
    "scale": [None, 0.3],
}
PATHS: dict[str, list[Any]] = {
    "mask": list(MASKS),
    "queries": [1, 7, 64, 129],
    "keys": [7, 64, 129, 191],
    "group": [1, 2],
    "head_size": [64, 32],
    "batch": [2],
}
"""129 leaves one row over from any tile, and 191 lacks one. There are always two samples and two key heads to share."""

VALUE_PATHS: dict[str, list[Any]] = PATHS | {
    "mask": ["none", "causal", "bool", "additive"],
    "keys": [7, 97, 256, 192],
    "batch": [1],
}
DEGENERATE: dict[str, list[Any]] = {
    "masking": [*((mask, False) for mask in MASKS), *((mask, True) for mask in MASKS_WITH_EMPTY_ROWS)],
    "queries": [1, 2, 65],
    "keys": [1, 2, 65],
    "sizes": [(1, 1, 1), (2, 2, 1), (1, 4, 4)],
    "head_size": [1, 8, 64],
}
"""`masking` is the mask and `empty_rows`. `sizes` is the batch, the heads and the group."""

IN_MODELS: dict[str, list[Any]] = {
    "batch": [1, 2],
    "heads": [(8, 1), (8, 4), (32, 4), (16, 16), (128, 128)],
    "lengths": [(128, 128), (1, 128), (256, 256), (1, 1024), (1024, 1024)],
    "sizes": [(64, None), (128, None), (80, None), (96, None), (256, None), (512, None), (192, 128), (576, 512)],
    "mask": list(MASKS),
}


def _path(group: int, **fields: Any) -> AttentionCase:
    return AttentionCase(heads=2 * group, group=group, **fields)


def _degenerate(masking: tuple[Mask, bool], sizes: tuple[int, int, int], **fields: Any) -> AttentionCase:
    return AttentionCase(*sizes[:2], group=sizes[2], mask=masking[0], empty_rows=masking[1], **fields)


def _unmasked(case: AttentionCase) -> bool:
    return case.mask == "none"


def _masked_by_row(case: AttentionCase) -> bool:
    return case.mask in ("bool", "additive")


def _combination(lengths: tuple[int, int], sizes: tuple[int, int | None], **fields: Any) -> AttentionCase:
    return AttentionCase(2, 4, *lengths, sizes[0], value_size=sizes[1], **fields)


def _in_a_model(
    batch: int, heads: tuple[int, int], lengths: tuple[int, int], sizes: tuple[int, int | None], mask: Mask
) -> AttentionCase:
    return AttentionCase(batch, heads[0], *lengths, sizes[0], heads[1], mask, value_size=sizes[1])


def _tails(position: int, size: int) -> list[AttentionCase]:
    return [
        replace(SMALL, queries=size, keys=TAIL_SIZES[(position + 7) % len(TAIL_SIZES)]),
        replace(SMALL, heads=1, queries=size, keys=size, mask=("causal", "additive")[position % 2]),
        *([replace(SMALL, head_size=size)] if size <= 256 else []),
        *([replace(SMALL, batch=size // 3 + 1, heads=size, queries=4, keys=8)] if size <= 33 else []),
    ]


CASES = ProbeCases(
    typical=(
        ALIGNED,
        AttentionCase(3, 4, 19, 45, 24, group=2, mask="additive"),
        AttentionCase(2, 3, 70, 70, 32, mask="causal"),
        AttentionCase(2, 2, 1, 96, 64, mask="padding"),
    ),
    several_tiles=[AttentionCase(1, 2, 290, 410, 64, mask=mask) for mask in ("causal", "bool")],
    tails=[case for position, size in enumerate(TAIL_SIZES) for case in _tails(position, size)],
    combinations=CaseSpace(FACTORS, _combination).cases(2),
    for_views=CaseSpace(PATHS, _path),
    for_values=CaseSpace(VALUE_PATHS, _path),
    degenerate=CaseSpace(DEGENERATE, _degenerate),
    in_models=CaseSpace(IN_MODELS, _in_a_model),
    past_the_grid=[
        AttentionCase(*sizes, 8, mask=mask)
        for sizes in (
            (PAST_THE_GRID, 1, 2, 2),
            (1, PAST_THE_GRID, 2, 2),
            (1, 1, PAST_THE_GRID, 2),
            (1, 1, 2, PAST_THE_GRID),
        )
        for mask in MASKS
        if mask in ("none", "additive")
    ],
    other_paths=[{"mask": mask} for mask in ("causal", "bool", "padding")],
    short_sums=[AttentionCase(2, 2, 64, keys, 8) for keys in (1, 2)],
    long_sums=[AttentionCase(1, 1, 32, 1024, 32), AttentionCase(1, 2, 2, 16_400, 32), AttentionCase(1, 1, 4100, 8, 32)],
    many_rows=[AttentionCase(66, 1, 3, 5, 8)],
    same_shapes=[
        replace(ALIGNED, **change)
        for change in ({}, {"mask": "causal"}, {"scale": 0.3}, {"mask": "bool"}, {"group": 2})
    ],
    gpu_filling=AttentionCase(8, 16, 128, 128, 64, mask="causal"),
    large_cases=lambda: [
        LargeCase(
            AttentionCase(3, 8, 256, 256, 128), "batch", {"query": 0, "key": 0, "value": 0, OUTPUT: 0}, _unmasked
        ),
        LargeCase(
            AttentionCase(1, 3, 256, 256, 128), "heads", {"query": 1, "key": 1, "value": 1, OUTPUT: 1}, _unmasked
        ),
        LargeCase(AttentionCase(1, 2, 255, 8, 128), "queries", {"query": 2, OUTPUT: 2}, _unmasked),
        *(
            LargeCase(
                AttentionCase(3, 1, 512, 1024, 32, mask=mask),
                "batch",
                {"mask": 0, "query": 0, "key": 0, "value": 0, OUTPUT: 0},
                _masked_by_row,
            )
            for mask in ("bool", "additive")
        ),
        LargeCase(
            AttentionCase(1, 1, 127, 8192, 32, mask="additive"),
            "queries",
            {"mask": 2, "query": 2, OUTPUT: 2},
            _masked_by_row,
        ),
    ],
    long_strides=[replace(ALIGNED, batch=3, heads=3, mask=mask) for mask in ("additive", "none")],
)
