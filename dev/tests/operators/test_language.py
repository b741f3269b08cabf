"""The operators of language models mean what their page says, and their cases hold what real kernels get wrong."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import gpuconform
from gpuconform import Accumulator, Arithmetic, built_in, operators  # noqa: F401
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import NotApplicable
from gpuconform.mutants.language.accumulator import EMPTIED, NEVER_EMPTIED, hopper_sums, on_hopper
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.operators.catalogue import operator_of
from gpuconform.operators.declared.drawing import POSITIVE
from gpuconform.operators.definition import Trial
from gpuconform.operators.language.scaled_products import E4M3, Scaling
from gpuconform.operators.subjects import Subject, Variant, subjects_of
from gpuconform.probes import huge
from gpuconform.probes.runner import ProbeRunner
from gpuconform.workloads.language.cases import judged_cases

BF16 = torch.bfloat16
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def subject_for(name, function=None):
    formula = getattr(operators, name)
    variant = Variant(formula, formula.function)
    return Subject(name, "mine", function, BF16, ("cpu",), Arithmetic(), variant=variant)


def drawn(name, cases):
    subject = subject_for(name)
    operator = operator_of(subject)
    chosen = getattr(operator.cases, cases) if isinstance(cases, str) else operator.cases_from(cases)
    return [Trial(case, operator.random(case, subject, RandomSource(0, case, HOST))) for case in chosen]


def rope(case, x, cos, sin, positions):
    turned = x.clone()
    for i in range(case.half):
        pair = [2 * i, 2 * i + 1] if case.interleaved else [i, i + case.half]
        turn = torch.complex(cos[positions, i], sin[positions, i])[:, None]
        turned[..., pair] = torch.view_as_real(torch.complex(*x[..., pair].unbind(-1)) * turn)
    return turned


def cross_entropy(case, logits, labels):
    losses = [
        row.exp().sum().log() - row[label] if label >= 0 else 0 for row, label in zip(logits, labels, strict=True)
    ]
    losses = torch.tensor(losses, dtype=torch.float64)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (labels != -100).sum()}[case.reduction]


def scaled_gemm(case, x, weights, x_scales, weight_scales):
    if case.scaling == "block":
        x_scales = x_scales.repeat_interleave(128, 1)[:, : case.k]
        weight_scales = weight_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: case.n, : case.k]
    return (x * x_scales) @ (weights * weight_scales).T


def four_bit_product(x, codes, scales, group):
    weights = torch.empty(len(codes), x.shape[1], dtype=torch.float64)
    weights[:, ::2], weights[:, 1::2] = E2M1[codes.long() % 16], E2M1[codes.long() // 16]
    return x @ (weights * scales.repeat_interleave(group, 1)).T


def grouped_gemm(case, x, weights, ends):
    return torch.stack([weights[int((ends <= token).sum())] @ row for token, row in enumerate(x)])


def attend(case, query, keys, values):
    """One query [heads × group, size] meets keys and values [positions, heads, size]."""
    serving = torch.arange(len(query)) // case.group
    scores = torch.einsum("hd,khd->hk", query, keys[:, serving]) / case.size**0.5
    scores = case.cap * torch.tanh(scores / case.cap) if case.cap else scores
    return torch.einsum("hk,khd->hd", scores.softmax(1), values[:, serving]), scores.logsumexp(1)


def varlen_attention(case, query, key, value, starts):
    rows = []
    for start, end in itertools.pairwise(starts.tolist()):
        for token in range(start, end):
            seen = range(start, token + 1 if case.causal else end)
            seen = [other for other in seen if not case.window or abs(other - token) < case.window]
            rows.append(attend(case, query[token], key[seen], value[seen]))
    outputs, log_sums = zip(*rows, strict=True)
    return torch.stack(outputs), torch.stack(log_sums, 1)


def paged_attention(case, query, key_pages, value_pages, table, lengths):
    rows = []
    for one, pages, length in zip(query, table, lengths.tolist(), strict=True):
        seen = torch.arange(length)[-(case.window or length) :]
        places = pages[seen // case.slots], seen % case.slots
        rows.append(attend(case, one, key_pages[places], value_pages[places]))
    return tuple(map(torch.stack, zip(*rows, strict=True)))


ROWS, PRODUCT = {"rows": 9, "width": 20}, {"m": 3, "n": 5, "k": 64}
HEADS = {"heads": 2, "group": 2, "size": 16}
STATEMENTS = {
    "rms_norm": (ROWS, lambda case, x, weight: functional.rms_norm(x, weight.shape, weight, case.eps)),
    "layer_norm": (ROWS, lambda case, x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias, case.eps)),
    "softmax": (ROWS, lambda case, x: x.exp() / x.exp().sum(1, keepdim=True)),
    "cross_entropy": ({"rows": 30, "vocabulary": 11}, cross_entropy),
    "rope": ({"tokens": 5, "heads": 2, "half": 3, "context": 9}, rope),
    "swiglu": (ROWS, lambda case, gate, up: gate / (1 + (-gate).exp()) * up),
    "matmul": ({"batch": 2, **PRODUCT}, lambda case, a, b: (a[..., None] * b[:, None]).sum(2)),
    "scaled_gemm": ({"m": 3, "n": 130, "k": 260}, scaled_gemm),
    "scaled_gemm_mxfp4": (PRODUCT, lambda case, x, codes, e8: four_bit_product(x, codes, 2 ** (e8.double() - 127), 32)),
    "scaled_gemm_nvfp4": (PRODUCT, lambda case, x, codes, e4, scale: four_bit_product(x, codes, e4 * scale, 16)),
    "grouped_gemm": ({"tokens": 20, "experts": 6, "n": 3, "k": 8}, grouped_gemm),
    "varlen_attention": ({"tokens": 40, "sequences": 3, **HEADS}, varlen_attention),
    "paged_attention": ({"sequences": 4, "pages": 9, "slots": 5, "blocks": 15, **HEADS}, paged_attention),
}


def test_each_operator_is_public_under_its_own_name():
    assert [getattr(operators, name).name for name in STATEMENTS] == list(STATEMENTS)
    assert set(operators.__all__) == set(STATEMENTS)


@pytest.mark.parametrize("name", STATEMENTS)
def test_a_formula_equals_a_plain_statement_of_its_operator(name):
    fields, statement = STATEMENTS[name]
    for trial in drawn(name, fields):
        references = operator_of(subject_for(name)).references(trial.case, trial.operands)
        widened = {key: one.double() if one.is_floating_point() else one for key, one in trial.operands.items()}
        expected = statement(trial.case, *widened.values())
        expected = expected if isinstance(expected, tuple) else (expected,)
        torch.testing.assert_close(tuple(one.value for one in references.values()), expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("name", STATEMENTS)
def test_built_in_subjects_have_valid_formulas_and_each_models_case_has_a_subject(h100, name):
    subjects = subjects_of(getattr(operators, name))
    assert {device for subject in subjects for device in subject.devices} == {"cpu", "cuda"}
    # This raises if a subject's own formula differs from the operator's.
    judges = [operator_of(subject) for subject in {one.variant: one for one in subjects if one.dtype == BF16}.values()]
    cases = [judges[0].cases_from(one.fields)[0] for one in judged_cases(h100, Level.DEEP) if one.operator == name]
    assert cases
    for case in cases:
        assert any("cuda" in one.devices and not (one.supports and one.supports(case)) for one in subjects), case


def pages_in_use(trial):
    rows = zip(trial.operands["table"].tolist(), trial.operands["lengths"].tolist(), strict=True)
    return [pages[: -(-length // trial.case.slots)] for pages, length in rows]


def test_sequences_share_pages():
    tables = [pages_in_use(trial) for trial in drawn("paged_attention", "typical")]
    assert any(set(one) & set(other) for table in tables for one, other in itertools.combinations(table, 2))


def test_sequences_span_several_tiles_of_attention():
    assert max(trial.operands["starts"].diff().max() for trial in drawn("varlen_attention", "several_tiles")) > 256


@pytest.mark.parametrize(("fast", "loss"), [(True, 0.066), (False, 0.0005)])
def test_the_emulated_accumulator_loses_what_an_h200_does(fast, loss):
    x, weights = torch.rand(2, 8, 4096, generator=torch.Generator().manual_seed(0)).to(E4M3)
    one = torch.ones(1, 1)
    got = on_hopper(fast)(x, weights, one, one, Scaling.TENSOR, torch.float32)
    assert 1 - (got / (x.double() @ weights.double().T)).mean() == pytest.approx(loss, rel=0.1)


def test_the_emulated_accumulator_drops_a_product_below_its_last_bit():
    x = torch.tensor([[128, 2**-6], [128, 2**-7]]).to(E4M3)
    assert hopper_sums(x, torch.ones(1, 2).to(E4M3)).flatten().tolist() == [128 + 2**-6, 128]


def failures_on_positive_sums(cpu, fast, arithmetic):
    # Only a user's subject gets hints, so its function is made here.
    subject = replace(subject_for("scaled_gemm", lambda *given: on_hopper(fast)(*given)), arithmetic=arithmetic)
    (trial,) = drawn("scaled_gemm", {"m": 8, "n": 8, "k": 4096, "scaling": "row"})
    runner = ProbeRunner(subject, operator_of(subject), cpu, seed=0)
    trial = runner.operator.patterns(subject)[POSITIVE](trial)
    findings = runner.run(lambda runner: runner.check(trial))
    return [finding.failure for finding in findings if finding.failure]


@pytest.mark.parametrize(("fast", "declared"), [(False, EMPTIED), (True, NEVER_EMPTIED)])
def test_a_short_accumulator_conforms_only_if_declared_and_the_failure_says_so(cpu, fast, declared):
    assert failures_on_positive_sums(cpu, fast, declared) == []
    hint = failures_on_positive_sums(cpu, fast, Arithmetic())[0].partition("would pass with")[2]
    assert repr(declared.sums) in hint


def test_a_huge_product_among_small_ones_of_one_sign_is_within_the_declared_budget():
    x, one = (torch.rand(32, 128, generator=torch.Generator().manual_seed(0)) + 1).to(E4M3), torch.ones(1, 1)
    x[:, 0] = 160
    for formula in (operators.scaled_gemm, lambda x, weights, *_: x.float() @ weights.float().T):
        operands = (x, x.flip(0), one, one, Scaling.TENSOR, torch.float32)
        gpuconform.assert_conforms(on_hopper(False), formula, *operands, arithmetic=EMPTIED)


def test_fast_accumulation_fails_if_it_declares_that_its_sums_are_moved_to_fp32(cpu):
    assert repr(Accumulator(14)) in failures_on_positive_sums(cpu, True, EMPTIED)[0]


@pytest.mark.parametrize("name", ["cross_entropy", "scaled_gemm"])
def test_a_first_operand_whose_offsets_wrap_is_seen(cpu, monkeypatch, name):
    monkeypatch.setattr(huge, "WRAP", 2**17)
    monkeypatch.setattr(huge, "INTERMEDIATE_ELEMENTS", 2**14)
    formula = getattr(operators, name)

    def wraps(first, *others):
        return formula(first.flatten()[torch.arange(first.numel()) % 2**18].view(first.shape), *others)

    for function in (formula, wraps):
        subject = subject_for(name, function)
        findings = ProbeRunner(subject, operator_of(subject), cpu, seed=0).run(huge.huge_operands)
        assert any("past 2^18" in (finding.failure or "") for finding in findings) == (function is wraps)
        assert function is wraps or not any(finding.failure for finding in findings)


def test_a_loss_whose_output_cannot_grow_past_a_limit_is_still_judged(cpu, monkeypatch):
    monkeypatch.setattr(huge, "WRAP", 2**17)
    monkeypatch.setattr(huge, "INTERMEDIATE_ELEMENTS", 2**14)
    allocate = huge._buffer

    def on_a_small_card(like, count):
        if count > 2**19:
            raise MemoryError
        return allocate(like, count)

    monkeypatch.setattr(huge, "_buffer", on_a_small_card)
    subject = subject_for("cross_entropy", operators.cross_entropy)
    findings = ProbeRunner(subject, operator_of(subject), cpu, seed=0).run(huge.huge_operands)
    assert "logits past 2^18 elements" in [finding.check for finding in findings]


def test_a_loss_that_takes_only_the_mean_is_not_expected_to_repeat(cpu):
    subject = subject_for("cross_entropy", operators.cross_entropy)
    subject = replace(subject, supports=lambda case: None if case.reduction == "mean" else "only the mean")
    with pytest.raises(NotApplicable):
        ProbeRunner(subject, operator_of(subject), cpu, seed=0).run(huge.huge_operands, optional=True)
