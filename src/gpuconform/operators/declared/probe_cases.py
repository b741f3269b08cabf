"""The cases that each probe takes, made from an operator's axes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpuconform.operators.covering import CaseSpace
from gpuconform.operators.declared.shapes import Shapes
from gpuconform.operators.definition import PAST_THE_GRID, TAIL_SIZES, LargeCase, ProbeCases

SMALL, MEDIUM, LARGE = 2**14, 2**17, 2**20
"""Limits on the elements of a case's largest tensor, which set the time that its reference takes."""

ALIGNED = (4, 8, 16, 64)
RAGGED = (3, 5, 19, 45)
TINY = (2, 3, 4, 8)
"""The lengths of the last four axes. Earlier axes repeat the first."""

WIDTHS = (768, 1000, 1025, 2049, 5120)
"""Kernels that hold a row in one block change their plan at such lengths, and models have them."""

LONG = (4096, 16_384 + 769)


WIDE, WIDEST = 5120, 2**17 + 5
"""Extreme values also meet a last axis this long, which takes other code paths. Masks meet one of several blocks."""


def wide_case(shapes: Shapes, length: int) -> Any:
    *others, last = shapes.axes
    return shapes.sized(shapes.base | dict.fromkeys(others, 2) | {last: length}, MEDIUM, [last])


def probe_cases(shapes: Shapes, large_cases: Callable[[], Iterator[LargeCase[Any]]]) -> ProbeCases[Any]:
    axes, settings = list(shapes.axes), shapes.settings()
    turns = itertools.cycle(settings)

    def case(lengths: Sequence[int], limit: int = SMALL, fixed: dict[str, int] | None = None, **setting: Any) -> Any:
        wanted = dict(zip(axes[::-1], itertools.chain(lengths[::-1], itertools.repeat(lengths[0])), strict=False))
        return shapes.sized(wanted | (fixed or {}) | (setting or next(turns)), limit, list(fixed or ()))

    def along_each(lengths: Sequence[int], others: Sequence[int], limit: int, largest: int = LARGE) -> list[Any]:
        # Each axis meets the settings in turn, also where there are as many settings as axes.
        made = (
            case(others, limit, {axis: length}, **settings[(turn + position) % len(settings)])
            for turn, length in enumerate(lengths)
            for position, axis in enumerate(axes)
        )
        return [one for one in dict.fromkeys(made) if shapes.elements(shapes.fields(one)) <= largest]

    def space(*lengths: int, last: Sequence[int] | None = None, limit: int = SMALL) -> CaseSpace[Any]:
        factors = {axis: last if last and axis == axes[-1] else lengths for axis in axes}
        return CaseSpace(factors | shapes.choices, lambda **fields: shapes.sized(fields, limit))

    def same_shapes() -> Iterator[Any]:
        yield from (case(ALIGNED, **setting) for setting in settings)
        yield from (case(lengths, **settings[0]) for lengths in ((8, 32), (32, 8)))

    return ProbeCases(
        typical=[
            case(ALIGNED),
            case(RAGGED),
            case((1, 96)),
            case((37, 256)),
            *(case(RAGGED, **s) for s in settings[4:]),
        ],
        several_tiles=[case((130, 300), MEDIUM), case((290, 137), MEDIUM), *along_each(WIDTHS, RAGGED[:2], SMALL)],
        tails=along_each(TAIL_SIZES, TINY, SMALL) + along_each(TAIL_SIZES[::4], (33,), SMALL),
        combinations=space(1, 6, 40, 130, last=(8, 77, 256)).cases(2),
        for_views=space(1, 5, 33, last=(7, 64, 129)),
        for_values=space(1, 5, 65, last=(64, 129)),
        degenerate=space(1, 2, 9),
        in_models=space(1, 16, 128, last=(64, 128, 256, 768, 1024, 2048, 4096), limit=LARGE),
        # A second axis keeps a length of two, since a softmax or a norm of one value hardly depends on it.
        past_the_grid=along_each([PAST_THE_GRID], (2,), 2 * PAST_THE_GRID, 2 * LARGE + SMALL),
        other_paths=[],
        short_sums=[case((2,), fixed={axis: 64}) for axis in axes] + [case((8,))],
        long_sums=along_each(LONG, TINY, MEDIUM) or [case((130, 300), MEDIUM)],
        many_rows=along_each([258], TINY, SMALL),
        same_shapes=list(same_shapes()),
        gpu_filling=case((1024,), LARGE),
        large_cases=large_cases,
        long_strides=[case((3, 64))],
    )
