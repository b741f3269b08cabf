"""A reproducer needs no gpuconform, fails while its subject's fault is there, and passes once that is fixed."""

import ast
import re
import runpy
import sys
from dataclasses import replace

import pytest
import torch

import gpuconform
from gpuconform import built_in  # noqa: F401
from gpuconform.core.finding import Finding
from gpuconform.numerics.checks import within_bounds
from gpuconform.operators.catalogue import operator_of
from gpuconform.operators.subjects import only, registered
from gpuconform.probes import huge, memory, shapes, state, values
from gpuconform.probes.runner import ProbeRunner
from gpuconform.testing.reproducer import expressions
from gpuconform.testing.reproducer.harness import Reproducer
from gpuconform.testing.reproducer.limits import limits_of
from gpuconform.testing.reproducer.script import script_of, write_reproducer

# Triton is not installed, so this stands in for it: like Triton, it reads the kernel's source from its file.
JIT = """
import inspect
class jit:
    def __init__(self, fn): self.fn, self.source = fn, inspect.getsource(fn)
    def __getitem__(self, grid): return self.fn
"""
SUBJECTS = """
import functools
import torch
from torch.nn import functional as F
import gpuconform
from gpuconform import Operand, operator
from fake_triton import jit

BUG = True
UNUSED = gpuconform.Arithmetic()
ON = dict(dtypes=[torch.float32], devices=["cpu"])
BLOCK = 8
calls = []

@operator(x="rows width", weight="width", eps=[1e-6])
def norm(x, weight, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

@operator(x=Operand("rows width", in_place=True), y="width")
def update(x, y):
    x.add_(y)
    return x.sum(0), x * y

def plain(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)

@jit
def kernel(x, out, width):
    out[:, :width] = x[:, :width]  # copies whole blocks

@norm.subject("tail", **ON)
@torch.no_grad()
def tail(x, weight, eps):
    out = torch.zeros_like(x)
    kernel[1](plain(x, weight, eps), out, x.shape[1] // BLOCK * BLOCK if BUG else x.shape[1])
    return out

@norm.subject("strides", **ON)
def strides(x, weight, eps):
    return plain(x, weight.as_strided(weight.shape, (1,)) if BUG and weight.stride(0) else weight, eps)

@norm.subject("offset", **ON)
def offset(x, weight, eps):
    return plain(x.as_strided(x.shape, x.stride(), 0) if BUG else x, weight, eps)

@norm.subject("raises", **ON, differentiable=True)
def raises(x, weight, eps):
    return plain(x, weight[1:] if BUG else weight, eps)

@norm.subject("dtype", **ON)
def dtype(x, weight, eps):
    return plain(x, weight, eps).to(torch.half if BUG else x.dtype)

@norm.subject("writes", **ON)
def writes(x, weight, eps):
    y = plain(x, weight, eps)
    if BUG:
        weight.zero_()
    return y

@norm.subject("leaks", **ON)
def leaks(x, weight, eps):
    return plain(x, weight, eps) + (0 * x.roll(1, 0) if BUG else 0)

@norm.subject("distant", **ON)
def distant(x, weight, eps):
    return plain(x.contiguous(), weight.contiguous(), eps) + (BUG and x.stride(0) > 2**20)

@norm.subject("stateful", **ON)
def stateful(x, weight, eps):
    calls.append(1)
    return plain(x, weight, eps) + (len(calls) == 2)

@torch.library.custom_op("reproducers::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

same.register_autograd(lambda ctx, upstream: upstream * (0.99 if BUG else 1))
norm.subject("backward", **ON, differentiable=True)(lambda x, w, eps: plain(x, torch.ops.reproducers.same(w), eps))

@update.subject("packed", **ON, packs=["y"], differentiable=True)
def packed(y):
    def run(x):
        x.add_(y)
        result = x.sum(0), x * y
        x.data[-1] += BUG
        return result
    return run

def convolution(factor):
    def convolve(x, *others, scale=factor):
        return F.conv2d(x, *others) * (scale * factor if BUG else 1)
    return convolve

gpuconform.conv2d("closure", **ON)(convolution(1.01))

class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.tensor(0.01))

    def forward(self, *operands, extra, **keywords):
        return F.scaled_dot_product_attention(*operands, **keywords) + self.shift * extra * BUG

gpuconform.attention("module", **ON)(functools.partial(Attention(), extra=2))

@gpuconform.quantized_gemm("zeros", bits=[4], dtypes=[torch.float16], devices=["cpu"])
def product(w):
    dense = (w.codes.float() - w.zeros[:, w.group_index] + BUG) * w.scales[:, w.group_index]
    return lambda x: (x.float() @ dense.T).half()
"""
FAULTS = {
    "tail": (shapes.typical_cases, "wrong output"),
    "strides": (shapes.views, "wrong output"),
    "offset": (shapes.views, "wrong output"),
    "raises": (shapes.typical_cases, "raised RuntimeError"),
    "dtype": (shapes.typical_cases, "wrong output: it is (torch.float16"),
    "writes": (memory.foreign_memory, "wrong weight: the call changed"),
    "leaks": (values.crosstalk, "wrong output"),
    "distant": (huge.distant_elements, "wrong output"),
    "backward": (shapes.typical_cases, "wrong dweight"),
    "packed": (shapes.typical_cases, "wrong new x"),
    "closure": (shapes.typical_cases, "wrong output"),
    "module": (shapes.typical_cases, "wrong output"),
    "zeros": (shapes.typical_cases, "wrong output"),
}


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("author")
    (folder / "fake_triton.py").write_text(JIT)
    (folder / "faulty_subjects.py").write_text(SUBJECTS)
    with pytest.MonkeyPatch.context() as patch, only([]):
        patch.syspath_prepend(folder)
        __import__("faulty_subjects")
        found = {subject.name: subject for subject in registered(None, "cpu")}
    yield found
    del sys.modules["fake_triton"], sys.modules["faulty_subjects"]


def failed_call(subject, probe, cpu):
    runner = ProbeRunner(subject, operator_of(subject), cpu, 0)
    runner.run(probe)
    return runner.failed_calls[0]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Runs a script in this process, which is quick, and returns its exit code and its last line."""

    def run(script):
        imports = [
            ast.unparse(one) for one in ast.walk(ast.parse(script)) if isinstance(one, ast.Import | ast.ImportFrom)
        ]
        assert "gpuconform" not in "".join(imports)
        (path := tmp_path / f"script{len(script)}.py").write_text(
            script.replace("reproducers::", f"script{len(script)}::").replace(
                "ops.reproducers", f"ops.script{len(script)}"
            )
        )
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(path), run_name="__main__")
        return end.value.code, capsys.readouterr().out.strip().rpartition("\n")[2]

    return run


@pytest.mark.parametrize("name", FAULTS)
def test_a_script_fails_until_the_fault_is_fixed(name, subjects, cpu, run):
    probe, words = FAULTS[name]
    script = script_of(failed_call(subjects[name], probe, cpu))
    code, ending = run(script)
    assert (code, ending.startswith(f"FAILED: {words}")) == (1, True), ending
    assert run(script.replace("BUG = True", "BUG = False")) == (0, "PASSED")
    assert ("UNUSED" in script, "custom_op" in script) == (False, name == "backward")


def test_the_smallest_failing_trial_is_written_with_the_authors_comments(subjects, cpu):
    runner = ProbeRunner(subjects["tail"], operator_of(subjects["tail"]), cpu, 0)
    sizes = [re.search(r"rows=(\d+) width=(\d+)", one.failure) for one in runner.run(shapes.tile_tails) if one.failure]
    (call,) = runner.failed_calls
    assert call.rank[-1] == min((int(size[1]) + 1) * int(size[2]) for size in sizes)
    assert "# copies whole blocks" in script_of(call)


@pytest.mark.parametrize(
    "subject_id", ["sdpa.math-fp32", "torchfft-fp32", "cudnn-fp32", "cudnn.gemm-fp32", "torch-bf16"]
)
def test_a_vendors_subject_brings_its_helpers(subject_id, cpu, run):
    """Those that need a GPU get as far as saying so."""
    subject = next(one for one in registered(None, "cuda") if one.id == subject_id)
    runner = ProbeRunner(subject, operator_of(subject), cpu, 0)
    trial = runner.random(runner.fitted(runner.cases.typical)[0])
    runner.check(trial)
    runner.record(Finding("made up", failure="made up"), references=lambda: runner.references(trial))
    outcome = run(script_of(call := runner.failed_calls[0]))
    if "cpu" in subject.devices:
        assert outcome == (0, "PASSED")
    else:
        assert outcome == (1, "FAILED:" + re.search(r" raised \w+", call.finding.failure)[0])


def test_what_cannot_be_written_is_said(subjects, cpu, tmp_path, monkeypatch):
    def note(name, probe):
        return write_reproducer(failed_call(subjects[name], probe, cpu), tmp_path, name)

    assert "one call in a fresh process does not fail. A race" in note("stateful", state.repeats)
    monkeypatch.setattr(expressions, "MAX_BYTES", 100)
    assert "take more than" in note("tail", shapes.typical_cases)
    assert list(tmp_path.iterdir()) == []


def test_assert_conforms_writes_a_script_of_an_installed_function(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCONFORM_REPRODUCERS", str(tmp_path))
    x = torch.linspace(-3, 3, 90).view(9, 10)[1:, ::2].requires_grad_()
    with pytest.raises(AssertionError, match="Reproducer: python "):
        gpuconform.assert_conforms(torch.nn.functional.silu, torch.nn.functional.gelu, x)
    (script,) = tmp_path.iterdir()
    assert "return torch.nn.functional.silu(operands[" in script.read_text()
    assert "'stride': (10, 2), 'offset': 10" in script.read_text()


@pytest.mark.parametrize("subject_id", ["sdpa.math-fp32", "cudnn-fp16", "cudnn-tf32", "torch-bf16"])
def test_a_script_judges_as_the_suite_does(subject_id, cpu):
    subject = replace(next(one for one in registered(None, "cuda") if one.id == subject_id), differentiable=False)
    runner = ProbeRunner(subject, operator_of(subject), cpu, 0)
    reference = replace(runner.references(runner.random(runner.fitted(runner.cases.typical)[0]))["output"], runs=64)
    limits, verdicts = limits_of(reference, subject, exact=False), set()
    noise = torch.randn(reference.value.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for power in range(-40, 20):
        got = (reference.value + noise.sign() * limits["variance"].sqrt() * 1.2**power).to(subject.dtype)
        failures = tuple(bool(finding.failure) for finding in within_bounds(got, reference, subject))
        problem = Reproducer.problem(got, device="cpu", **limits) or ""
        assert (bool(problem), "values are wrong" in problem) == (any(failures), failures[0])
        verdicts.add(failures)
    # Where the last rounding is most of the error, no error of one size fails the RMS bound alone.
    assert verdicts >= {(False, False), (True, True), (subject_id == "cudnn-fp16", True)}
