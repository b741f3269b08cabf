"""The budgets that follow from the formulas agree with derived ones."""

from dataclasses import replace

import pytest
import torch
from hand_derived import conv_budgets, qgemm_budgets

from gpuconform import Arithmetic
from gpuconform.numerics.bounds import rounding_budget
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.numerics.reference import MAX_RUNS
from gpuconform.operators.attention.case import AttentionCase
from gpuconform.operators.catalogue import OPERATORS
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.quantized_gemm.case import QgemmCase
from gpuconform.operators.subjects import Subject

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
DECLARED = {
    "fp32": (FP32, Arithmetic()),
    "tf32": (FP32, Arithmetic("tf32")),
    "3xtf32": (FP32, Arithmetic("3xtf32")),
    "fp16": (FP16, Arithmetic()),
    "bf16": (BF16, Arithmetic()),
    "unrounded": (BF16, Arithmetic("unrounded")),
    "16-bit sums": (FP16, Arithmetic(sums="16-bit")),
}


def judged(name, case, dtype, arithmetic, for_gpu):
    """Return random operands, and a map of each output to the formula's value and budget."""
    operator, subject = OPERATORS[name], Subject(name, "any", print, dtype, ("cpu",), arithmetic, differentiable=True)
    operands = operator.random(case, subject, RandomSource(0, case, HOST))
    return operands, {
        output: (one.value, rounding_budget(replace(one, for_gpu=for_gpu, runs=MAX_RUNS), arithmetic, dtype))
        for output, one in operator.references(case, operands).items()
    }


@pytest.mark.parametrize(("dtype", "arithmetic"), DECLARED.values(), ids=DECLARED)
@pytest.mark.parametrize("for_gpu", [False, True], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("name", "derived", "case"),
    [
        ("conv", conv_budgets, ConvCase(2, 64, 12, (9, 7), (3, 3), padding=(1, 1))),
        ("conv", conv_budgets, ConvCase(3, 6, 9, (17, 12), (2, 5), (2, 1), (0, 3), (3, 1), 3)),
        ("qgemm", qgemm_budgets, QgemmCase(5, 512, 72, 64)),
        ("qgemm", qgemm_budgets, QgemmCase(3, 100, 40, 32, 8, zero_points=True, activation_order=True)),
    ],
    ids=["dense", "grouped", "4 bits", "8 bits"],
)
def test_a_sum_has_the_derived_budget_within_a_thousandth(name, derived, case, dtype, arithmetic, for_gpu):
    operands, found = judged(name, case, dtype, arithmetic, for_gpu)
    expected = derived(case, operands, arithmetic, for_gpu)
    assert found.keys() == expected.keys()
    for output, (value, budget) in expected.items():
        torch.testing.assert_close(found[output][0], value, rtol=1e-11, atol=1e-12)
        assert (found[output][1] / budget - 1)[value != 0].abs().max() < 1e-3, output


PLAIN, MASKED = AttentionCase(1, 2, 24, 40, 32), AttentionCase(1, 4, 19, 70, 16, 2, "additive")


@pytest.mark.parametrize(
    ("case", "declared", "means"),
    [
        (PLAIN, "fp32", [2.44e-7, 3.60e-7, 2.51e-7, 2.70e-7]),
        (PLAIN, "tf32", [7.67e-4, 9.49e-4, 6.46e-4, 6.48e-4]),
        (PLAIN, "fp16", [1.14e-4, 1.63e-4, 1.13e-4, 8.82e-5]),
        (PLAIN, "16-bit sums", [1.81e-3, 2.16e-3, 1.43e-3, 1.44e-3]),
        (MASKED, "fp32", [3.85e-7, 4.52e-7, 2.43e-7, 2.68e-7]),
        (MASKED, "3xtf32", [1.35e-6, 1.58e-6, 8.04e-7, 7.68e-7]),
        (MASKED, "bf16", [1.41e-3, 1.79e-3, 1.13e-3, 1.11e-3]),
        (MASKED, "unrounded", [1.41e-3, 1.79e-3, 1.13e-3, 1.11e-3]),
    ],
)
def test_attention_keeps_the_budgets_that_a_derivation_confirmed(case, declared, means):
    """The means are those of the output and the three gradients. In the median, they were 0.44 to 1.0 of a first-order
    derivation, which is the wider since it adds up errors that cancel between numerator and denominator."""
    _, found = judged("attention", case, *DECLARED[declared], for_gpu=True)
    assert [budget.mean().item() for _, budget in found.values()] == pytest.approx(means, rel=0.05)
