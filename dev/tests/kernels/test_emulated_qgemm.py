"""The CUDA sources of the weight-only products and of the decoder, run on the host. Clusters need a GPU."""

from dataclasses import replace
from itertools import product

import emulator
import pytest

from gpuconform.built_in import our_quantized_gemms
from gpuconform.core.levels import Level
from gpuconform.kernels.decode import activation, attention, cache, norm, tokens
from gpuconform.kernels.qgemm.hopper import NarrowOrWgmma, Wgmma
from gpuconform.kernels.qgemm.packing import KernelFormat
from gpuconform.kernels.qgemm.plans import TILES, WgmmaPlan, narrow_plan_for
from gpuconform.numerics.checks import exact_answer
from gpuconform.operators.quantized_gemm.case import QgemmCase
from gpuconform.operators.quantized_gemm.models import MODELS
from gpuconform.operators.quantized_gemm.problems import fused_problem, problem
from gpuconform.workloads.decode.cases import checked_cases, generate
from gpuconform.workloads.decode.judgement import check_logits

OUTPUTS = {n for model in MODELS.values() for _, n in model.projections.values()}
NARROW_PLANS = {
    narrow_plan_for(m, n, KernelFormat(128, False), emulator.MULTIPROCESSORS) for m, n in product((1, 16), OUTPUTS)
}
RAGGED = QgemmCase(13, 300, 37, 32, zero_points=True, activation_order=True)


def failures(cpu, name, case, pack=None, fused=True):
    (subject,) = (subject for subject in our_quantized_gemms(cpu, Level.DEEP) if subject.id == name)
    if fused:
        x, weights, addends, answer = fused_problem(subject, case, cpu, 0, "bias+residual")
    else:
        (x, weights, answer), addends = problem(subject, case, cpu, 0, exact=True), {}
    y = emulator.packed_for_the_host(pack or subject.function)(weights)(x, **addends)
    return [finding.failure for finding in exact_answer(y, answer, subject) if finding.failure]


@pytest.mark.parametrize("plan", sorted(NARROW_PLANS, key=str), ids=str)
def test_every_narrow_plan_that_a_model_gets_is_exact(cpu, monkeypatch, plan):
    monkeypatch.setattr("gpuconform.kernels.qgemm.hopper.narrow_plan_for", lambda *shape: plan)
    three_rounds = (2 * plan.warps + 1) * 128 - 56
    assert not failures(cpu, "auto-fp16", QgemmCase(plan.rows - 3, three_rounds, 77, 128), NarrowOrWgmma)


@pytest.mark.parametrize("fused", [False, True])
def test_a_block_of_wgmma_takes_tiles_of_two_widths_in_turn(cpu, monkeypatch, fused):
    """Three blocks share four tiles, and the second tile of the first block wraps round its twelve stages."""
    monkeypatch.setattr("gpuconform.kernels.qgemm.hopper.wgmma_plan_for", lambda *shape: WgmmaPlan(TILES[0], 2, 1))
    monkeypatch.setattr("gpuconform.kernels.qgemm.hopper.multiprocessors_of", lambda device: 3)
    assert not failures(cpu, "wgmma-fp16", QgemmCase(35, 7 * 128 - 56, 141, 128), Wgmma, fused)


@pytest.mark.parametrize("name", ["gemv-int8-bf16", "gemm-bf16", "gemm-int8-fp16", "auto-int8-bf16"])
def test_a_ragged_product_is_exact(cpu, name):
    assert not failures(cpu, name, RAGGED, NarrowOrWgmma if name.startswith("auto") else None)


@pytest.mark.parametrize("case", [0, -1], ids=["every optimization", "none"])
def test_the_decoder_conforms_on_its_kernels(cpu, monkeypatch, case):
    for module in (activation, attention, cache, norm, tokens):
        for name in (name for name in dir(module) if name.endswith("on_cuda")):
            monkeypatch.setattr(module, name.replace("on_cuda", "on_cpu"), getattr(module, name))
    with emulator.emulated():
        generated = generate(replace(checked_cases(cpu, Level.STANDARD)[case], generated=3), cpu, seed=0)
    assert not any(finding.failure for finding in check_logits(*generated))
