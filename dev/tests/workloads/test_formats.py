"""Each weight format against its own project's packer, against examples worked out by hand, and against itself."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.quantized_gemm.case import QgemmCase, random_weights
from gpuconform.workloads.checkpoint.formats import FORMATS, mlc
from gpuconform.workloads.checkpoint.formats.format import FormatError, Scheme
from gpuconform.workloads.checkpoint.formats.quantize import quantize

CPU = torch.device("cpu")


def golden_layers():
    for path in sorted((Path(__file__).parents[1] / "golden").glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for number, layer in enumerate(json.loads(file.metadata()["layers"])):
                described = (FORMATS[layer["format"]], Scheme(*layer["scheme"]))
                yield pytest.param(path, f"{number}.", *described, id=f"{path.stem}-{number}")


def drawn(scheme, n=16, k=64):
    case = QgemmCase(1, k, n, scheme.group_size, scheme.bits, scheme.zero_points, scheme.activation_order)
    return random_weights(case, torch.float16, RandomSource(0, case, CPU))


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assert_same_weights(got, expected):
    assert_same(vars(got), vars(expected))


@pytest.mark.parametrize(("path", "prefix", "format", "scheme"), list(golden_layers()))
def test_a_projects_own_tensors_are_matched_bit_for_bit(path, prefix, format, scheme):
    theirs = {name.removeprefix(prefix): t for name, t in load_file(path).items() if name.startswith(prefix)}
    weights = format.quantize(theirs.pop("dense"), scheme, theirs.pop("order", None))
    assert_same(format.pack(weights, scheme), theirs)
    assert_same_weights(format.unpack(theirs, scheme), weights)


def test_golden_tensors_cover_every_format_whose_packer_installs():
    covered = {layer.values[2].name for layer in golden_layers()}
    assert FORMATS.keys() - covered == {"faster-transformer", "mlc-q4f16_1"}


def test_faster_transformer_rounds_ties_away_from_zero_and_clips_the_positive_end():
    format, scheme = FORMATS["faster-transformer"], Scheme(4, None)
    dense = torch.tensor([[8, 2.5, -0.5], [-4, -1.25, 0.2], [0, 0, 0], [1, 1, -1]]).half()
    packed = format.pack(format.quantize(dense, scheme), scheme)
    assert packed["scales"].tolist() == [1, 0.5, 0, 0.125]
    # The rows are 7, 3, −1 and −8, −3, 0 and 0, 0, 0 and 7, 7, −8.
    assert packed["weight"].view(torch.uint8).tolist() == [[0x87, 0x70], [0xD3, 0x70], [0x0F, 0x80]]


def test_faster_transformer_stores_8_bits_as_signed_bytes():
    format, scheme = FORMATS["faster-transformer"], Scheme(8, None)
    packed = format.pack(format.quantize(torch.tensor([[128, -2.5], [-64, 0.75]]).half(), scheme), scheme)
    assert (packed["weight"].tolist(), packed["scales"].tolist()) == ([[127, -128], [-3, 2]], [1, 0.5])


def test_mlc_is_symmetric_about_7_and_pads_to_whole_groups():
    format, dense = FORMATS["mlc-q4f16_1"], torch.zeros(1, 34)
    dense[0, :5] = torch.tensor([-3.5, 3.5, 0.5, 0.25, 0.75])
    weights = format.quantize(dense, mlc.SCHEME)
    packed = format.pack(weights, mlc.SCHEME)
    assert packed["q_scale"].tolist() == [[0.5, 0]]
    # 7.5 and 8.5 both go to the even code.
    assert packed["q_weight"].tolist() == [[0x777888E0, *[0x77777777] * 3, 0x77, 0, 0, 0]]
    again = format.unpack(packed, mlc.SCHEME).dequantized(torch.float32)
    assert again[0, :34].tolist() == [-3.5, 3.5, 0.5, 0.5, 0.5, *[0] * 29]


def test_gptq_version_1_holds_zero_points_from_1_to_16():
    scheme = Scheme(4, None, zero_points=True)
    weights = replace(drawn(scheme, n=8), zeros=torch.tensor([[1.0, 2, 3, 4, 5, 6, 16, 8]]).half().T)
    packed = FORMATS["gptq-v1"].pack(weights, scheme)
    assert packed["qzeros"].tolist() == [[0x7F543210]]
    assert_same_weights(FORMATS["gptq-v1"].unpack(packed, scheme), weights)
    with pytest.raises(FormatError, match=r"cannot hold the zero point 0.*use gptq-v2"):
        FORMATS["gptq-v1"].pack(replace(weights, zeros=weights.zeros - 1), scheme)
    with pytest.raises(FormatError, match="gptq-v2 cannot hold the zero point 16"):
        FORMATS["gptq-v2"].pack(weights, scheme)


@pytest.mark.parametrize(("written", "read", "stored_as"), [(1, 2, "gptq"), (2, 1, "gptq_v2")])
def test_symmetric_gptq_of_the_other_version_is_recognized(written, read, stored_as):
    scheme = Scheme(4, 32)
    with pytest.raises(FormatError, match=f"stored as checkpoint_format {stored_as} has it"):
        FORMATS[f"gptq-v{read}"].unpack(FORMATS[f"gptq-v{written}"].pack(drawn(scheme), scheme), scheme)


@pytest.mark.parametrize(
    ("name", "scheme", "n", "k"),
    [
        ("faster-transformer", Scheme(4, None), 2, 1),
        ("faster-transformer", Scheme(8, None), 1, 37),
        ("gptq-v1", Scheme(8, 32, activation_order=True), 1, 100),
        ("gptq-v2", Scheme(4, 32, True, True), 13, 72),
        ("gptq-v2", Scheme(8, 128, True), 5, 4),
        ("awq", Scheme(4, None, True), 8, 3),
        ("compressed-tensors", Scheme(4, 32, True, True), 9, 77),
        ("compressed-tensors", Scheme(8, None, True), 1, 1),
    ],
    ids=str,
)
def test_ragged_weights_come_back_as_they_were(name, scheme, n, k):
    weights = drawn(scheme, n, k)
    assert_same_weights(FORMATS[name].unpack(FORMATS[name].pack(weights, scheme), scheme), weights)


@pytest.mark.parametrize(
    ("name", "scheme", "n", "k", "cause"),
    [
        ("faster-transformer", Scheme(4, 32), 16, 64, "needs one scale a row"),
        ("faster-transformer", Scheme(4, None), 3, 64, "needs an even N"),
        ("mlc-q4f16_1", Scheme(4, 64, True), 16, 64, "needs groups of 32"),
        ("mlc-q4f16_1", mlc.SCHEME, 16, 64, "cannot hold the zero point"),
        ("gptq-v2", Scheme(4, 32), 16, 60, "needs K in multiples of 8"),
        ("awq", Scheme(8, 32, True), 16, 64, "takes 4 bits, not 8"),
        ("awq", Scheme(4, 32, True), 16, 40, "needs whole groups"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(name, scheme, n, k, cause):
    with pytest.raises(FormatError, match=cause):
        FORMATS[name].pack(drawn(scheme, n, k), scheme)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, None), (8, 64), (8, 1000)])
def test_rounding_to_nearest_misses_by_half_a_scale_at_most(bits, group_size, zero_points, dtype):
    dense = RandomSource(0, "dense", CPU).normal((6, 100), torch.float64)
    dense[0], dense[1], dense[2] = 0, dense[1].abs(), dense[2] * 1e-8
    weights = quantize(dense, bits, group_size, dtype, zero_points)
    half_scales = weights.scales.double()[:, weights.group_index] / 2
    assert ((weights.dequantized(torch.float64) - dense).abs() <= half_scales).all()
    assert_same(weights.zeros, weights.zeros.round().clamp(0, 2**bits - 1))
    assert int(weights.codes[3:].max()) - int(weights.codes[3:].min()) >= 2**bits * 7 // 8


@pytest.mark.parametrize(
    ("dense", "group_size", "cause"),
    [
        (torch.ones(4), 2, "must be a matrix"),
        (torch.ones(4, 4), 0, "group_size must be positive"),
        (torch.full((4, 4), torch.nan), 2, "NaN or infinity"),
        (torch.full((4, 4), 1e9), 2, "too large for scales"),
    ],
)
def test_what_cannot_be_quantized_is_refused(dense, group_size, cause):
    with pytest.raises(ValueError, match=cause):
        quantize(dense, 4, group_size, torch.float16)
