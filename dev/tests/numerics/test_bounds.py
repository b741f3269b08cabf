"""The error model: sound arithmetic conforms, and arithmetic coarser than declared does not."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from gpuconform import Arithmetic, Fft, Winograd
from gpuconform.mutants.operators import truncated
from gpuconform.numerics.bounds import half_ulp
from gpuconform.numerics.checks import exact_answer, within_bounds
from gpuconform.numerics.winograd import matrices
from gpuconform.operators.conv2d.case import ConvCase
from gpuconform.operators.conv2d.problems import problem
from gpuconform.operators.subjects import Subject

CASE = ConvCase(2, 96, 32, (18, 18), (3, 3), padding=(1, 1))


def failures(cpu, function, dtype=torch.float32, arithmetic=None, case=CASE):
    subject = Subject("conv", "toy", function, dtype, ("cpu",), arithmetic or Arithmetic())
    findings = []
    for exact, judge in ((False, within_bounds), (True, exact_answer)):
        inputs, reference = problem(subject, case, cpu, seed=1, exact=exact)
        findings += judge(function(*inputs), reference, subject)
    return {finding.check: finding.failure for finding in findings if finding.failure}


def wide(x, weight, bias, *rest):
    return functional.conv2d(x.double(), weight.double(), None if bias is None else bias.double(), *rest)


def rounded_once(x, *rest):
    return wide(x, *rest).to(x.dtype)


def with_bits(bits):
    return lambda x, weight, *rest: rounded_once(truncated(x, bits), truncated(weight, bits), *rest)


def tiled(tile):
    def convolve(x, weight, bias, stride, padding, *rest):
        a, g, b = (torch.from_numpy(m).float() for m in matrices(tile, weight.shape[-1]))
        tiles = functional.pad(x, padding * 2).unfold(2, len(b), tile).unfold(3, len(b), tile)
        y = a @ torch.einsum("ncpqij,kcij->nkpqij", b @ tiles @ b.T, g @ weight @ g.T) @ a.T
        return y.transpose(3, 4).flatten(4).flatten(2, 3) + bias[:, None, None]

    return convolve


@pytest.mark.parametrize(
    ("function", "dtype", "arithmetic"),
    [
        (functional.conv2d, torch.float32, Arithmetic()),
        (rounded_once, torch.float32, Arithmetic()),
        (rounded_once, torch.float16, Arithmetic()),
        (rounded_once, torch.bfloat16, Arithmetic()),
        (with_bits(11), torch.float32, Arithmetic("tf32")),
        (tiled(2), torch.float32, Arithmetic(transform=Winograd(2))),
        (tiled(6), torch.float32, Arithmetic(transform=Winograd(6))),
    ],
)
def test_sound_arithmetic_conforms(cpu, function, dtype, arithmetic):
    assert failures(cpu, function, dtype, arithmetic) == {}


@pytest.mark.parametrize(
    ("function", "dtype", "arithmetic", "caught_by"),
    [
        (with_bits(11), torch.float32, Arithmetic(), "RMS bound"),
        (with_bits(17), torch.float32, Arithmetic(), "RMS bound"),
        (with_bits(11), torch.float32, Arithmetic(transform=(Winograd(4, 3), Winograd(9, 5), Fft())), "RMS bound"),
        (with_bits(8), torch.float32, Arithmetic("tf32"), "RMS bound"),
        (tiled(6), torch.float32, Arithmetic(), "RMS bound"),
    ],
)
def test_coarser_arithmetic_is_caught(cpu, function, dtype, arithmetic, caught_by):
    assert caught_by in failures(cpu, function, dtype, arithmetic)


def test_the_large_winograd_tile_conforms_only_to_its_own_bound(cpu):
    case = replace(CASE, filter_size=(5, 5), padding=(2, 2))
    assert failures(cpu, tiled(9), arithmetic=Arithmetic(transform=Winograd(9, 5)), case=case) == {}
    assert "RMS bound" in failures(cpu, tiled(9), arithmetic=Arithmetic(transform=Winograd(9, 3)), case=case)


@pytest.mark.parametrize("error", [math.nan, math.inf, -math.inf, 0.51])
@pytest.mark.parametrize("arithmetic", [Arithmetic(), Arithmetic(transform=Fft())])
def test_one_bad_output_is_caught_and_located(cpu, error, arithmetic):
    def convolve(*inputs):
        y = rounded_once(*inputs)
        y[1, 7, 17, 3] += error
        return y

    found = failures(cpu, convolve, arithmetic=arithmetic)
    for check in ("element-wise bound", "exact answer"):
        assert "[sample=1, filter=7, row=17, column=3]" in found[check]
        assert "1 of 20,736 outputs" in found[check]


@pytest.mark.parametrize(
    ("spoil", "check"),
    [
        (lambda y: None, "type"),
        (lambda y: y.double(), "dtype"),
        (lambda y: y[:1], "shape"),
        (lambda y: y.to("meta"), "device"),
    ],
)
def test_a_malformed_output_names_the_subject(cpu, spoil, check):
    assert "toy-fp32 returned" in failures(cpu, lambda *inputs: spoil(rounded_once(*inputs)))[check]


@given(st.floats(0, 60000, width=16))
def test_half_ulp_is_half_the_gap_to_the_next_number(value):
    assert half_ulp(torch.tensor(-value).double(), torch.float16) == float(np.spacing(np.float16(value))) / 2


@pytest.mark.parametrize(("tile", "taps"), [(2, 3), (4, 3), (6, 3), (2, 5), (9, 5)])
def test_winograd_matrices_compute_a_correlation(tile, taps):
    output, filter_, input_ = matrices(tile, taps)
    signal, weights = np.sin(np.arange(tile + taps - 1.0)), np.cos(np.arange(taps))
    np.testing.assert_allclose(
        output @ (filter_ @ weights * (input_ @ signal)), np.correlate(signal, weights), atol=1e-9
    )


@pytest.mark.parametrize("fields", [{"operands": "fp8"}, {"sums": "fp16"}, {"transform": "fft"}, {"bias": True}])
def test_an_unknown_declaration_is_refused_by_name(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Arithmetic(**fields)
