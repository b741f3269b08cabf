"""The implicit GEMM that TMA feeds, run on the host."""

from dataclasses import replace
from itertools import cycle

import emulator
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuconform.device.cuda import Source
from gpuconform.kernels.conv.spatial import implicit, strips
from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.conv2d.case import ConvCase, integer_inputs
from gpuconform.operators.conv2d.probe_cases import ALIGNED, CASES, RAGGED

WIDE = ConvCase(2, 72, 136, (9, 11), (3, 3), padding=(1, 1))
NARROW = ConvCase(5, 3, 72, (13, 14), (3, 3), padding=(1, 1))
"""On one multiprocessor, a block of every plan takes several tiles of these."""

PLANS = [(case, plan) for case in (WIDE, NARROW) for plan in strips.plans(case, 1)]


def is_exact(case, plan, dtype=torch.float16):
    inputs = integer_inputs(case, dtype, RandomSource(0, case, torch.device("cpu")), largest_product=16)
    with emulator.emulated(multiprocessors=1):
        y = implicit.on_cuda(inputs, plan)
    operands = (None if tensor is None else tensor.double() for tensor in inputs[:3])
    return torch.equal(y, torch.nn.functional.conv2d(*operands, *inputs[3:]).to(dtype))


@pytest.mark.parametrize(("planned", "dtype"), list(zip(PLANS, cycle((torch.float16, torch.bfloat16)))), ids=str)
def test_every_plan_is_exact(planned, dtype):
    assert is_exact(*planned, dtype)


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("rows", [1, 3, 4, 7])
def test_weights_stay_only_where_each_stage_keeps_its_taps(channels, rows):
    case = replace(NARROW, in_channels=channels, out_channels=8, filter_size=(rows, 3), batch=16 if channels < 8 else 3)
    plan = min(strips.plans(case, 1), key=lambda plan: plan.positions)
    assert plan.tiles(case) * rows > plan.resident * plan.stages
    assert is_exact(case, plan)


@pytest.mark.parametrize("channels", [5, 9])
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"padding": (0, 0), "bias": False},
        {"padding": (3, 6), "size": (2, 3)},
        {"padding": (0, 0), "size": (20, 3)},
        {"dilation": (2, 4), "size": (5, 70), "batch": 1},
        {"padding": (127, 0), "dilation": (63, 1), "size": (1, 3), "batch": 1},
        {"filter_size": (1, 2)},
    ],
    ids=str,
)
def test_rows_share_their_padding_whatever_it_is(channels, change):
    case = replace(RAGGED, in_channels=channels, **change)
    assert is_exact(case, min(strips.plans(case, 1), key=lambda plan: plan.positions))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(9, 300), st.integers(1, 9), st.integers(0, 10), st.sampled_from([3, 64]))
def test_a_tile_is_the_most_pixels_that_fit_from_any_column(width, taps, padding, channels):
    case = ConvCase(1, channels, 8, (1, width), (1, taps), padding=(0, padding))
    outputs = case.out_size[1]
    row = max(width + padding, outputs)

    def positions(pixels):
        return max((first + pixels - 1) // outputs * (row - outputs) + pixels for first in range(outputs))

    for plan in strips.plans(case, 132):
        assert plan.resident * (plan.shared_bytes + 1024) <= 228 * 1024
        assert positions(plan.pixels(case)) <= plan.positions < positions(plan.pixels(case) + 1)


@pytest.mark.parametrize(
    "change",
    [
        {"groups": 2},
        {"stride": (1, 2)},
        {"stride": (2, 1)},
        {"dilation": (1, 5)},
        {"padding": (0, 128)},
        {"dilation": (64, 1), "size": (200, 8)},
        {"size": (4, 2**15 + 1)},
        {"batch": 2**22 + 1},
    ],
    ids=str,
)
def test_a_case_past_a_limit_goes_to_the_general_kernel(change):
    with emulator.emulated():
        assert isinstance(implicit.plans(ALIGNED)[0], strips.StripPlan)
        assert set(implicit.plans(replace(ALIGNED, **change))) == set(implicit.HOPPER_TILES)


@pytest.mark.parametrize("family", ["typical", "combinations"])
def test_the_probes_reach_every_kernel_variant(family):
    with emulator.emulated():
        picked = [implicit.plans(case)[0] for case in getattr(CASES, family)]
    assert {getattr(plan, "channels", None) for plan in picked} == {None, 8, 64}


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("wait_on(shared.full[pipeline.stage], pipeline.round, tries_left);", "a race"),
        ("if (step > 0) arrive(shared.empty[pipeline.previous]);", "never completes"),
        ("wait_for_products<1>(sums);", "a race|while"),
        ("show_writes_to_async_units(), ", "no proxy fence"),
        ("wait_for_stores(), sync_consumers();", "a race"),
    ],
)
def test_the_emulator_catches_each_missing_wait(monkeypatch, line, fault):
    plan = min(strips.plans(WIDE, 1), key=lambda plan: plan.positions)
    source = plan.source(torch.float16)
    assert source.text.count(line) == 1
    monkeypatch.setattr(strips.StripPlan, "source", lambda *_: Source(source.name, source.text.replace(line, "")))
    with pytest.raises(emulator.Fault, match=fault):
        is_exact(replace(WIDE, out_channels=64), plan)
