"""The budgets that follow from the formulas of convolution, quantized GEMM and attention agree with derived ones."""

from dataclasses import replace

import pytest
import torch
from hand_derived import attention, sums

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
pytestmark = [
    pytest.mark.parametrize(("dtype", "arithmetic"), DECLARED.values(), ids=DECLARED),
    pytest.mark.parametrize("for_gpu", [False, True], ids=["cpu", "gpu"]),
]


def ratios(name, derived, case, dtype, arithmetic, for_gpu):
    """Map each output to the ratios of the formula's budgets to the derived ones. The values must be the same."""
    operator, subject = OPERATORS[name], Subject(name, "any", print, dtype, ("cpu",), arithmetic, differentiable=True)
    operands = operator.random(case, subject, RandomSource(0, case, HOST))
    references, expected = operator.references(case, operands), derived(case, operands, arithmetic, for_gpu)
    assert references.keys() == expected.keys()
    found = {}
    for output, (value, budget) in expected.items():
        reference = replace(references[output], for_gpu=for_gpu, runs=MAX_RUNS)
        torch.testing.assert_close(reference.value, value, rtol=1e-11, atol=1e-12)
        found[output] = (rounding_budget(reference, arithmetic, dtype) / budget)[value != 0]
    return found


@pytest.mark.parametrize(
    ("name", "derived", "case"),
    [
        ("conv", sums.conv_budgets, ConvCase(2, 64, 12, (9, 7), (3, 3), padding=(1, 1))),
        ("conv", sums.conv_budgets, ConvCase(3, 6, 9, (17, 12), (2, 5), (2, 1), (0, 3), (3, 1), 3)),
        ("qgemm", sums.qgemm_budgets, QgemmCase(5, 512, 72, 64)),
        ("qgemm", sums.qgemm_budgets, QgemmCase(3, 100, 40, 32, 8, zero_points=True, activation_order=True)),
    ],
    ids=["dense", "grouped", "4 bits", "8 bits"],
)
def test_a_sum_has_the_derived_budget_within_a_thousandth(name, derived, case, dtype, arithmetic, for_gpu):
    for output, ratio in ratios(name, derived, case, dtype, arithmetic, for_gpu).items():
        assert (ratio - 1).abs().max() < 1e-3, output


@pytest.mark.parametrize(
    "case", [AttentionCase(1, 2, 24, 40, 32), AttentionCase(1, 4, 19, 70, 16, 2, "additive")], ids=["plain", "masked"]
)
def test_attention_has_the_derived_budget_within_a_small_factor(case, dtype, arithmetic, for_gpu):
    """The derivation adds up errors that cancel between numerator and denominator, so it is the wider of the two."""
    for output, ratio in ratios("attention", attention.budgets, case, dtype, arithmetic, for_gpu).items():
        assert 1 / 3 < ratio.quantile(0.05) <= ratio.median() < 1.1, output
        assert 1 / 10 < ratio.min() <= ratio.max() < 1.5, output
