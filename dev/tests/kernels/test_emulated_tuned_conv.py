"""The tiled direct kernel and the tuned Winograd kernels, run on the host."""

from dataclasses import replace

import emulator
import pytest

from gpuconform.built_in import our_convolutions
from gpuconform.core.levels import Level
from gpuconform.kernels.conv.spatial import direct_tiled
from gpuconform.kernels.conv.transforms.winograd_tuned import CublasPlan, FusedPlan
from gpuconform.numerics.checks import exact_answer, within_bounds
from gpuconform.numerics.exact import is_exact_on_integers
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.conv2d.layers import LAYERS
from gpuconform.operators.conv2d.problems import problem

RAGGED = ConvCase(4, 21, 70, (9, 15), (3, 3), padding=(1, 2))
GROUPED = ConvCase(2, 10, 6, (7, 8), (3, 3), padding=(0, 1), groups=2, bias=False)
FIVE_BY_FIVE = ConvCase(2, 9, 35, (7, 12), (5, 5), padding=(2, 2))
IMAGES = ConvCase(2, 3, 19, (34, 36), (3, 3), padding=(1, 1))


@pytest.fixture
def failures(cpu):
    def of(name, case, plan, capability=(9, 0)):
        subject = next(s for s in our_convolutions(cpu, Level.DEEP) if s.name == name)
        exact = is_exact_on_integers(subject.arithmetic)
        inputs, answer = problem(subject, case, cpu, seed=0, exact=exact)
        with emulator.emulated(capability):
            y = subject.function.implementation.on_cuda(inputs, plan)
        return [f.failure for f in (exact_answer if exact else within_bounds)(y, answer, subject) if f.failure]

    return of


@pytest.mark.parametrize(
    ("case", "multiprocessors", "whole", "split"),
    [(RAGGED, 1, 8, 0), (RAGGED, 5, 5, 3), (GROUPED, 132, 0, 2), (FIVE_BY_FIVE, 4, 0, 2)],
    ids=["whole", "runs-that-cross-tiles", "groups", "5x5"],
)
def test_direct_tiles_are_exact_whether_whole_or_split(failures, monkeypatch, case, multiprocessors, whole, split):
    monkeypatch.setattr(direct_tiled, "multiprocessors_of", lambda device: multiprocessors)
    plan = replace(direct_tiled.plans(case)[0], resident=1, min_saving=0)
    schedule = plan.schedule(case, multiprocessors)
    assert (schedule.whole_tiles, schedule.split_tiles) == (whole, split)
    assert not failures("direct.tiled", case, plan)


@pytest.mark.parametrize("case", [RAGGED, FIVE_BY_FIVE], ids=["3x3", "5x5"])
def test_direct_tiles_are_exact_on_turing(failures, case):
    assert not failures("direct.tiled", case, None, capability=(7, 5))


@pytest.mark.parametrize("multiprocessors", [16, 108, 132, direct_tiled.MAX_MULTIPROCESSORS])
def test_the_partial_sums_of_every_layer_fit_the_stated_workspace(multiprocessors):
    for case in (replace(layer, batch=batch) for layer in LAYERS for batch in (1, 8) if direct_tiled.plans(layer)):
        plan = direct_tiled.plans(case)[0]
        schedule = plan.schedule(case, multiprocessors)
        assert 4 * plan.tile_sums * (schedule.split_blocks + schedule.split_tiles) <= direct_tiled.workspace_bytes(case)


@pytest.mark.parametrize(
    ("case", "plan"),
    [
        (RAGGED, CublasPlan(32, transposed=True)),
        (GROUPED, CublasPlan()),
        (IMAGES, FusedPlan()),
        (replace(GROUPED, in_channels=4), FusedPlan()),
        (FIVE_BY_FIVE, CublasPlan()),
    ],
    ids=["transposed", "groups", "fused", "fused-groups", "5x5"],
)
def test_winograd_conforms(failures, case, plan):
    assert not failures("winograd4", case, plan)
