"""WGSL's bounds on expressions, against exact arithmetic, and on small programs."""

import itertools
import math
import operator
import random
from fractions import Fraction

import numpy as np
import pytest

from gpuconform.workloads.spiking.intervals import reals
from gpuconform.workloads.spiking.intervals.matching import OutcomeMatcher
from gpuconform.workloads.spiking.intervals.memory import StateBatch
from gpuconform.workloads.spiking.intervals.outcomes import outcomes_of
from gpuconform.workloads.spiking.intervals.ranges import MAX_INT, MIN_INT, Range, UnjudgeableError, integer_operation
from gpuconform.workloads.spiking.translate.parse import parse
from gpuconform.workloads.spiking.translate.subset import Array, atomic_add, stage

f32 = np.float32


def real(low, high=None):
    return reals.operand(np.array([low], np.float64), np.array([low if high is None else high], np.float64))


def ends(value):
    return tuple(float(end[0]) for end in reals.bounds(value))


def stepped(x, steps):
    return float((f32(x).view(np.int32) + np.int32(steps)).view(f32))


def neighbours(exact):
    near = f32(float(exact))
    other = np.nextafter(near, f32(math.inf if exact > Fraction(float(near)) else -math.inf))
    return [near] if exact == Fraction(float(near)) else [near, other]


def in_some_order(values, operation, draw):
    """Combine the values in a random order, each step fused or rounded either way, and perhaps flushed."""
    values = list(values)
    while len(values) > 1:
        draw.shuffle(values)
        exact = operation(values.pop(), values.pop())
        values.append(draw.choice([exact, rounded(exact, draw)]))
    return values[0]


def rounded(exact, draw):
    value = Fraction(float(draw.choice(neighbours(exact))))
    return draw.choice([value, Fraction(0)]) if abs(value) < reals.MIN_NORMAL else value


@pytest.mark.parametrize("exponents", [(-2, 2), (-30, 30), (-70, -30)])
def test_sums_of_products_in_any_order_and_rounding_are_within_the_bounds(exponents):
    draw = random.Random(0)
    for _ in range(100):
        shape = [draw.randint(1, 3) for _ in range(draw.randint(1, 4))]
        terms = [[float(f32(draw.uniform(-1, 1) * 2.0 ** draw.randint(*exponents))) for _ in range(n)] for n in shape]
        products = [list(itertools.accumulate(map(real, term), reals.multiply))[-1] for term in terms]
        low, high = ends(list(itertools.accumulate(products, reals.add))[-1])
        for _ in range(8):
            parts = [in_some_order(map(Fraction, term), operator.mul, draw) for term in terms]
            assert low <= rounded(in_some_order(parts, operator.add, draw), draw) <= high, terms


def test_one_operation_gives_just_its_two_neighbours_or_the_exact_result():
    tenth = float(f32(0.1))
    assert ends(reals.multiply(real(tenth), real(3))) == tuple(sorted(map(float, neighbours(Fraction(tenth) * 3))))
    assert ends(reals.add(real(199), real(1))) == (200, 200)
    assert ends(reals.add(real(1), real(-(2.0**-100))))[0] == stepped(1, -1)


@pytest.mark.parametrize(("a", "b"), [(1, 3), (stepped(3, 1), 3), (3, 3), (stepped(2, -1), 1), (-5, 7)])
def test_a_quotient_may_be_two_and_a_half_ulps_off_and_little_more(a, b):
    exact = Fraction(a) / Fraction(b)
    ulp = Fraction(2) ** (math.ceil(math.log2(abs(exact))) - 24)
    low, high = ends(reals.divide(real(a), real(b)))
    nearby = [stepped(float(exact), steps) for steps in range(-8, 9)]
    assert all(low <= x <= high for x in nearby if abs(Fraction(x) - exact) <= ulp * 5 / 2)
    assert max(exact - Fraction(low), Fraction(high) - exact) < 3.1 * reals.ULP * abs(exact)


def test_subnormals_may_be_flushed_and_nothing_is_promised_past_the_finite():
    assert ends(reals.multiply(real(2.0**-130), real(2.0**100)))[0] <= 0
    assert ends(reals.multiply(real(2.0**-100), real(2.0**-30))) == (0, 2.0**-130)
    with np.errstate(all="ignore"):
        for unbounded in (reals.divide(real(1), real(-1, 1)), reals.multiply(real(2.0**100), real(2.0**100))):
            assert ends(unbounded) == (-math.inf, math.inf)


def test_the_uncertainty_of_a_decaying_value_decays_too():
    x = real(1, 1.5)
    for _ in range(25):
        x = reals.materialized(reals.add(x, reals.negated(reals.multiply(real(0.625), x))))
    assert ends(x) == pytest.approx((0.375**25, 1.5 * 0.375**25), rel=1e-4, abs=0)


def test_integers_wrap():
    one = Range(np.int64(1), np.int64(1))
    assert integer_operation("+", Range(np.int64(MAX_INT), np.int64(MAX_INT)), one) == (MIN_INT, MIN_INT)
    assert integer_operation("+", Range(np.int64(0), np.int64(MAX_INT)), one) == (MIN_INT, MAX_INT)


class Cell:
    x: float
    v: float
    fired: bool
    mark: int


class World:
    cells: Array[Cell]
    total: Array[int]


@stage(over="cells")
def fire(world: World, index: int) -> None:
    cell = world.cells[index]
    cell.v = cell.x / 3
    if cell.v >= 1:
        cell.fired = True
        atomic_add(world.total[0], 10)
    else:
        cell.mark = 7


@stage(over="cells")
def scatter(world: World, index: int) -> None:
    world.total[int(world.cells[index].x / 3)] = 1


def violations(one, x, total=0, **fields):
    program = parse([one])
    before = {name: np.zeros(1, of.dtype) for name, of in program.buffers.elements}
    before["cells"]["x"] = x
    got = {"cells": before["cells"].copy(), "total": np.array([total], np.int32)}
    for name, value in fields.items():
        got["cells"][name] = value
    outcomes = outcomes_of(program, program.launches[one.name], StateBatch([before]), lanes=1)
    return [
        violation.text
        for violation in OutcomeMatcher(
            outcomes, StateBatch([before]), StateBatch([got]), StateBatch([got])
        ).violations()
    ]


FIRED, QUIET = {"v": 1, "fired": 1, "total": 10}, {"v": stepped(1, -1), "mark": 7}


def test_a_threshold_may_fall_either_way_only_inside_the_bound():
    assert violations(fire, 3, **FIRED) == violations(fire, 3, **QUIET) == []
    above, below = stepped(3, 12), stepped(3, -12)
    assert not violations(fire, above, **FIRED | {"v": above / 3})
    assert violations(fire, above, **QUIET | {"v": above / 3})
    assert violations(fire, below, **FIRED | {"v": below / 3})


@pytest.mark.parametrize(
    "mixed",
    [
        FIRED | {"v": QUIET["v"]},
        QUIET | {"v": 1},
        FIRED | {"mark": 7},
        FIRED | {"total": 0},
        FIRED | {"total": 5},
        QUIET | {"total": 10},
        QUIET | {"mark": 0},
    ],
    ids=str,
)
def test_a_mixture_of_two_outcomes_is_neither(mixed):
    assert violations(fire, 3, **mixed)


def test_nan_fails_even_where_any_number_would_pass():
    assert not violations(fire, math.inf, **FIRED | {"v": 123})
    assert "got nan" in violations(fire, math.inf, **FIRED | {"v": math.nan})[0]


@pytest.mark.parametrize(("x", "cause"), [(3, "index of total depends on rounding"), (7, "outside its 1 elements")])
def test_an_index_that_is_uncertain_or_outside_is_refused(x, cause):
    with pytest.raises(UnjudgeableError, match=cause):
        violations(scatter, x)
