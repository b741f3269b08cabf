"""The packed formats of the int4 kernels, and their CPU forms."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpuconform.levels import Level
from gpuconform.numerics.checks import exact_answer, within_bounds
from gpuconform.numerics.reference import audit_on_host
from gpuconform.qgemm.case import QgemmCase, Weights
from gpuconform.qgemm.gemm import Gemm
from gpuconform.qgemm.gemv import Gemv
from gpuconform.qgemm.problems import problem
from gpuconform.qgemm.reference import host_terms, reference
from gpuconform.qgemm.subjects import subjects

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


@given(case=cases, seed=st.integers(0, 99))
def test_the_cpu_forms_conform_on_any_shape(cpu, case, seed):
    for subject in subjects(cpu, Level.STANDARD):
        if not (subject.supports and subject.supports(case)):
            for exact, judge in ((False, within_bounds), (True, exact_answer)):
                x, weights, answer = problem(subject, case, cpu, seed, exact)
                assert not any(finding.failure for finding in judge(subject.function(weights)(x), answer, subject))
                audit_on_host(answer, lambda index, x=x, weights=weights: host_terms(x, weights, index))


@given(row=st.integers(0, 63), column=st.integers(0, 127))
def test_a_weight_lies_in_the_fragment_that_ptx_prescribes(row, column):
    instruction, lane = column // 32 * 2 + column % 8 // 4, row % 8 * 4 + column % 32 // 8
    register = column % 4 // 2 * 2 + row % 16 // 8
    words = Gemm(one_code(row, column)).packed.codes.view(torch.uint32).long().view(4, 2, 32, 4)
    assert (
        words[row // 16, instruction // 4, lane, instruction % 4] == words.sum() == 15 << 4 * register + column % 2 * 16
    )


@pytest.mark.parametrize("kernel", [Gemv, Gemm])
def test_the_cpu_form_reads_the_packed_weights(kernel):
    product, x = kernel(one_code(3, 5)), torch.ones(1, 128).half()
    assert product.packed.codes.nbytes == 64 * 128 // 2
    assert product(x)[0, 3] == 15 - 8 * 128
    product.packed.codes.zero_()
    assert product(x)[0, 3] == -8 * 128


@pytest.mark.parametrize("kernel", [Gemv, Gemm])
def test_what_a_kernel_cannot_take_is_refused(kernel):
    weights = one_code(0, 0)
    with pytest.raises(ValueError, match=r"shape \[M, 128\]"):
        kernel(weights)(torch.ones(1, 64).half())
    with pytest.raises(ValueError, match="group_index"):
        kernel(replace(weights, scales=torch.ones(64, 2).half(), group_index=torch.arange(128) // 100))
