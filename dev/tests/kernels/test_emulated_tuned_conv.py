"""The tiled direct kernel, the fp32 product and the tuned Winograd kernels, run on the host."""

from dataclasses import replace

import emulator
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuconform.built_in import our_convolutions
from gpuconform.core.levels import Level
from gpuconform.kernels.conv import other_plans, product, stream_k
from gpuconform.kernels.conv.spatial import direct_tiled, implicit
from gpuconform.kernels.conv.transforms import fused_fft
from gpuconform.kernels.conv.transforms.winograd_tuned import FusedPlan
from gpuconform.numerics.checks import exact_answer, within_bounds
from gpuconform.numerics.exact import is_exact_on_integers
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.conv2d.probe_cases import CASES, GENERAL
from gpuconform.operators.conv2d.problems import problem

RAGGED = ConvCase(2, 13, 70, (9, 15), (3, 3), padding=(1, 2))
GROUPED = ConvCase(2, 10, 6, (7, 8), (3, 3), padding=(0, 1), groups=2, bias=False)
FIVE_BY_FIVE = ConvCase(2, 9, 35, (7, 12), (5, 5), padding=(2, 2))
IMAGES = ConvCase(2, 3, 19, (34, 36), (3, 3), padding=(1, 1))


@pytest.fixture
def failures(cpu):
    def of(name, case, plan, capability=(9, 0), multiprocessors=emulator.MULTIPROCESSORS):
        subject = next(s for s in our_convolutions(cpu, Level.DEEP) if s.name == name)
        exact = is_exact_on_integers(subject.arithmetic)
        inputs, answer = problem(subject, case, cpu, seed=0, exact=exact)
        with emulator.emulated(capability, multiprocessors):
            y = subject.function.implementation.on_cuda(inputs, plan)
        return [f.failure for f in (exact_answer if exact else within_bounds)(y, answer, subject) if f.failure]

    return of


@pytest.mark.parametrize(
    ("case", "multiprocessors", "whole", "split"),
    [(RAGGED, 2, 8, 0), (replace(RAGGED, batch=3), 2, 8, 4), (GROUPED, 132, 0, 4), (FIVE_BY_FIVE, 3, 0, 2)],
    ids=["whole", "whole-and-split", "groups", "5x5-runs-that-cross-tiles"],
)
def test_direct_tiles_are_exact_whether_whole_or_split(failures, case, multiprocessors, whole, split):
    plan = replace(direct_tiled.plan_for(case), sharers=1)
    assert plan.schedule(plan.work(case), multiprocessors)[:2] == (whole, split)
    assert not failures("direct.tiled", case, plan, multiprocessors=multiprocessors)


@pytest.mark.parametrize("name", ["direct.tiled", "im2col"])
def test_the_tiled_kernels_are_exact_on_turing(failures, name):
    assert not failures(name, GROUPED, None, capability=(7, 5))


@pytest.mark.parametrize("sharers", [0, 1], ids=["whole", "split"])
@pytest.mark.parametrize("plan", product.PLANS, ids=lambda plan: "{}x{}".format(*plan.tile))
def test_every_tile_of_the_product_is_exact(failures, plan, sharers):
    whole_vectors = ConvCase(2, 5, 130, (6, 6), (3, 3), padding=(1, 1))
    for case in (whole_vectors, replace(GENERAL, batch=2, size=(7, 6), filter_size=(4, 2))):
        assert not failures("im2col", case, replace(plan, sharers=sharers), multiprocessors=5)


@given(
    plan=st.sampled_from([*direct_tiled.PLANS, *product.PLANS]),
    work=st.builds(stream_k.Work, st.integers(1, 3000), st.integers(1, 99), st.sampled_from([8, 36, 50])),
    multiprocessors=st.integers(1, 200),
)
def test_a_schedule_covers_all_tiles_within_the_stated_workspace(plan, work, multiprocessors):
    whole, split, blocks, chunks = plan.schedule(work, multiprocessors)
    assert whole + split == work.tiles
    assert min(split, 1) <= blocks <= split * chunks
    assert plan.tile_sums * (blocks + split) <= plan.partial_floats(work)


@pytest.mark.parametrize(
    ("case", "plan"),
    [
        (RAGGED, None),
        (GROUPED, None),
        (IMAGES, FusedPlan()),
        (replace(GROUPED, in_channels=4), FusedPlan()),
        (FIVE_BY_FIVE, None),
    ],
    ids=["product", "groups", "fused", "fused-groups", "5x5"],
)
def test_winograd_conforms(failures, case, plan):
    assert not failures("winograd4", case, plan)


def test_the_probes_meet_every_plan_of_a_rotating_subject():
    def met(plan_of):
        return {plan_of(case) for case in (*CASES.combinations, *CASES.tails)}

    with emulator.emulated():
        of_implicit = met(other_plans.implicit_plan)
    assert set(implicit.HOPPER_TILES) <= of_implicit
    assert {getattr(plan, "positions", 0) for plan in of_implicit} >= set(implicit.strips.STRIP_LENGTHS)
    assert {plan.side for plan in met(other_plans.fft_plan)} == set(fused_fft.PLANES_PER_BLOCK)
    assert len(met(other_plans.product_plan)) == 2 * len(product.PLANS)
