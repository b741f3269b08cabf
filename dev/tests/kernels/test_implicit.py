"""The implicit GEMM's CUDA source, run on the host."""

from dataclasses import replace
from itertools import cycle

import emulator
import pytest
import torch

from gpuconform.built_in import our_convolutions
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import NotApplicable
from gpuconform.kernels.conv import stages
from gpuconform.kernels.conv.spatial import implicit
from gpuconform.numerics.checks import exact_answer
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.conv2d.probe_cases import ALIGNED, GENERAL
from gpuconform.operators.conv2d.problems import problem

TWO_BLOCKS_EACH_WAY = ConvCase(2, 72, 136, (9, 11), (3, 3), padding=(1, 1))
"""This case also has more steps than any tile has stages."""


def solved(cpu, case, precision="fp16"):
    (subject,) = (subject for subject in our_convolutions(cpu, Level.DEEP) if subject.id == f"implicit-{precision}")
    return subject, *problem(subject, case, cpu, seed=0, exact=True)


@pytest.mark.parametrize(
    ("tile", "precision"), list(zip(implicit.HOPPER_TILES + implicit.PORTABLE_TILES, cycle(("fp16", "bf16")))), ids=str
)
def test_every_tile_is_exact(cpu, tile, precision):
    for case in (TWO_BLOCKS_EACH_WAY, GENERAL):
        subject, inputs, answer = solved(cpu, case, precision)
        with emulator.emulated():
            y = implicit.on_cuda(inputs, tile)
        assert not any(finding.failure for finding in exact_answer(y, answer, subject))


def test_channels_last_operands_are_not_copied(cpu):
    _, inputs, _ = solved(cpu, replace(ALIGNED, size=(4, 4)))
    last = {name: getattr(inputs, name).contiguous(memory_format=torch.channels_last) for name in ("x", "weight")}
    with emulator.emulated(), stages.recording() as steps:
        y = implicit.on_cuda(inputs._replace(**last))
        assert [step.stage for step in steps] == [stages.ConvStage.CONVOLUTION]
        assert torch.equal(y, implicit.on_cuda(inputs))


def test_each_gpu_gets_only_tiles_that_it_can_run():
    with emulator.emulated((8, 6)):
        assert all(not tile.use_wgmma and tile.shared_bytes <= 99 * 1024 for tile in implicit.plans(ALIGNED))
    with emulator.emulated((7, 5)), pytest.raises(NotApplicable, match="compute capability 8"):
        implicit.plans(ALIGNED)
