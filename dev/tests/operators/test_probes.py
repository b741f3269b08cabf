"""The runner and the references of the probes. `gpuconform selftest` shows what each probe catches."""

import ctypes
import gc
import itertools
import weakref
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from gpuconform import Arithmetic
from gpuconform.core.finding import DECLINED
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import JudgeError, NotApplicable, NotRun
from gpuconform.numerics.checks import within_bounds_with_digest
from gpuconform.operators.attention.case import MASKS, AttentionCase
from gpuconform.operators.catalogue import OPERATORS
from gpuconform.operators.conv2d.probe_cases import FACTORS, GENERAL, PATHS
from gpuconform.operators.covering import covering_array
from gpuconform.operators.definition import OUTPUT, UPSTREAM
from gpuconform.operators.subjects import Subject
from gpuconform.probes import crossings, huge, memory, shapes
from gpuconform.probes import runner as bench_module
from gpuconform.probes.layouts import lay_out, layouts_of
from gpuconform.probes.runner import ProbeRunner


def conv(x, weight, bias, *options):
    return functional.conv2d(x.double(), weight.double(), None if bias is None else bias.double(), *options).float()


def refuses(*_):
    raise ValueError("no")


@pytest.fixture
def bench_of(cpu):
    def make(function, operator="conv", level=Level.STANDARD, **fields):
        subject = Subject(operator, "mine", function, torch.float32, ("cpu",), Arithmetic(), **fields)
        return ProbeRunner(subject, OPERATORS[operator], cpu, seed=0, level=level)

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
    assert "raised ValueError" in failures(bench_of(refuses).run(shapes.views))
    with pytest.raises(NotRun, match="mine-fp32: never"):
        bench_of(conv, supports=lambda case: "never").run(shapes.views)


def test_declining_huge_sizes_is_fair_and_is_listed(bench_of):
    def small(case):
        return "too large" if max(case.batch, case.in_channels, case.out_channels, *case.size) > 1000 else None

    with pytest.raises(NotApplicable, match="too large"):
        bench_of(conv, supports=small).run(shapes.past_the_grid, optional=True)
    runner = bench_of(conv, supports=lambda case: "too many" if case.batch > 2 else None)
    assert [(f.check, f.amount) for f in runner.run(shapes.typical_cases) if f.remark] == [
        (DECLINED + "mine-fp32: too many", 3)
    ]


def test_a_subject_with_no_case_is_exit_6_beside_one_that_conforms(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gpuconform, torch\n"
        "def f(*arguments): raise AssertionError\n"
        "gpuconform.conv2d('shy', dtypes=[torch.float32], devices=['cpu'], supports=lambda case: 'never')(f)\n"
    )
    result = cli(
        "run", "--device=cpu", "--kernels=mine.py", "--level=smoke", "-n0", "-k", "typical and (shy or direct)"
    )
    assert (result.returncode, "1 conform" in result.stdout, "shy-fp32: never" in result.stdout) == (6, True, True)


@pytest.mark.parametrize("error", [RuntimeError, ValueError, AssertionError])
def test_an_error_of_the_judge_is_neither_a_refusal_nor_the_subjects(bench_of, monkeypatch, error):
    def broken(*_):
        raise error("in the judge")

    monkeypatch.setattr(bench_module, "exact_answer", broken)
    runner = bench_of(conv)
    with pytest.raises(JudgeError, match="in the judge"):
        runner.run(lambda runner: runner.check(runner.exact_or_random(GENERAL), {"x": "transposed"}))
    assert not runner.failures


def test_refusals_alone_are_no_check(bench_of):
    def probe(runner):
        trial = runner.random(GENERAL)
        with runner.catching(may_refuse=True):
            runner.call(trial, trial.operands)

    with pytest.raises(NotRun):
        bench_of(refuses).run(probe)


@pytest.mark.parametrize(
    ("operator", "accepts"),
    [
        ("attention", lambda c: c.head_size == 128),
        ("attention", lambda c: (c.head_size, c.value_size, c.group, c.queries) == (576, 512, c.heads, 1)),
        ("attention", lambda c: c.mask == "causal" and c.queries == c.keys and not c.keys % 128 and c.head_size == 96),
        ("qgemm", lambda c: c.m <= 16 and not c.k % 128 and not c.n % 256 and c.group_size == 128),
        ("qgemm", lambda c: (c.m, c.k, c.n) == (1, 4096, 4096) and not c.zero_points),
        ("conv", lambda c: c.groups == c.in_channels == c.out_channels >= 32 and c.filter_size == (7, 7)),
        ("conv", lambda c: c.filter_size == c.stride == (16, 16) and c.in_channels == 3 and c.padding == (0, 0)),
    ],
)
def test_a_case_is_found_for_a_kernel_that_is_written_for_one_kind_of_layer(bench_of, operator, accepts):
    runner = bench_of(conv, operator, bits=4, supports=lambda case: None if accepts(case) else "no")
    for case in (runner.cases.typical[0], runner.cases.tails[20]):
        assert accepts(runner.fit(case))


def test_a_narrow_subject_meets_the_nearest_cases_that_it_supports(bench_of):
    met = []

    def pointwise(x, weight, *others):
        met.append(weight.shape)
        return conv(x, weight, *others)

    runner = bench_of(pointwise, supports=lambda case: None if case.filter_size == (1, 1) else "1×1 only")
    assert not failures(runner.run(shapes.tile_tails))
    assert {shape[2:] for shape in met} == {(1, 1)}
    assert {127, 128, 129} <= {shape[1] for shape in met}


def test_only_the_deep_level_gives_a_subject_with_a_case_stride_every_case(bench_of):
    def calls(level):
        met = []
        runner = bench_of(lambda *arguments: met.append(1) or conv(*arguments), level=level, case_stride=4)
        runner.run(shapes.parameter_combinations)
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


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(huge, "WRAP", 2**19)
    monkeypatch.setattr(huge, "INTERMEDIATE_ELEMENTS", 2**16)


def wrapped(tensor):
    return tensor.flatten()[torch.arange(tensor.numel()) % 2**20].view(tensor.shape)


def stretching(runner, leader):
    large_cases = [large for large in runner.cases.large_cases() if next(iter(large.axes)) == leader]
    runner.cases = replace(runner.cases, large_cases=lambda: large_cases[-1:])
    return runner.run(huge.huge_operands)


@pytest.mark.parametrize(
    ("leader", "wraps"),
    [
        ("x", lambda x, *others: conv(wrapped(x), *others)),
        ("weight", lambda x, weight, *others: conv(x, wrapped(weight), *others)),
        (OUTPUT, lambda *arguments: wrapped(conv(*arguments))),
    ],
)
def test_an_offset_that_wraps_is_seen(bench_of, small_limits, leader, wraps):
    assert not failures(stretching(bench_of(conv), leader))
    assert f"[{leader} past 2^20 elements" in failures(stretching(bench_of(wraps), leader))


def test_an_offset_that_wraps_in_a_mask_is_seen(bench_of, small_limits):
    def wraps(*arguments, attn_mask, **keywords):
        return functional.scaled_dot_product_attention(*arguments, attn_mask=wrapped(attn_mask), **keywords)

    assert "[mask past 2^20 elements" in failures(stretching(bench_of(wraps, "attention"), "mask"))


def test_a_misshapen_huge_output_is_no_refusal(bench_of, small_limits):
    runner = bench_of(lambda *arguments: conv(*arguments)[..., :-1])
    assert "returned shape" in failures(stretching(runner, "x"))


def test_a_stride_that_wraps_is_seen_on_a_summed_axis(bench_of, small_limits):
    def wraps(x, *others):
        offsets = torch.arange(x.shape[1]) * x.stride(1)
        return conv(x * (offsets < 2**20)[:, None, None], *others)

    assert not failures(bench_of(conv).run(huge.distant_elements))
    assert "[x past 2^20 elements along axis 1" in failures(bench_of(wraps).run(huge.distant_elements))


@pytest.mark.parametrize("refusal", [ValueError, NotApplicable])
def test_the_memory_of_a_refused_view_is_freed_before_the_next(bench_of, small_limits, refusal):
    seen, alive = [], []

    def dense_only(x, *others):
        if x.untyped_storage().nbytes() > x.nbytes:
            alive.append(sum(storage() is not None for storage in seen))
            seen.append(weakref.ref(x.untyped_storage()))
            # This makes a cycle on every Python, as context managers do on 3.12.
            error = refusal("no views")
            raise error
        return conv(x, *others)

    gc.disable()
    try:
        assert not failures(bench_of(dense_only).run(huge.distant_elements))
    finally:
        gc.enable()
    assert len(alive) > 8
    assert not any(alive)


def test_a_size_that_does_not_fit_gives_way_to_the_next(bench_of, small_limits):
    def hungry(x, *others):
        if x.numel() > 2**20:
            raise MemoryError
        return conv(x, *others)

    assert "x past 2^19 elements" in [finding.check for finding in stretching(bench_of(hungry), "x")]


@pytest.mark.parametrize(("factors", "strength"), [(FACTORS, 2), (PATHS, 3)])
def test_a_covering_array_holds_every_combination_in_few_rows(factors, strength):
    settings, most = covering_array(factors, strength), 0
    for names in itertools.combinations(factors, strength):
        every = set(itertools.product(*(factors[name] for name in names)))
        assert {tuple(setting[name] for name in names) for setting in settings} == every
        most = max(most, len(every))
    assert len(settings) < 1.5 * most


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_subject_with_a_case_stride_meets_every_pattern_and_every_family_of_views(bench_of, monkeypatch, operator):
    runner, met = bench_of(conv, operator, bits=4, case_stride=8, strength=2), []
    monkeypatch.setattr(runner, "check", lambda trial, layouts=None, **_: met.append((trial.label, layouts)))
    crossings.crossed_values(runner)
    assert {label for label, _ in met} == set(runner.operator.patterns(runner.subject))
    met.clear()
    crossings.crossed_views(runner)
    assert len(met) >= len(crossings.VIEWS)


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_deep_level_keeps_the_extreme_values_of_the_standard_level(bench_of, monkeypatch, operator):
    met = {Level.STANDARD: set(), Level.DEEP: set()}
    for level, trials in met.items():
        runner = bench_of(conv, operator, level, bits=4, case_stride=2, strength=2)
        monkeypatch.setattr(runner, "check", lambda trial, trials=trials, **_: trials.add(str(trial)))
        crossings.crossed_values(runner)
    assert met[Level.STANDARD] < met[Level.DEEP]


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
    runner = bench_of(function, operator, differentiable=True)
    trial = runner.random(case)
    wide = {name: t.double() if t.is_floating_point() else t for name, t in trial.operands.items()}
    outputs, references = runner.call(trial, wide), runner.references(trial)
    assert UPSTREAM in wide
    assert len(references) == 4
    for name, reference in references.items():
        torch.testing.assert_close(outputs[name], reference.value, rtol=0, atol=1e-12)


def test_the_digest_follows_every_bit_and_the_order(bench_of):
    runner = bench_of(conv)
    reference = runner.references(runner.random(GENERAL))[OUTPUT]
    right = reference.value.float()
    nudged = right.clone()
    nudged.view(torch.int32)[1, 2, 3, 4] ^= 1
    outputs = (right, right.contiguous(memory_format=torch.channels_last), nudged, right.flip(0))
    digests = [within_bounds_with_digest(output, reference, runner.subject)[0].digest for output in outputs]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_a_backward_pass_may_scale_before_it_stores_in_fp16(cpu):
    def attend(query, key, value, **_):
        products = query.float() @ key.float().mT
        products.register_hook(lambda scaled_ds: scaled_ds.half().float())
        return ((products / 8).softmax(-1) @ value.float()).half()

    subject = Subject("attention", "mine", attend, torch.float16, ("cpu",), Arithmetic(), differentiable=True)
    runner = ProbeRunner(subject, OPERATORS["attention"], cpu, seed=0)
    trial = runner.operator.patterns(subject)["value near 2^-20"](runner.random(AttentionCase(1, 2, 64, 256, 64)))
    assert not failures(runner.run(lambda runner: runner.check(trial)))
