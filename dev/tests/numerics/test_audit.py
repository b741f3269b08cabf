"""Nothing that a bad card can do to a reference, to its operands or to the comparison makes a pass."""

import math
from dataclasses import replace

import pytest
import torch

from gpuconform import Arithmetic, Fft, Winograd
from gpuconform.core.finding import Finding
from gpuconform.numerics import checks
from gpuconform.numerics.audit import on_host, require_intact, sampled_positions
from gpuconform.numerics.bounds import rounding_budget
from gpuconform.numerics.checks import exact_answer, within_bounds
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.numerics.formula.products import Convolution
from gpuconform.numerics.known_product import ProductShape
from gpuconform.numerics.reference import WrongReference
from gpuconform.operators.conv2d import problems as conv_problems
from gpuconform.operators.conv2d import reference as conv_reference
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs, random_inputs
from gpuconform.operators.quantized_gemm import reference as qgemm_reference
from gpuconform.operators.quantized_gemm.case import QgemmCase, Weights, random_weights
from gpuconform.operators.subjects import Subject
from gpuconform.profile.conv.timing import LayerTimer, WrongAnswer
from gpuconform.workloads.ceilings.judgement import exact_result
from gpuconform.workloads.ceilings.work import Matrix
from gpuconform.workloads.networks import bounds as network_bounds
from gpuconform.workloads.networks import judgement as networks
from gpuconform.workloads.networks.cases import SHRUNK, NetworkCase
from gpuconform.workloads.soak.case import ON_THE_CPU
from gpuconform.workloads.soak.kernels import CpuKernels
from gpuconform.workloads.soak.products import Products

CASE = ConvCase(2, 8, 8, (12, 12), (3, 3), padding=(1, 1))
SUBJECT = Subject("conv", "toy", torch.nn.functional.conv2d, torch.float32, ("cpu",), Arithmetic())
NOT_FINITE = [math.nan, math.inf, -math.inf]
UNSAMPLED = min(set(range(2304)) - set(sampled_positions(2304)))


@pytest.fixture
def inputs():
    return random_inputs(CASE, torch.float32, RandomSource(0, CASE, HOST))


@pytest.fixture
def product():
    draws = RandomSource(0, "product", HOST)
    return draws.normal((5, 96), torch.float32), random_weights(QgemmCase(5, 96, 40, 32), torch.float32, draws)


def with_one(tensor, value):
    changed = tensor.clone()
    changed.view(-1)[UNSAMPLED % tensor.numel()] = value
    return changed


@pytest.mark.parametrize("judge", [within_bounds, exact_answer])
@pytest.mark.parametrize("field", ["value", "norm"])
@pytest.mark.parametrize("bad", NOT_FINITE)
def test_a_reference_that_is_not_finite_judges_nothing(inputs, judge, field, bad):
    answer = conv_reference.reference(inputs)
    with pytest.raises(WrongReference, match="not finite in 1 of 2,304 places"):
        judge(torch.zeros(CASE.out_shape), replace(answer, **{field: with_one(getattr(answer, field), bad)}), SUBJECT)


def test_a_budget_that_overflows_judges_nothing(inputs):
    answer = conv_reference.reference(inputs)
    with pytest.raises(WrongReference, match="error budget"):
        within_bounds(torch.zeros(CASE.out_shape), replace(answer, norm=with_one(answer.norm, 1e200)), SUBJECT)


def test_a_share_that_is_nan_is_a_failure():
    assert Finding("bound", math.nan).failure


@pytest.mark.parametrize("bad", [*NOT_FINITE, 1e6])
@pytest.mark.parametrize("call", [0, 1], ids=["value", "norm"])
def test_one_wild_place_in_a_layers_reference_is_found(inputs, monkeypatch, call, bad):
    sound, calls = Convolution.forward, iter(range(2))
    monkeypatch.setattr(
        Convolution, "forward", lambda *a: with_one(sound(*a), bad) if next(calls) == call else sound(*a)
    )
    with pytest.raises(WrongReference, match="float64 on cpu is wrong"):
        conv_reference.solved_on(HOST, inputs)


@pytest.mark.parametrize("bad", [*NOT_FINITE, 1e6])
def test_one_wild_weight_in_a_products_reference_is_found(product, monkeypatch, bad):
    sound = Weights.dequantized
    monkeypatch.setattr(Weights, "dequantized", lambda *arguments: with_one(sound(*arguments), bad))
    with pytest.raises(WrongReference, match="float64 on cpu is wrong"):
        qgemm_reference.solved_on(HOST, *product)


def test_a_small_error_of_the_reference_is_not_laid_to_the_subject(inputs, monkeypatch):
    sound, calls = Convolution.forward, iter(range(2))
    monkeypatch.setattr(Convolution, "forward", lambda *a: sound(*a) if next(calls) else with_one(sound(*a), 0))
    _, answer = conv_reference.solved_on(HOST, inputs)
    with pytest.raises(WrongReference, match="float64 on cpu is wrong"):
        within_bounds(SUBJECT.function(*inputs), answer, SUBJECT)


def test_operands_that_the_device_has_damaged_are_found(inputs, product, monkeypatch):
    """Subject and reference would agree on them. The sample, which may miss them, is left out here."""
    monkeypatch.setattr(conv_reference, "audited", lambda answer, terms_of: answer)
    monkeypatch.setattr(qgemm_reference, "audited", lambda answer, terms_of: answer)
    monkeypatch.setattr(ConvInputs, "to", lambda self, device: self._replace(x=with_one(self.x, 0)))
    monkeypatch.setattr(Weights, "to", lambda self, device: replace(self, codes=with_one(self.codes, 16)))
    with pytest.raises(WrongReference, match="no longer as the host made it"):
        conv_reference.solved_on(HOST, inputs)
    with pytest.raises(WrongReference, match="no longer as the host made it"):
        qgemm_reference.solved_on(HOST, *product)


@pytest.mark.parametrize("size", [3, 8, 21])
def test_a_flipped_bit_in_any_byte_of_an_operand_is_found(size):
    original = torch.arange(size + 1, dtype=torch.uint8)[1:]
    require_intact([original.clone()], [original])
    for flip in torch.eye(size, dtype=torch.uint8) << 7:
        with pytest.raises(WrongReference):
            require_intact([original ^ flip], [original])


@pytest.mark.parametrize("judge", [within_bounds, exact_answer])
@pytest.mark.parametrize("bad", [math.nan, 1e4])
def test_a_device_that_sees_no_error_is_overruled(cpu, monkeypatch, judge, bad):
    subject = replace(SUBJECT, arithmetic=Arithmetic(transform=Fft()))
    inputs, answer = conv_problems.problem(subject, CASE, cpu, 0, exact=True)
    sound = checks._excess
    monkeypatch.setattr(checks, "_excess", lambda got, *a: sound(got, *a) if got.dim() == 1 else torch.zeros_like(got))
    assert not judge(answer.value.float(), answer, subject)[0].failure
    with pytest.raises(WrongReference, match="passed an output that fails on the CPU"):
        judge(with_one(subject.function(*inputs), bad), answer, subject)


@pytest.mark.parametrize("transform", [None, Fft(), Winograd(4)])
def test_the_hosts_sample_has_the_budgets_of_the_whole(inputs, product, transform):
    x, weights = product
    arithmetic, positions = Arithmetic(transform=transform), sampled_positions(200)
    for answer in (conv_reference.reference(inputs), qgemm_reference.reference(x[:, :1].expand_as(x), weights)):
        _, sample = on_host(answer.value, answer, positions)
        whole, part = (rounding_budget(reference, arithmetic, torch.float32) for reference in (answer, sample))
        torch.testing.assert_close(part, whole.flatten()[positions], rtol=1e-12, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e6])
def test_wild_partial_sums_widen_no_bound_for_trained_weights(inputs, monkeypatch, bad):
    answer = conv_reference.reference(inputs)
    monkeypatch.setattr(network_bounds, "taps", lambda case, x: conv_reference.taps(case, with_one(x, bad)))
    with pytest.raises(WrongReference, match="partial sums"):
        network_bounds.for_trained_weights(answer, inputs)


@pytest.mark.parametrize("bad", NOT_FINITE)
def test_a_network_is_not_judged_by_a_reference_that_is_not_finite(cpu, monkeypatch, bad):
    sound = Convolution.forward
    monkeypatch.setattr(Convolution, "forward", lambda *arguments: with_one(sound(*arguments), bad))
    with pytest.raises(WrongReference, match="reference of alexnet"):
        networks.check_forward_pass(SUBJECT, NetworkCase(SHRUNK[1]), cpu, 0)


@pytest.mark.parametrize("bad", NOT_FINITE)
def test_a_profile_times_no_answer_that_is_not_finite(cpu, bad):
    subject = replace(SUBJECT, function=lambda *arguments: with_one(SUBJECT.function(*arguments), bad))
    with pytest.raises(WrongAnswer, match="1 not finite"):
        LayerTimer(cpu, 1).figures(subject, CASE)


@pytest.mark.parametrize("bad", NOT_FINITE)
def test_a_ceiling_fails_on_an_output_that_is_not_finite(cpu, monkeypatch, bad):
    ceiling = Matrix("fp32", ProductShape(24, 40, 256, 5, 12))
    work = ceiling.work(HOST, 0)
    spoiled = replace(work, call=lambda: work.output.copy_(with_one(work.expected, bad)))
    monkeypatch.setattr(Matrix, "work", lambda *arguments: spoiled)
    assert "1 of 960 values are wrong" in exact_result(ceiling, cpu, 0).failure


@pytest.mark.parametrize("bad", NOT_FINITE)
def test_the_soak_fails_on_an_output_that_is_not_finite(monkeypatch, bad):
    products = Products(replace(ON_THE_CPU, shape=ProductShape(128, 128, 64, 61, 68)), CpuKernels(), 0)
    sound = products.multiply
    monkeypatch.setattr(products, "multiply", lambda instruction: (sound(instruction), products.y[3, 5].fill_(bad)))
    assert "row 3, column 5" in products.checked(1, None).failure
