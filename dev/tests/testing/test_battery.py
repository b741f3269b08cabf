"""`battery` under plain pytest, and that it holds the same probes as the suite."""

import inspect
import re
import runpy

import pytest
import torch

import gpuconform
from gpuconform.operators.subjects import only
from gpuconform.probes.catalogue import PROBES

TESTS = """
import torch, gpuconform
from torch.nn import functional as F

torch.set_default_dtype(torch.bfloat16)
torch.set_grad_enabled(False)

@gpuconform.operator(x="rows width", weight="width")
def scale(x, weight):
    return x * weight

ON = dict(dtypes=[torch.float32], devices=["cpu"])

@scale.subject("sound", **ON, differentiable=True)
def sound(x, weight):
    assert torch.empty(0).dtype == torch.bfloat16
    return weight * x

@scale.subject("shape", **ON, cases={"model": dict(rows=3, width=1234)})
def wrong_at_one_shape(x, weight):
    return x * weight + (x.shape[1] == 1234)

@scale.subject("raises", **ON)
def raises(x, weight):
    marker = "the subject's frame"
    return F.layer_norm(x, (x.shape[1] + 1,))

@scale.subject("declines", **ON, supports=lambda case: "too hard")
def declines(x, weight): ...

@scale.subject("gpu", dtypes=[torch.float32], devices=["cuda"])
def gpu(x, weight): ...

test_scale = gpuconform.battery(scale, sound, level="smoke", reproducers=REPRODUCERS)
"""


def test_under_xdist_only_the_sound_tests_pass(python, tmp_path):
    (tmp_path / "test_mine.py").write_text(TESTS.replace("REPRODUCERS", "'scripts'"))
    printed = python("-m", "pytest", "-n2", "-rA").stdout
    assert dict(found[::-1] for found in re.findall(r"^([A-Z]+) test_mine.py::test_scale\[(.*?)\]", printed, re.M)) == {
        "cpu-scale-sound-fp32-typical_cases": "PASSED",
        "cpu-scale-shape-fp32-typical_cases": "PASSED",
        "cpu-scale-shape-fp32-model": "FAILED",
        "cpu-scale-raises-fp32-typical_cases": "FAILED",
        "cpu-scale-declines-fp32-typical_cases": "FAILED",
        "cuda-scale-gpu-fp32-typical_cases": "FAILED",
    }
    assert re.search(r'Traceback \(most recent call last\):\n  File ".*test_mine.py", line \d+, in raises', printed)
    assert "probes/runner.py" not in printed
    assert len(set(re.findall(r"Reproducer: python (\S+)", printed))) == len(list(tmp_path.glob("scripts/*"))) == 2


@pytest.mark.parametrize(
    "command",
    [
        ["pytest", "-k", "raises or model"],
        ["gpuconform", "run", "--kernels=test_mine.py", "-k", "raises or (own and model)"],
    ],
    ids=["battery", "run"],
)
def test_the_debugger_stops_in_the_subject_or_beside_its_output(python, command, tmp_path):
    (tmp_path / "test_mine.py").write_text(TESTS.replace("REPRODUCERS", "None"))
    at_each_stop = (
        'p marker, x.dtype\np ("off by", round(float((output - reference).mean())), operands["x"].shape)\nc\n'
    )
    arguments = ["-m", *command, "--pdb", *(["--level=smoke", "--device=cpu"] * ("run" in command))]
    printed = python(*arguments, input=at_each_stop * 3).stdout
    assert """("the subject's frame", torch.float32)""" in printed
    assert "('off by', 1, torch.Size([3, 1234]))" in printed
    assert "To write this failure out as a standalone script" in printed


def test_the_suite_has_one_test_for_each_probe_of_the_catalogue(root, monkeypatch):
    """Each test must also run the probe whose subjects it is given."""
    # The suite's markers are not registered here.
    monkeypatch.setattr(pytest.mark, "_config", None)
    tests = [one for name, one in runpy.run_path(root / "tests/test_probes.py").items() if name.startswith("test_")]
    ran = []
    for test in tests:
        fixtures = {"check_probe": ran.append} | {probe.name: probe.run for probe in PROBES.values()}
        test(*(fixtures[name] for name in inspect.signature(test).parameters))
        (over,) = (mark for mark in test.pytestmark if mark.name == "over")
        assert over.kwargs == {"subject": PROBES[ran[-1]].subjects}
    assert ran == list(PROBES)


def test_what_cannot_be_a_battery_is_refused():
    def define():
        operator = gpuconform.operator(x="n")(lambda x: -x)
        return operator.subject("mine", dtypes=[torch.float32], devices=["cpu"])(lambda x: -x)

    with only([]):
        with pytest.raises(ValueError, match=r"two operators are named lambda.* both have a subject mine-fp32"):
            gpuconform.battery(define(), define())
        with pytest.raises(ValueError, match="registered as a subject"):
            gpuconform.battery(torch.neg)
        with pytest.raises(ValueError, match="choose from smoke"):
            gpuconform.battery(define(), level="all")
