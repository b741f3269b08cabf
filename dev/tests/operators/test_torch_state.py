"""What a user's code does to torch's global settings holds for that code, and for no other."""

import pytest
import torch
from torch.nn import functional

from gpuconform import Arithmetic
from gpuconform.core.outcomes import Verdict
from gpuconform.device import torch_state
from gpuconform.operators.catalogue import OPERATORS
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.conv2d.problems import time_warm
from gpuconform.operators.subjects import Subject
from gpuconform.probes import shapes
from gpuconform.probes.runner import ProbeRunner
from gpuconform.results.record import read_run

backends, entered = torch.backends, []


def enter(block):
    entered.append(block)
    block.__enter__()


def multiplied():
    return torch.ones(2, 2) @ torch.ones(2, 2)


# By name: how a subject makes the change, and how it shows.
CHANGES = {
    "dtype": (lambda: torch.set_default_dtype(torch.float64), lambda: multiplied().dtype == torch.float64),
    "device": (lambda: torch.set_default_device("meta"), lambda: multiplied().is_meta),
    "grad": (lambda: torch.set_grad_enabled(False), lambda: not torch.is_grad_enabled()),
    "inference": (lambda: enter(torch.inference_mode()), lambda: multiplied().is_inference()),
    "autocast": (lambda: enter(torch.autocast("cpu", torch.float16)), lambda: multiplied().dtype == torch.float16),
    "determinism": (lambda: torch.use_deterministic_algorithms(True), torch.are_deterministic_algorithms_enabled),
    "subnormals": (lambda: torch.set_flush_denormal(True), lambda: not torch.tensor(2.0**-126) / 2 * 2.0**100),
    "threads": (lambda: torch.set_num_threads(37), lambda: torch.get_num_threads() == 37),
    "attention": (lambda: backends.cuda.enable_math_sdp(False), lambda: not backends.cuda.math_sdp_enabled()),
    "benchmark": (lambda: setattr(backends.cudnn, "benchmark", True), lambda: backends.cudnn.benchmark),
    "medium": (
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: torch.get_float32_matmul_precision() == "medium",
    ),
    "older tf32": (lambda: setattr(backends.cuda.matmul, "allow_tf32", True), lambda: backends.cuda.matmul.allow_tf32),
    "older cudnn": (lambda: setattr(backends.cudnn, "allow_tf32", False), lambda: not backends.cudnn.allow_tf32),
    "newer tf32": (
        lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: backends.cuda.matmul.fp32_precision == "tf32",
    ),
    "every precision": (
        lambda: setattr(backends, "fp32_precision", "tf32"),
        lambda: backends.mkldnn.conv.fp32_precision == "tf32",
    ),
}


def toy(function, **fields):
    return Subject("conv", "toy", function, torch.float32, ("cpu",), Arithmetic(), **fields)


@pytest.fixture(autouse=True)
def everything_is_put_back():
    before = torch_state._read()
    yield
    entered.clear()
    assert torch_state._read() == before


@pytest.mark.parametrize(("change", "shows"), CHANGES.values(), ids=list(CHANGES))
def test_a_change_holds_for_the_subject_and_for_nothing_else(change, shows):
    subject = toy(lambda step: step() and None)
    subject.call(change)
    assert not shows()
    with toy(leak).running():
        assert not shows()
    with subject.running():
        assert shows()
    assert not shows()


def test_a_subject_that_tidies_up_has_changed_nothing():
    def tidy():
        with torch.no_grad(), torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
            pass

    subject = toy(tidy)
    subject.call()
    assert subject.torch_changes == {}


def leak(*_):
    torch.set_default_dtype(torch.float64)


def test_a_change_is_undone_after_an_error_and_after_a_returned_function_and_supports():
    raising, packing, asked = toy(lambda: leak() or 1 / 0), toy(lambda: leak), toy(lambda: None, supports=leak)
    with pytest.raises(ZeroDivisionError):
        raising.call()
    packing.call()()
    asked.require_support(None)
    assert [s.torch_changes for s in (raising, packing, asked)] == [{"default dtype": torch.float64}] * 3


def test_a_change_in_the_backward_pass_or_under_the_timer_is_undone(cpu):
    def hooked(*arguments):
        y = functional.conv2d(*arguments)
        y.register_hook(leak)
        return y

    probed, timed = toy(hooked, differentiable=True), toy(leak)
    assert not any(f.failure for f in ProbeRunner(probed, OPERATORS["conv"], cpu, 0).run(shapes.typical_cases))
    time_warm(timed, ConvCase(1, 1, 1, (4, 4), (3, 3)), cpu)
    assert probed.torch_changes == timed.torch_changes == {"default dtype": torch.float64}


KERNELS = """
import torch, gpuconform

torch.set_default_dtype(torch.float64)

@gpuconform.conv2d("untidy", dtypes=[torch.float32], devices=["cpu"])
def untidy(x, weight, bias, *rest):
    assert torch.empty(1).dtype == torch.float64
    torch.set_autocast_enabled("cpu", True)
    torch.set_grad_enabled(False)
    bias = None if bias is None else bias.double()
    return torch.nn.functional.conv2d(x.double(), weight.double(), bias, *rest).float()
"""


def test_a_run_names_the_subject_and_no_other_test_fails(cli, tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    keyword = "(untidy or im2col or sdpa) and (typical or derived_bound and alexnet)"
    result = cli("run", "--kernels=mine.py", "--out=out", "-k", keyword)
    tests = read_run(tmp_path / "out/results.json").tests
    assert (result.returncode, {test.verdict for test in tests}) == (0, {Verdict.CONFORMS})
    named = {test.parameters["subject"] for test in tests if any("torch changed" in f.check for f in test.findings)}
    assert named == {"untidy-fp32"} < {test.parameters["subject"] for test in tests}
    assert "conv untidy-fp32 sets default dtype = torch.float64, grad mode = False, autocast on cpu" in result.stdout
