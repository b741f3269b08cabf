"""A sound design passes if it is declared. If not, it fails, and the failure names the declaration."""

from dataclasses import replace

import pytest
import torch
from fused_attention import fused_subject
from torch.nn import functional

from gpuconform import Arithmetic, Winograd
from gpuconform.mutants import attention, conv, qgemm
from gpuconform.numerics.winograd import matrices
from gpuconform.operators.attention.case import AttentionCase
from gpuconform.operators.catalogue import OPERATORS
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs
from gpuconform.operators.quantized_gemm.case import QgemmCase
from gpuconform.operators.subjects import Subject
from gpuconform.probes.runner import ProbeRunner

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
CASES = {
    "conv": ConvCase(2, 32, 16, (10, 10), (3, 3)),
    "qgemm": QgemmCase(16, 256, 64, 64),
    "attention": AttentionCase(2, 4, 40, 70, 32, mask="causal", scale=0.5),
}


def subject_of(operator, body, dtype):
    """Only a user's subject gets hints, so its function is made here."""

    def function(*arguments, **keywords):
        if operator == "qgemm":
            return lambda x: body(x, *arguments).to(dtype)
        return body((ConvInputs if operator == "conv" else attention.AttentionInputs)(*arguments, **keywords)).to(dtype)

    return Subject(operator, "mine", function, dtype, ("cpu",), Arithmetic(), bits=4 if operator == "qgemm" else None)


def failures(cpu, subject, trials=lambda runner: [runner.random(CASES[runner.operator.name])]):
    runner = ProbeRunner(subject, OPERATORS[subject.operator], cpu, seed=0)
    findings = runner.run(lambda runner: [runner.check(trial) for trial in trials(runner)])
    assert not any(finding.remark for finding in findings)
    return [finding.failure for finding in findings if finding.failure]


def extreme(runner):
    trial = runner.random(AttentionCase(1, 2, 9, 97, 32, 2, "additive"))
    patterns = runner.operator.patterns(runner.subject).items()
    return [trial, *(replace(pattern(trial), label=label) for label, pattern in patterns)]


def activations_in_e5m2(x, weights):
    return qgemm.in_fp8(x, torch.float8_e5m2) @ weights.dequantized(FP32).T


def merged_in_fp16(i):
    parts = zip(i.x.float().split(4, 1), i.weight.float().split(4, 1), strict=True)
    return sum((functional.conv2d(*part).half() for part in parts), i.bias[:, None, None])


def bias_added_last(i):
    return functional.conv2d(i.x.float(), i.weight.float()).half() + i.bias[:, None, None]


def winograd_4x4(i):
    out, filter_, input_ = (torch.tensor(matrix).float() for matrix in matrices(4, 3))
    tiles = input_ @ i.x.unfold(2, 6, 4).unfold(3, 6, 4) @ input_.T
    y = out @ torch.einsum("nchwij,kcij->nkhwij", tiles, filter_ @ i.weight @ filter_.T) @ out.T
    return y.transpose(3, 4).reshape(i.case.out_shape) + i.bias[:, None, None]


def arithmetic(**fields):
    return {"arithmetic": Arithmetic(**fields)}


@pytest.mark.parametrize(
    ("operator", "body", "dtype", "declared", "words"),
    [
        ("qgemm", qgemm.declared_int8_activations, FP16, arithmetic(activations="int8"), 'activations="int8"'),
        ("qgemm", qgemm.declared_int8_activations, BF16, arithmetic(activations="int8"), 'activations="int8"'),
        ("qgemm", qgemm.declared_fp8_activations, FP16, arithmetic(activations="fp8"), 'activations="fp8"'),
        ("qgemm", qgemm.declared_fp8_activations, BF16, arithmetic(activations="fp8"), 'activations="fp8"'),
        ("attention", attention.declared_16_bit_scores, FP16, arithmetic(scores="16-bit"), 'scores="16-bit"'),
        ("attention", attention.declared_16_bit_scores, BF16, arithmetic(scores="16-bit"), 'scores="16-bit"'),
        ("attention", attention.declared_bottom_right, BF16, {"causal": "bottom-right"}, 'causal="bottom-right"'),
        ("conv", conv.declared_tf32, FP32, arithmetic(operands="tf32"), 'operands="tf32"'),
        ("conv", merged_in_fp16, FP16, arithmetic(sums="16-bit"), 'sums="16-bit"'),
        ("conv", bias_added_last, FP16, arithmetic(bias="after-rounding"), 'bias="after-rounding"'),
        ("conv", winograd_4x4, FP32, arithmetic(transform=Winograd(4, 3)), "gpuconform.Winograd(tile=4"),
    ],
)
def test_a_failure_names_the_declaration_that_would_pass(cpu, operator, body, dtype, declared, words):
    subject = subject_of(operator, body, dtype)
    assert words in failures(cpu, subject)[0].partition("would pass with")[2]
    assert failures(cpu, replace(subject, **declared)) == []


@pytest.mark.parametrize(
    ("operator", "body", "dtype", "declared"),
    [
        ("qgemm", qgemm.int8_activations_truncated, FP16, arithmetic(activations="int8")),
        ("qgemm", activations_in_e5m2, BF16, arithmetic(activations="fp8")),
        ("attention", attention.fp16_scores_pass_through_bf16, FP16, arithmetic(scores="16-bit")),
        ("attention", attention.bottom_right_hides_the_newest_key, BF16, {"causal": "bottom-right"}),
    ],
)
def test_a_declaration_hides_no_fault(cpu, operator, body, dtype, declared):
    """A row's outputs may share the errors of its activations, so it takes many rows to see that they are doubled."""
    case = replace(CASES["qgemm"], m=4096) if operator == "qgemm" else CASES[operator]
    assert failures(cpu, replace(subject_of(operator, body, dtype), **declared), lambda runner: [runner.random(case)])


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_the_gradients_of_16_bit_scores_conform_once_declared(cpu, dtype):
    subject = replace(subject_of("attention", attention.declared_16_bit_scores, dtype), differentiable=True)
    assert any("scores=" in failure for failure in failures(cpu, subject))
    assert failures(cpu, replace(subject, **arithmetic(scores="16-bit")), extreme) == []


def test_a_wrong_answer_gets_no_hint(cpu):
    (failure,) = failures(cpu, subject_of("attention", attention.bottom_right_hides_the_newest_key, BF16))
    assert "would pass" not in failure


@pytest.mark.parametrize(("dtype", "efficient"), [(FP16, False), (BF16, False), (FP16, True), (FP32, True)])
def test_the_arithmetic_of_fused_attention_needs_no_declaration(cpu, monkeypatch, dtype, efficient):
    sound = ProbeRunner.references
    monkeypatch.setattr(
        ProbeRunner, "references", lambda *a: {n: replace(r, for_gpu=True) for n, r in sound(*a).items()}
    )
    assert failures(cpu, fused_subject(dtype, efficient), extreme) == []
