"""No order of summation raises an alarm, also where operands repeat, and coarse arithmetic still does."""

import itertools
from dataclasses import replace

import pytest
import torch

from gpuconform.mutants.operators import truncated
from gpuconform.mutants.summation_orders import ORDERS, in_order, sound_subject, truncating
from gpuconform.numerics.checks import within_bounds
from gpuconform.numerics.dependence import INDEPENDENT, repeating_axes, sum_dependence
from gpuconform.operators.attention.case import AttentionCase
from gpuconform.operators.catalogue import OPERATORS
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.definition import OUTPUT
from gpuconform.operators.quantized_gemm.case import QgemmCase
from gpuconform.probes.layouts import lay_out
from gpuconform.probes.runner import ProbeRunner

CASES = {
    "conv": ConvCase(3, 320, 6, (5, 5), (1, 1)),
    "qgemm": QgemmCase(6, 2048, 48, None, zero_points=True),
    "attention": AttentionCase(2, 4, 24, 40, 32, 2),
}
FACTORS = {"conv": ("x", "weight"), "qgemm": ("x", "codes"), "attention": ("query", "key", "value")}
ALONG_THE_SUM = "expanded along axis 1"


def bench_for(cpu, operator, order=in_order, dtype=torch.float32):
    return ProbeRunner(sound_subject(operator, order, dtype, differentiable=True), OPERATORS[operator], cpu, seed=0)


def failures(runner, layouts):
    trial = runner.random(CASES[runner.operator.name])
    findings = runner.run(lambda runner: [runner.check(trial, each) for each in layouts])
    assert any(finding.share for finding in findings)
    return [finding.failure for finding in findings if finding.failure]


def bounds_on_constant(runner, *names, **changes):
    """Say whether each bound fails when these operands are constant along the sum, and the reference has `changes`."""
    trial = runner.random(CASES[runner.operator.name]).forward_only()
    changed = {name: lay_out(trial.operands[name], ALONG_THE_SUM).contiguous() for name in names}
    trial = replace(trial, operands=trial.operands | changed)
    got, reference = runner.call(trial, trial.operands)[OUTPUT], runner.references(trial)[OUTPUT]
    return [bool(finding.failure) for finding in within_bounds(got, replace(reference, **changes), runner.subject)]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("operator", CASES)
def test_no_order_fails_on_operands_that_repeat(cpu, operator, order):
    names = (*FACTORS[operator], "upstream")
    layouts = [
        dict.fromkeys(chosen, f"expanded along axis {axis}")
        for count, axis in itertools.product((1, 2), (0, 1))
        for chosen in itertools.combinations(names, count)
    ]
    assert failures(bench_for(cpu, operator, order), layouts) == []


@pytest.mark.parametrize(("operator", "names"), [("qgemm", ["x"]), ("conv", ["x", "weight"])])
def test_a_budget_for_independent_errors_would_raise_a_false_alarm(cpu, operator, names):
    runner = bench_for(cpu, operator)
    assert not any(bounds_on_constant(runner, *names))
    assert any(bounds_on_constant(runner, *names, dependence=INDEPENDENT))


@pytest.mark.parametrize("operator", CASES)
def test_tf32_is_still_caught_on_an_operand_that_repeats(cpu, operator):
    runner = bench_for(cpu, operator, lambda a, b: in_order(truncated(a, 11), truncated(b, 11)))
    assert all(bounds_on_constant(runner, FACTORS[operator][0]))


@pytest.mark.parametrize("operator", CASES)
def test_truncating_tensor_cores_conform_on_operands_that_repeat(cpu, operator):
    runner = bench_for(cpu, operator, truncating, torch.float16)
    assert not any(bounds_on_constant(runner, *FACTORS[operator][:2], for_gpu=True))


def test_random_operands_keep_the_budget_of_independent_errors(cpu):
    for operator in ("conv", "qgemm"):
        runner = bench_for(cpu, operator)
        assert all(r.dependence is INDEPENDENT for r in runner.references(runner.random(CASES[operator])).values())


def test_repeats_are_counted_without_the_zeros():
    rows = torch.tensor([[0.0, 0, 0, 2, 5, 2], [1, 2, 3, 4, 5, 6]])
    lines = [torch.tensor([line], dtype=torch.float64) for line in ([0] * 99 + [2], [2] * 100)]
    assert [sum_dependence(line, line.norm(dim=1)).copies for line in lines] == [1, 100]
    assert (repeating_axes(rows), repeating_axes(rows[:1].expand(3, 6))) == (set(), {0})
