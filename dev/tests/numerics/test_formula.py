"""Each kind of step has a budget that torch's own kernel stays within, and that a small error exceeds."""

import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import gpuconform
from gpuconform import Axis, Index, Operand, assert_conforms
from gpuconform.core.outcomes import NotRun
from gpuconform.numerics.bounds import rounding_budget
from gpuconform.numerics.formula.references import references_of
from gpuconform.numerics.formula.tracing import trace
from gpuconform.operators import layer_norm, subjects
from gpuconform.operators.catalogue import operator_of
from gpuconform.probes import shapes
from gpuconform.probes.runner import ProbeRunner

PLACES = torch.arange(24) * 7 % 5
UNARY = "sin cos tan asin atan sinh cosh tanh asinh atanh exp exp2 expm1 log1p erf erfc erfinv sigmoid square"
OF_POSITIVE = "log log2 log10 sqrt rsqrt reciprocal"
ACTIVATIONS = "gelu silu softplus mish elu hardswish leaky_relu logsigmoid"

FORMULAS = {
    **{name: lambda x, name=name: getattr(torch, name)(x.tanh() * 0.9) for name in UNARY.split()},
    **{name: lambda x, name=name: getattr(torch, name)(x.abs() + 0.1) for name in OF_POSITIVE.split()},
    **{name: getattr(functional, name) for name in ACTIVATIONS.split()},
    "pow": lambda x: (x.abs() + 0.1) ** 1.7,
    "atan2": lambda x: x.atan2(x.flip(0)),
    "add with alpha": lambda x: x.add(x.flip(0), alpha=0.3),
    "mean": lambda x: x.mean(0),
    "std": lambda x: x.std(1),
    "norm": lambda x: x.norm(dim=1),
    "prod": lambda x: (1 + x / 8).prod(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "softmax by rows": lambda x: x.softmax(1),
    "softmax by columns": lambda x: x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(1),
    "layer_norm": lambda x: functional.layer_norm(x.float(), [40]).to(x.dtype),
    "cumsum": lambda x: x.float().cumsum(1).to(x.dtype),
    "cumprod": lambda x: (1 + x.float() / 8).cumprod(1).to(x.dtype),
    "logcumsumexp": lambda x: x.float().logcumsumexp(1).to(x.dtype),
    "einsum": lambda x: torch.einsum("ik,jk->ij", x, x.flip(0)),
    "conv1d": lambda x: functional.conv1d(x[None].float(), x[:3, :, None].float()[:, :24].repeat(1, 1, 2)).to(x.dtype),
    "avg_pool": lambda x: functional.avg_pool1d(x, 3, 2),
    "gather": lambda x: x.gather(1, PLACES[:, None]) * 3,
    "index_add": lambda x: x.new_zeros(5, 40).index_add(0, PLACES, x),
    "index_put": lambda x: x.new_zeros(5, 40).index_put((PLACES,), x, accumulate=True),
    "embedding_bag": lambda x: functional.embedding_bag(PLACES.view(4, 6), x, mode="sum"),
    "topk": lambda x: x.topk(3).values * 3,
}


def operand(dtype=torch.float32):
    return torch.randn(24, 40, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("name", FORMULAS)
def test_torch_conforms_to_its_own_formula_and_a_small_error_does_not(name):
    formula = FORMULAS[name]
    for dtype in (torch.float32, torch.bfloat16):
        assert_conforms(formula, formula, operand(dtype).requires_grad_())
    with pytest.raises(AssertionError, match="bound"):
        assert_conforms(lambda x: formula(x) * (1 + 2**-14), formula, operand())


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        (torch.lgamma, "no error rule for aten::lgamma"),
        (lambda x: torch.fft.rfft(x).real, "no error rule for aten::_fft_r2c"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "leave torch through Tensor.numpy"),
        (lambda x: x * float(x.sum()), "lets a rounded value decide"),
        (lambda x: x + torch.rand_like(x), "not deterministic: aten::rand_like"),
        (lambda x: x * random.random(), "not deterministic"),
        (lambda x: x[:5].index_copy(0, PLACES, x), "writes several values to one place"),
    ],
)
def test_a_step_without_a_budget_is_refused_by_name(formula, cause):
    with pytest.raises(ValueError, match=cause):
        assert_conforms(formula, formula, operand())


@pytest.mark.parametrize("scale", [2**-12, 1, 16])
def test_the_gradient_of_a_softmax_may_pass_through_its_maximum_or_not(scale):
    def shifted(x):
        return x - x.amax(-1, keepdim=True)

    x = (torch.randn(65, 200, generator=torch.Generator().manual_seed(0)) * scale).requires_grad_()
    for written_out, torchs in (
        (lambda x: (e := shifted(x).exp()) / e.sum(-1, keepdim=True), lambda x: x.softmax(-1)),
        (lambda x: (s := shifted(x)) - s.exp().sum(-1, keepdim=True).log(), lambda x: x.log_softmax(-1)),
    ):
        for subject, formula in ((written_out, torchs), (torchs, written_out), (torchs, torchs)):
            assert_conforms(subject, formula, x)


def test_a_backward_pass_may_multiply_before_it_takes_the_mean_off():
    """torch's layer norm does so on the CPU. With two columns, the formula's own errors nearly cancel."""
    x = 1.3 + 0.03 * torch.randn(4096, 2, generator=torch.Generator().manual_seed(0))
    operands = x.requires_grad_(), torch.ones(2), torch.zeros(2), 1e-5
    assert_conforms(lambda x, *rest: functional.layer_norm(x, [2], *rest), layer_norm, *operands)


def test_a_long_filter_is_judged_with_its_gradients():
    x, weight = operand().view(1, 2, 480).requires_grad_(), operand().view(1, 2, 480)[..., 50:350].requires_grad_()
    assert_conforms(functional.conv1d, functional.conv1d, x, weight, padding=2, stride=3)
    with pytest.raises(AssertionError, match="bound"):
        assert_conforms(lambda x, weight: functional.conv1d(x, weight) * 1.0001, functional.conv1d, x, weight)


def test_a_kernel_may_land_on_either_side_of_a_quantizations_tie():
    def formula(x):
        return (x / 3).round() * 3

    x = operand() * 10
    x[0] = torch.arange(40) * 3 + 1.5
    assert_conforms(lambda x: (x * (1 - 2**-23) / 3).round() * 3, formula, x)
    with pytest.raises(AssertionError):
        assert_conforms(lambda x: (x / 3).floor() * 3, formula, x)


@pytest.fixture
def declare():
    """Defines an operator, and registers its formula or another function as its only subject."""

    def register(formula, declarations, function=None, **options):
        operator = gpuconform.operator(**declarations)(formula)
        operator.subject("mine", dtypes=[torch.float32], devices=["cpu"], **options)(function or formula)
        return subjects.subjects_of(operator)[0]

    with subjects.only([]):
        yield register


@pytest.mark.parametrize(
    ("formula", "declarations", "cause"),
    [
        (lambda x, w: x * w, {"x": "rows width", "w": "rows"}, "fails on operands that its axes allow: rows=3 width=5"),
        (lambda x, w: x @ w, {"x": "m k", "w": "n k"}, "cannot multiply"),
        (lambda x: x, {"x": "rows", "eps": [1]}, "cannot be called with x, eps"),
        (lambda x: x.log(), {"x": "rows width"}, "declare them with gpuconform.Operand"),
        (lambda x: x.add_(1), {"x": "rows"}, "in_place=True"),
        (lambda x: functional.dropout(x), {"x": "rows"}, "not deterministic"),
        (lambda x: x, {"x": "rows-1"}, "'rows-1' is no axis"),
        (lambda x: x, {"x": "rows", "width": Axis(at_most=3)}, "no operand has that axis"),
        (lambda x, p: x, {"x": "rows ceil(k/p.depth)", "p": ["a"]}, "p.depth is part of a size"),
        (lambda x: x, {"x": Operand("rows", unused=lambda lengths: lengths)}, "reads lengths, which is no operand"),
    ],
)
def test_a_wrong_definition_names_its_cause(declare, formula, declarations, cause):
    with pytest.raises(ValueError, match=cause):
        declare(formula, declarations)


def test_a_subjects_formula_must_equal_the_operators():
    operator = gpuconform.operator(x="rows")(lambda x: x.exp())
    with pytest.raises(ValueError, match="must equal the operator's in float64"):
        operator.subject("mine", dtypes=[torch.float32], devices=["cpu"], formula=lambda x: x.exp() + 1e-6)(torch.exp)


def test_cases_follow_from_the_axes(declare, cpu):
    def lookup(upstream, output):
        return upstream[:, output].unflatten(0, (-1, 4)).sum(1)

    subject = declare(lookup, {"upstream": "width vocabulary", "output": Index("rows", into="vocabulary")})
    runner = ProbeRunner(subject, operator_of(subject), cpu, 0)
    tails = runner.fitted(runner.cases.tails)
    assert {63, 64, 65} <= {case.rows for case in tails} & {case.vocabulary for case in tails}
    assert all(case.width % 4 == 0 for case in tails)
    case = runner.cases.typical[0]
    indices = runner.random(case).operands["output"].tolist()
    assert {0, case.vocabulary - 1} <= set(indices)
    assert len(set(indices)) < len(indices)
    assert runner.exact_or_random(case).exact
    assert {axis.label for axis in runner.operator.sample_axes(case)} == set()


def test_a_probe_on_which_the_formula_has_no_answer_is_no_pass(declare, cpu):
    subject = declare(lambda x: x.view(-1)[: 1 // (x.numel() < 100) * 100] * 2, {"x": "rows width"})
    runner = ProbeRunner(subject, operator_of(subject), cpu, 0)
    runner.cases = type(runner.cases)(**vars(runner.cases) | {"typical": runner.cases.typical[:2]})
    with pytest.raises(NotRun, match="no answer for any case"):
        runner.run(shapes.typical_cases)


def test_the_main_errors_alone_give_nearly_the_whole_budget():
    def formula(named):
        return {"y": (named["x"].float().softmax(1).bfloat16().float() @ named["x"].float().T).bfloat16()}

    whole = references_of(trace(formula, {"x": operand(torch.bfloat16)}))["y"]
    budgets = (
        rounding_budget(replace(whole, main_errors_only=only), gpuconform.Arithmetic(), torch.bfloat16)
        for only in (True, False)
    )
    assert 0 < (torch.div(*budgets) - 1).abs().max() < 0.01


def test_an_output_that_needs_more_than_the_main_errors_is_judged_with_all():
    def formula(x):
        return (x.float() + 2**20 - 2**20).bfloat16().float() * 3

    x = operand(torch.bfloat16)
    assert (formula(x) - 3 * x.float()).abs().max() > 0.1
    assert_conforms(formula, formula, x)
    with pytest.raises(AssertionError, match="bound"):
        assert_conforms(lambda x: formula(x) + 3, formula, x)
