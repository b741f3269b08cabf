"""The tensor cores' model against recordings and exact fractions, and the verdicts of its kernel on the emulator."""

import math
import os
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import emulator
import numpy as np
import pytest
import torch

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import Inconclusive, NotApplicable
from gpuconform.device.architectures import ARCHITECTURES, architecture_named, architecture_of
from gpuconform.device.tensor_cores import FORMATS, INSTRUCTIONS, MMA_SYNC, WGMMA, instructions_on
from gpuconform.workloads.hardware import every_multiprocessor, mma_operands, mma_table, tensor_cores
from gpuconform.workloads.hardware.bit_patterns import generator
from gpuconform.workloads.hardware.cases import tensor_cases
from gpuconform.workloads.hardware.formats import BF16, FP16, FP32
from gpuconform.workloads.hardware.mma_model import Summation
from gpuconform.workloads.hardware.mma_table import MODELS, model_of
from gpuconform.workloads.hardware.tensor_cores import FLOAT_FORMATS, TensorCase, matches_the_model, problems

HOST, TWO = torch.device("cpu"), Fraction(2)
NAMED = {format_.name: format_ for format_ in FORMATS}
HOPPER = architecture_named("sm_90")
CARDS = {"A100": "sm_80", "A2": "sm_86", "Ada": "sm_89", "H100": "sm_90", "H200": "sm_90", "B200": "sm_100"}
SETS = [(card, name) for card, row in CARDS.items() for instruction, name in MODELS[row] if instruction == MMA_SYNC]


@pytest.fixture
def recording():
    """Reads what Khattak and Mikaitis recorded on real cards. docs/contributing/tests.md gives the layout."""
    if not Path(folder := os.environ.get("TENSOR_CORE_VECTORS", "unset")).is_dir():
        pytest.skip("TENSOR_CORE_VECTORS names no folder of recordings")

    def read(card, name):
        arrays = {key: bits.astype(np.int64) for key, bits in np.load(Path(folder, f"{card}-{name}.npz")).items()}
        return arrays | ({operand: arrays[operand] >> 13 for operand in "ab"} if name == "tf32" else {})

    return read


def mismatches(summation, recorded, name):
    return int(
        (summation.dot(recorded["a"], recorded["b"], recorded["c"], FLOAT_FORMATS[name]) != recorded["d32"]).sum()
    )


def mismatches_in_fp16(summation, recorded, name):
    c = FP16.encode(FP32.decode(recorded.get("c_listed", recorded["c"])))
    results = replace(summation, accumulator=FP16).dot(recorded["a"], recorded["b"], c, FLOAT_FORMATS[name])
    return int((results != recorded["d16"]).sum())


@pytest.mark.parametrize(("card", "name"), SETS)
def test_the_model_matches_every_recording(recording, card, name):
    """Hopper's fp8 sums were recorded through wgmma in fp32, and through mma.sync in fp16."""
    recorded, models = recording(card, name), MODELS[CARDS[card]]
    model = models[WGMMA if "c_listed" in recorded else MMA_SYNC, name]
    assert recorded["a"].shape == (2000, model.recorded_terms)
    assert mismatches(model.summation, recorded, name) == 0
    assert mismatches(replace(model.summation, aligned_bits=model.summation.aligned_bits - 12), recorded, name)
    if "d16" in recorded:
        assert mismatches_in_fp16(models[MMA_SYNC, name].summation, recorded, name) == 0


def test_the_model_also_fits_volta_which_the_suite_does_not_take(recording):
    recorded = recording("V100", "fp16")
    assert mismatches(Summation(4, 23), recorded, "fp16") == mismatches_in_fp16(Summation(4, 23), recorded, "fp16") == 0


def test_only_recorded_architectures_claim_recordings_and_only_hopper_a_run():
    assert {row for row, models in MODELS.items() if any(one.recorded_terms for one in models.values())} == {
        *CARDS.values()
    }
    assert {row for row, models in MODELS.items() if any(one.has_run for one in models.values())} == {"sm_90"}


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda row: row.name)
def test_the_table_has_every_format_of_every_architecture_and_no_other(architecture):
    names = [name for name in FLOAT_FORMATS if NAMED[name].exists_on(architecture)]
    assert set(MODELS[architecture.name]) == {(one, name) for one in instructions_on(architecture) for name in names}


@pytest.mark.parametrize("name", ["bf16", "e4m3", "e5m2"])
def test_formats_agree_with_torch(name):
    bits = np.arange(2 ** FLOAT_FORMATS[name].width)
    native = torch.from_numpy(bits.astype(f"int{FLOAT_FORMATS[name].width}")).view(NAMED[name].dtype).double()
    np.testing.assert_array_equal(FLOAT_FORMATS[name].decode(bits), native.numpy())


def exponent_of(value, format_):
    return max(math.frexp(value)[1] - 1, 1 - format_.bias)


@pytest.mark.parametrize(("name", "row"), [("fp16", "sm_90"), ("bf16", "sm_80"), ("tf32", "sm_90"), ("e4m3", "sm_89")])
def test_the_model_agrees_with_fractions(name, row):
    format_, summation = FLOAT_FORMATS[name], MODELS[row][MMA_SYNC, name].summation
    draw = mma_operands.Draw(generator(0, name), 1, NAMED[name].terms, format_)
    for family in {*mma_operands.FAMILIES} - {mma_operands.not_finite}:
        drawn = family(draw)
        results = FP32.decode(summation.dot(drawn.a[0, :8], drawn.b[0], drawn.c[0, 0], format_))
        a, b, c = format_.decode(drawn.a[0, :8]), format_.decode(drawn.b[0]), FP32.decode(drawn.c[0, 0])
        for x, y, total, result in zip(a, b, map(Fraction, c), results, strict=True):
            for block in np.stack([x, y], -1).reshape(-1, summation.block, 2):
                terms = [
                    (Fraction(p) * Fraction(q), exponent_of(p, format_) + exponent_of(q, format_)) for p, q in block
                ]
                terms.append((total, exponent_of(total, FP32)))
                unit = TWO ** (max((exponent for term, exponent in terms if term), default=0) - summation.aligned_bits)
                total = sum(math.trunc(term / unit) for term, _ in terms) * unit
                unit = TWO ** (exponent_of(total, FP32) - summation.result_bits)
                total = math.trunc(total / unit) * unit
            assert result == total, family.__name__


@pytest.mark.parametrize("name", FLOAT_FORMATS)
@pytest.mark.parametrize("instruction", INSTRUCTIONS)
def test_the_operands_expose_a_change_of_any_parameter(instruction, name):
    format_, summation = FLOAT_FORMATS[name], model_of(HOPPER, instruction, NAMED[name]).summation
    draw = mma_operands.Draw(generator(0, name), 48 if format_.bias == BF16.bias else 4, NAMED[name].terms, format_)
    families = [
        mma_operands.cancellation,
        mma_operands.carries,
        *[mma_operands.underflow] * (format_.bias == BF16.bias),
    ]
    drawn = [family(draw) for family in families]
    a, b, c = (np.concatenate([getattr(one, operand) for one in drawn]) for operand in "abc")
    changes = [{"block": summation.block // 2}, *({"aligned_bits": summation.aligned_bits + n} for n in (-1, 1))]
    changes += [{"result_bits": summation.result_bits - 1}]
    changes += [{"min_exponent": summation.min_exponent + n} for n in (-2, 2) if format_.bias == BF16.bias]
    expected = summation.dot(a[:, :, None], b[:, None], c, format_)
    for change in changes:
        assert (replace(summation, **change).dot(a[:, :, None], b[:, None], c, format_) != expected).any(), change


@pytest.mark.parametrize(
    ("capability", "confirmed"),
    [((7, 5), ["exact"]), ((8, 0), ["exact", "as recorded"]), ((12, 0), ["exact"]), ((13, 0), ["exact"])],
)
def test_a_card_that_has_not_run_is_held_to_the_model_only_where_that_is_known_to_be_right(capability, confirmed):
    made = list(problems(TensorCase(MMA_SYNC, NAMED["fp16"], 4), architecture_of(capability), 0))
    assert [one.family for one in made if one.is_confirmed] == confirmed
    assert len(made) == len(confirmed) + len(mma_operands.FAMILIES)


@pytest.mark.parametrize(("version", "confirmed"), [((12, 6), False), ((13, 0), True), ((14, 0), False)])
def test_fp8_through_fp16_is_confirmed_only_for_compilers_whose_code_is_known(monkeypatch, version, confirmed):
    monkeypatch.setattr(mma_table, "compiler_version", lambda: version)
    assert bool(model_of(HOPPER, MMA_SYNC, NAMED["e4m3"]).recorded_terms) == confirmed
    assert model_of(HOPPER, WGMMA, NAMED["e4m3"]).recorded_terms


def test_recorded_operands_have_one_block_and_no_subnormal():
    made = problems(TensorCase(MMA_SYNC, NAMED["fp16"], 256), architecture_named("sm_80"), 0)
    sizes = abs(FP16.decode(next(one for one in made if one.family == "as recorded").operands.a))
    assert sizes[..., :8].min() >= 2.0**-14
    assert not sizes[..., 8:].any()


def test_ids_name_the_instruction_and_the_format(h100):
    ids = [case.id for case in tensor_cases(h100, Level.SMOKE)]
    assert (len(set(ids)), ids[0], ids[-1]) == (12, "mma.sync-fp16", "wgmma-int8")


@pytest.mark.parametrize(("capability", "instruction", "name"), [((8, 6), MMA_SYNC, "e4m3"), ((10, 0), WGMMA, "fp16")])
def test_what_a_card_lacks_is_not_applicable(capability, instruction, name):
    with emulator.emulated(capability), pytest.raises(NotApplicable, match=f"has no {instruction} for {name}"):
        matches_the_model(TensorCase(instruction, NAMED[name], 4), HOST, 0)


@pytest.fixture
def emulated_verdict(monkeypatch):
    """The emulator rounds to nearest. So it is a card whose multiprocessors all contradict the model alike."""
    monkeypatch.setattr(every_multiprocessor, "BLOCKS_PER_MULTIPROCESSOR", 1)
    sound = tensor_cores.mma_source

    def run(capability, instruction, name, families, fault="0", multiprocessors=3):
        def source(*kind):
            made = sound(*kind)
            return replace(made, text=made.text.replace("compare(sums[i]", f"compare(sums[i] ^ ({fault})"))

        monkeypatch.setattr(tensor_cores, "mma_source", source)
        monkeypatch.setattr(
            tensor_cores, "problems", lambda *case: [p for p in problems(*case) if p.family in families]
        )
        with emulator.emulated(capability, multiprocessors):
            return matches_the_model(TensorCase(instruction, NAMED[name], 8 if instruction == WGMMA else 4), HOST, 0)

    return run


@pytest.mark.parametrize(
    ("capability", "instruction", "name"),
    [((9, 0), MMA_SYNC, "tf32"), ((9, 0), WGMMA, "e4m3"), ((7, 5), MMA_SYNC, "int8")],
)
def test_the_kernel_places_every_operand_and_result(emulated_verdict, capability, instruction, name):
    families = {"ordinary", "wrapping"} if name == "int8" else {"exact"}
    findings = emulated_verdict(capability, instruction, name, families, multiprocessors=1)
    assert [(one.check.partition(":")[0], one.failure) for one in findings] == [(one, None) for one in sorted(families)]


def test_a_confirmed_model_that_all_contradict_alike_gives_no_verdict(emulated_verdict):
    with pytest.raises(
        Inconclusive, match=r"(?s)of sm_90, on ordinary\. .* not to the card.* on 3 of 3 multiprocessors"
    ):
        emulated_verdict((9, 0), MMA_SYNC, "fp16", {"exact", "ordinary"})


def test_an_unconfirmed_model_needs_only_agreement(emulated_verdict):
    agreed, remark = emulated_verdict((12, 0), MMA_SYNC, "tf32", {"ordinary"})
    assert (agreed.check, agreed.failure, agreed.remark) == ("ordinary: the same bits everywhere", None, False)
    assert remark.remark


@pytest.mark.parametrize("capability", [(9, 0), (12, 0)])
def test_one_multiprocessor_that_differs_fails_whether_the_model_fits_or_not(emulated_verdict, capability):
    """Two flips of the sign would cancel in a linear digest."""
    fault = "(multiprocessor() == 1 && threadIdx.x == 200 && product < 2 && i == 0) << 31"
    exact, ordinary, *_ = emulated_verdict(capability, MMA_SYNC, "tf32", {"exact", "ordinary"}, fault)
    assert exact.failure.startswith(
        "2 of 12,288 results are wrong, on 1 of 3 multiprocessors (1)\nmultiprocessor 1, index 16"
    )
    assert ordinary.failure == "1 of 24 warps differ from the others, on 1 of 3 multiprocessors (1)"
