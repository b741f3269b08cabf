"""The bench and the references of the probes. `gpuconform selftest` shows what each probe catches."""

import ctypes
import itertools

import pytest
import torch
from torch.nn import functional

from gpuconform import Arithmetic
from gpuconform.conv.probe_cases import FACTORS, GENERAL
from gpuconform.levels import Level
from gpuconform.numerics.checks import within_bounds_with_digest
from gpuconform.outcomes import NotApplicable
from gpuconform.probes import huge, memory, shapes
from gpuconform.probes.bench import Bench
from gpuconform.probes.layouts import lay_out, layouts_of
from gpuconform.probes.operator import OUTPUT, UPSTREAM, pairwise
from gpuconform.runner.operators import OPERATORS
from gpuconform.sdpa.case import MASKS, AttentionCase
from gpuconform.subjects import Subject


def conv(x, weight, bias, *options):
    return functional.conv2d(x.double(), weight.double(), None if bias is None else bias.double(), *options).float()


@pytest.fixture
def bench_of(cpu):
    def make(function, operator="conv", level=Level.STANDARD, **fields):
        subject = Subject(operator, "mine", function, torch.float32, ("cpu",), Arithmetic(), **fields)
        return Bench(subject, OPERATORS[operator], cpu, seed=0, level=level)

    return make


def failures(findings):
    return "\n".join(f"{finding.check}: {finding.failure}" for finding in findings if finding.failure)


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_: 1 / 0, "mine-fp32 raised ZeroDivisionError: division by zero"),
        (lambda *_: None, "mine-fp32 returned NoneType, expected a tensor"),
        (lambda *arguments: conv(*arguments)[0], "mine-fp32 returned shape (32, 16, 16), expected (2, 32, 16, 16)"),
        (lambda *arguments: conv(*arguments).double(), "mine-fp32 returned dtype torch.float64, expected"),
    ],
)
def test_a_subject_that_misbehaves_is_named(bench_of, function, message, differentiable):
    assert message in failures(bench_of(function, differentiable=differentiable).run(shapes.typical_cases))


@pytest.mark.parametrize(
    ("error", "conforms"), [(ValueError("x must be dense"), True), (RuntimeError("CUDA error: misaligned"), False)]
)
def test_refusing_a_layout_conforms_and_a_device_error_does_not(bench_of, error, conforms):
    def picky(x, *others):
        if not x.is_contiguous():
            raise error
        return conv(x, *others)

    assert (not failures(bench_of(picky).run(shapes.views))) == conforms


def test_refusing_everything_is_no_pass(bench_of):
    def refuses(*_):
        raise ValueError("no")

    assert "raised ValueError" in failures(bench_of(refuses).run(shapes.views))
    with pytest.raises(NotApplicable, match="mine-fp32: never"):
        bench_of(conv, supports=lambda case: "never").run(shapes.views)


def test_a_narrow_subject_meets_the_nearest_cases_that_it_supports(bench_of):
    met = []

    def pointwise(x, weight, *others):
        met.append(weight.shape)
        return conv(x, weight, *others)

    bench = bench_of(pointwise, supports=lambda case: None if case.filter_size == (1, 1) else "1×1 only")
    assert not failures(bench.run(shapes.tile_tails))
    assert {shape[2:] for shape in met} == {(1, 1)}
    assert {127, 128, 129} <= {shape[1] for shape in met}


def test_only_the_deep_level_gives_a_thinned_subject_every_case(bench_of):
    def calls(level):
        met = []
        bench = bench_of(lambda *arguments: met.append(1) or conv(*arguments), level=level, thinning=4)
        bench.run(shapes.parameter_combinations)
        return len(met)

    assert calls(Level.DEEP) > 3 * calls(Level.STANDARD) > 0


def test_a_write_just_past_the_output_is_seen(bench_of):
    def overruns(*arguments):
        right = conv(*arguments)
        y = torch.empty(right.shape).copy_(right)
        # Harmless here, since this probe has put a guard zone there.
        ctypes.memset(y.data_ptr() + y.nbytes, 0, 1)
        return y

    assert "mine-fp32 wrote beside a tensor of shape" in failures(bench_of(overruns).run(memory.foreign_memory))


@pytest.mark.parametrize("operand", [0, 1])
def test_an_offset_that_wraps_is_seen(bench_of, monkeypatch, operand):
    monkeypatch.setattr(huge, "WRAP", 2**19)
    monkeypatch.setattr(huge, "INTERMEDIATE_ELEMENTS", 2**16)

    def wraps(*arguments):
        arguments, tensor = list(arguments), arguments[operand]
        arguments[operand] = tensor.flatten()[torch.arange(tensor.numel()) % 2**20].view(tensor.shape)
        return conv(*arguments)

    assert not failures(bench_of(conv).run(huge.huge_operands))
    assert f"[{('x', 'weight')[operand]} past 2^20 elements" in failures(bench_of(wraps).run(huge.huge_operands))


def test_a_size_that_does_not_fit_gives_way_to_the_next(bench_of, monkeypatch):
    monkeypatch.setattr(huge, "WRAP", 2**21)
    monkeypatch.setattr(huge, "INTERMEDIATE_ELEMENTS", 2**18)

    def hungry(x, *others):
        if x.numel() > 2**22:
            raise MemoryError
        return conv(x, *others)

    assert "x past 2^21 elements" in [finding.check for finding in bench_of(hungry).run(huge.huge_operands)]


def test_pairwise_settings_hold_every_pair():
    settings = pairwise(FACTORS)
    for a, b in itertools.combinations(FACTORS, 2):
        assert {(setting[a], setting[b]) for setting in settings} == set(itertools.product(FACTORS[a], FACTORS[b]))


def test_a_layout_keeps_the_values_and_moves_them():
    dense = torch.arange(120.0).view(2, 3, 4, 5)
    for name in layouts_of(dense):
        view = lay_out(dense, name)
        assert torch.equal(view, dense) == ("expanded" not in name)
        assert not view.is_contiguous() or view.data_ptr() % 16


@pytest.mark.parametrize(
    ("operator", "function", "case"),
    [
        ("conv", functional.conv2d, GENERAL),
        *(
            ("attention", functional.scaled_dot_product_attention, AttentionCase(2, 4, 5, 7, 8, 2, mask, 0.3, 16))
            for mask in MASKS
        ),
    ],
)
def test_references_agree_with_autograd_in_float64(bench_of, operator, function, case):
    bench = bench_of(function, operator, differentiable=True)
    trial = bench.random(case)
    wide = {name: t.double() if t.is_floating_point() else t for name, t in trial.operands.items()}
    outputs, references = bench.call(trial, wide), bench.references(trial)
    assert UPSTREAM in wide
    assert len(references) == 4
    for name, reference in references.items():
        torch.testing.assert_close(outputs[name], reference.value, rtol=0, atol=1e-12)


def test_the_digest_follows_every_bit_and_the_order(bench_of):
    bench = bench_of(conv)
    reference = bench.references(bench.random(GENERAL))[OUTPUT]
    right = reference.value.float()
    nudged = right.clone()
    nudged.view(torch.int32)[1, 2, 3, 4] ^= 1
    outputs = (right, right.contiguous(memory_format=torch.channels_last), nudged, right.flip(0))
    digests = [within_bounds_with_digest(output, reference, bench.subject)[0].digest for output in outputs]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3
