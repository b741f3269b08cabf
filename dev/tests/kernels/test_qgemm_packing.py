"""The packed formats of the weight-only kernels, their CPU implementations, and their plans."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpuconform.built_in import our_quantized_gemms
from gpuconform.core.levels import Level
from gpuconform.device.cuda import blocks_for
from gpuconform.kernels.qgemm.gemm import Gemm
from gpuconform.kernels.qgemm.gemv import Gemv
from gpuconform.kernels.qgemm.hopper import Wgmma
from gpuconform.kernels.qgemm.linear import KERNELS
from gpuconform.kernels.qgemm.packing import KernelFormat
from gpuconform.kernels.qgemm.plans import narrow_plan_for, wgmma_plan_for, wgmma_plans
from gpuconform.numerics.audit import audited
from gpuconform.numerics.checks import exact_answer, within_bounds
from gpuconform.operators.quantized_gemm.case import QgemmCase, Weights
from gpuconform.operators.quantized_gemm.models import MODELS
from gpuconform.operators.quantized_gemm.problems import fused_problem, problem
from gpuconform.operators.quantized_gemm.projections import checked_cases
from gpuconform.operators.quantized_gemm.reference import host_terms, reference
from gpuconform.profile.qgemm.plan import gemm_wins_from

cases = st.builds(
    QgemmCase,
    m=st.integers(1, 20),
    k=st.integers(1, 600),
    n=st.integers(1, 90),
    group_size=st.sampled_from([None, 32, 64, 128]),
    zero_points=st.booleans(),
    activation_order=st.booleans(),
)


def one_code(row, column):
    codes = torch.zeros(64, 128, dtype=torch.uint8)
    codes[row, column] = 15
    return Weights(codes, torch.ones(64, 1).half(), torch.full((64, 1), 8).half(), torch.zeros(128, dtype=torch.int64))


def test_the_reference_on_a_product_worked_by_hand():
    tables = torch.tensor([[0.5, 2.0]]).half(), torch.tensor([[8.0, 1.0]]).half()
    weights = Weights(torch.tensor([[0, 15, 9]], dtype=torch.uint8), *tables, torch.tensor([0, 1, 0]))
    answer = reference(torch.tensor([[1.0, 2.0, -4.0]]).half(), weights)
    assert (answer.value.item(), answer.norm.item()) == (-4 + 56 - 2, (16 + 56**2 + 4) ** 0.5)


@given(case=cases, seed=st.integers(0, 99), data=st.data())
def test_the_cpu_implementations_conform_on_any_shape(cpu, case, seed, data):
    ours = our_quantized_gemms(cpu, Level.DEEP)
    assert len(ours) == 4 * len(KERNELS)
    first = data.draw(st.sampled_from(range(0, len(ours), len(KERNELS))))
    for exact, judge in ((False, within_bounds), (True, exact_answer)):
        for subject in ours[first : first + len(KERNELS)]:
            x, weights, answer = problem(subject, case, cpu, seed, exact)
            assert not any(finding.failure for finding in judge(subject.function(weights)(x), answer, subject))
        audited(answer, lambda index, x=x, weights=weights: host_terms(x, weights, index))


def test_an_addend_after_the_rounding_is_caught(cpu):
    subject = our_quantized_gemms(cpu, Level.SMOKE)[0]
    x, weights, addends, answer = fused_problem(subject, QgemmCase(4, 512, 64, 128), cpu, 0, "bias+residual")
    product = subject.function(weights)
    assert not exact_answer(product(x, **addends), answer, subject)[0].failure
    assert exact_answer(product(x, addends["bias"]) + addends["residual"], answer, subject)[0].failure


@given(row=st.integers(0, 63), column=st.integers(0, 127), bits=st.sampled_from([4, 8]))
def test_a_record_holds_the_fragments_of_consecutive_columns(row, column, bits):
    words = Wgmma(replace(one_code(row, column), bits=bits)).packed.codes.view(torch.uint32).long()
    lane, pair = row % 16 // 2 * 4 + column % 8 // 2, column % 16 // 8 * 2 + row % 2
    word = column // 16 if bits == 4 else column // 16 * 2 + pair // 2
    expected = 15 << (4 * pair if bits == 4 else pair % 2 * 8) + column % 2 * 16
    assert words.view(4, bits // 2, 32, 4)[row // 16, word // 4, lane, word % 4] == words.sum() == expected


@given(
    m=st.integers(1, 5000),
    n=st.integers(1, 70_000),
    k=st.integers(1, 30_000),
    format_=st.builds(KernelFormat, st.sampled_from([32, 64, 128]), st.booleans(), st.sampled_from([4, 8])),
    multiprocessors=st.sampled_from([1, 16, 114, 132]),
)
def test_every_plan_can_be_launched(m, n, k, format_, multiprocessors):
    narrow = narrow_plan_for(m % 16 + 1, n, format_, multiprocessors)
    assert narrow.resident * narrow.shared_bytes <= 226 * 1024
    assert narrow.rows > m % 16
    assert Wgmma.n_tile % narrow.outputs == 0
    plans = list(wgmma_plans(m, n, k, format_, multiprocessors))
    assert wgmma_plan_for(m, n, k, format_, multiprocessors) in plans
    for tile, columns, split in ((plan.tile, plan.columns, plan.split) for plan in plans):
        widest = blocks_for(blocks_for(n, 64), columns)
        assert 1 <= split <= min(tile.max_split, blocks_for(k, 128))
        assert tile.shared_bytes(format_) <= 226 * 1024
        assert columns <= blocks_for(n, 64)
        assert widest <= tile.warpgroups
        # A block with fewer warps would wait for ever for the registers that it trades.
        assert tile.fetching_warps == 2 or widest == tile.warpgroups


def test_every_projection_and_head_is_checked(h100):
    shapes = {(case.k, case.n) for case in checked_cases(h100, Level.STANDARD)}
    assert {shape for model in MODELS.values() for shape in model.projections.values()} <= shapes


@pytest.mark.parametrize(("gemm_us", "first"), [((3, 1, 1), 2), ((1, 3, 1), 4), ((1, 1, 3), None)])
def test_the_gemv_gives_way_where_it_loses_for_good(gemm_us, first):
    assert (
        gemm_wins_from({m: {"gemv-fp16": 2, "gemm-fp16": us} for m, us in zip((1, 2, 4), gemm_us, strict=True)})
        == first
    )


@given(row=st.integers(0, 63), column=st.integers(0, 127))
def test_a_weight_lies_in_the_fragment_that_ptx_prescribes(row, column):
    instruction, lane = column // 32 * 2 + column % 8 // 4, row % 8 * 4 + column % 32 // 8
    register = column % 4 // 2 * 2 + row % 16 // 8
    words = Gemm(one_code(row, column)).packed.codes.view(torch.uint32).long().view(4, 2, 32, 4)
    assert (
        words[row // 16, instruction // 4, lane, instruction % 4] == words.sum() == 15 << 4 * register + column % 2 * 16
    )


@pytest.mark.parametrize("kernel", [Gemv, Gemm])
def test_the_cpu_implementation_reads_the_packed_weights(kernel):
    product, x = kernel(one_code(3, 5)), torch.ones(1, 128).half()
    assert product.packed.codes.nbytes == 64 * 128 // 2
    assert product(x)[0, 3] == 15 - 8 * 128
    product.packed.codes.zero_()
    assert product(x)[0, 3] == -8 * 128


@pytest.mark.parametrize("kernel", KERNELS.values())
def test_what_a_kernel_cannot_take_is_refused(kernel):
    weights = one_code(0, 0)
    with pytest.raises(ValueError, match=r"shape \[M, 128\]"):
        kernel(weights)(torch.ones(1, 64).half())
    with pytest.raises(ValueError, match="group_index"):
        kernel(replace(weights, scales=torch.ones(64, 2).half(), group_index=torch.arange(128) // 100))
    with pytest.raises(ValueError, match="integers from 0 to 16"):
        kernel(replace(weights, zeros=weights.zeros - 0.5))
    with pytest.raises(ValueError, match="fp16 or bf16 scales"):
        kernel(replace(weights, scales=weights.scales.float()))
    with pytest.raises(ValueError, match=r"a residual of torch.float16 \[1, 64\]"):
        kernel(weights)(torch.ones(1, 128).half(), residual=torch.ones(64).half())
    assert kernel(weights)(torch.ones(0, 128).half()).shape == (0, 64)
