"""The decoder and its checks: injected faults fail, the reference is transformers' model, and bad input is named."""

from dataclasses import replace

import pytest
import torch
import transformers

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import NotApplicable
from gpuconform.kernels.decode import network, norm
from gpuconform.kernels.decode.decoder import Decoder
from gpuconform.kernels.decode.network import PackedNetwork
from gpuconform.kernels.decode.switches import SWITCHES, Switches
from gpuconform.numerics.reference import WrongReference
from gpuconform.operators.quantized_gemm.models import MODELS
from gpuconform.workloads.checkpoint.formats.quantize import quantize
from gpuconform.workloads.decode import cases, judgement, memory, reference
from gpuconform.workloads.decode.judgement import Generation, check_logits, same_bits
from gpuconform.workloads.decode.pretrained import from_transformers
from gpuconform.workloads.decode.random_model import random_parameters, random_prompt

CPU = torch.device("cpu")
VICUNA = MODELS["vicuna7b"].shrunken()
PROMPT = random_prompt(VICUNA, 2, 12, seed=0)
FAMILIES = {"vicuna7b": "llama", "dolly12b": "gpt_neox", "gptj6b": "gptj", "gpt2xl": "gpt2"}
RMS, LARGEST = "RMS error of the logits", "largest error of a logit"


@pytest.fixture(scope="module")
def parameters():
    return random_parameters(VICUNA, CPU, seed=0)


@pytest.fixture(scope="module")
def packed(parameters):
    return PackedNetwork(parameters)


@pytest.fixture(scope="module")
def sound(packed):
    return generated(Decoder(packed, 2, 16))


def generated(decoder, after_prompt=lambda decoder: None):
    first = decoder.start(PROMPT)
    after_prompt(decoder)
    logits = torch.stack([first, *(decoder.step() for _ in range(3))], dim=1)
    return Generation(decoder.tokens, logits)


def failures(generation, parameters):
    return {f.check: f.failure for f in check_logits(generation, parameters) if f.failure}


def tiny_from_transformers(model, family):
    """Only sizes come from `model`, so its architecture meets the family's defaults. Weights are exact in 4 bits."""
    sizes = {"num_hidden_layers": model.layers, "hidden_size": model.hidden, "num_attention_heads": model.heads}
    sizes["n_inner" if family in ("gptj", "gpt2") else "intermediate_size"] = model.intermediate
    config = transformers.AutoConfig.for_model(family, vocab_size=model.vocabulary, **sizes)
    source = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in source.named_parameters():
        steps = torch.randint(-7, 8, parameter.shape, generator=generator)
        parameter.copy_(steps / 64 + (parameter.dim() == 1 and name.endswith("weight")))
    return source


def lossless_quantizer(name, dense):
    weights = quantize(dense, 4, None, torch.float16)
    assert torch.equal(weights.dequantized(torch.float32), dense)
    return weights


@pytest.mark.parametrize("name", FAMILIES)
def test_the_reference_is_the_model_of_transformers(name):
    model = MODELS[name].shrunken()
    source = tiny_from_transformers(model, FAMILIES[name])
    ours = reference.plain_logits(from_transformers(source, model, lossless_quantizer), PROMPT, 12, torch.float64)
    # transformers keeps angles, and some norms and scores, in fp32. The two kinds of GELU differ by more than this.
    torch.testing.assert_close(ours, source.double()(PROMPT).logits, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": 3}, "does not describe a llama with 2 layers"),
        ({"activation": "gelu"}, "does not describe a llama"),
        ({"vocabulary": 300}, r"\(256, 300\) for head"),
    ],
)
def test_a_wrong_description_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        from_transformers(tiny_from_transformers(VICUNA, "llama"), replace(VICUNA, **change), lossless_quantizer)


@pytest.mark.parametrize(("bits", "group_size"), [(4, 128), (8, None), (4, 32)])
def test_a_sound_decoder_conforms_and_its_activations_are_alive(bits, group_size):
    parameters = random_parameters(VICUNA, CPU, 1, bits, group_size)
    generation = generated(Decoder(PackedNetwork(parameters), 2, 16))
    assert not failures(generation, parameters)
    assert 0.7 < generation.logits.std() < 1.5


def rotary_off_by_one(decoder):
    decoder._rotary = replace(decoder._rotary, cos_sin=decoder._rotary.cos_sin.roll(1, 0))


def stale_entry(decoder):
    decoder.caches[1][:, 1, 0, 7] = decoder.caches[1][:, 1, 0, 6]


def sequences_swapped(decoder):
    decoder.caches[0].copy_(decoder.caches[0].flip(1))


def cache_in_fp8(decoder):
    for cache in decoder.caches:
        cache.copy_(cache.to(torch.float8_e4m3fn))


@pytest.mark.parametrize("fault", [rotary_off_by_one, stale_entry, sequences_swapped, cache_in_fp8])
def test_a_fault_in_the_steps_fails(fault, packed, parameters):
    assert RMS in failures(generated(Decoder(packed, 2, 16), fault), parameters)


@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize("name", FAMILIES)
def test_every_architecture_conforms_whatever_the_seed(name, seed, cpu):
    assert not failures(*cases.generate(cases.DecodeCase(MODELS[name].shrunken(), 1, 12, 3), cpu, seed))


def test_norms_that_round_to_bf16_fail_the_rms_limit_first(packed, parameters, monkeypatch):
    monkeypatch.setattr(norm, "on_cpu", lambda *arguments, sound=norm.on_cpu: sound(*arguments).bfloat16().half())
    findings = {finding.check: finding for finding in check_logits(generated(Decoder(packed, 2, 16)), parameters)}
    assert findings[RMS].failure
    assert findings[RMS].share > findings[LARGEST].share


def test_only_the_limit_on_the_largest_error_catches_one_flipped_bit_of_a_weight():
    """With a real vocabulary, the few logits that one weight of the head spoils hardly move the RMS error."""
    parameters = random_parameters(replace(VICUNA, vocabulary=8192), CPU, seed=0)
    codes = parameters.head.weights.codes.clone()
    codes[77, 5] ^= 4
    head = replace(parameters.head, weights=replace(parameters.head.weights, codes=codes))
    found = failures(generated(Decoder(PackedNetwork(replace(parameters, head=head)), 2, 16)), parameters)
    assert list(found) == [LARGEST]
    assert "token=77]" in found[LARGEST]


@pytest.mark.parametrize("wrong", [-torch.inf, torch.nan, -3.5])
def test_one_bad_logit_fails_and_is_located(wrong, sound, parameters):
    logits = sound.logits.clone()
    logits[1, 2, 5] = wrong
    failure = failures(replace(sound, logits=logits), parameters)[LARGEST]
    assert "[sequence=1, generated=2, token=5]" in failure
    assert "1 of 2 sequences have bad logits, from generated token 2 on" in failure


def test_logits_of_another_dtype_fail(sound, parameters):
    assert list(failures(replace(sound, logits=sound.logits.float()), parameters)) == ["form"]


def test_a_wrong_pick_fails(sound, parameters):
    tokens = sound.tokens.clone()
    tokens[0, -1] ^= 1
    assert list(failures(replace(sound, tokens=tokens), parameters)) == ["greedy pick"]


def test_broken_fp16_in_torch_does_not_widen_the_bound(sound, parameters, monkeypatch):
    def broken(parameters, tokens, last, dtype):
        return reference.plain_logits(parameters, tokens, last, dtype) * (1.1 if dtype == torch.float16 else 1)

    monkeypatch.setattr(judgement, "plain_logits", broken)
    assert list(failures(sound, parameters)) == ["plain torch"]


def with_one_logit_changed(dtype, change):
    def logits(parameters, tokens, last, its_dtype):
        found = reference.plain_logits(parameters, tokens, last, its_dtype)
        found[0, 0, 0] += change if its_dtype == dtype else 0
        return found

    return logits


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_torch_result_that_is_not_finite_passes_nothing(bad, sound, parameters, monkeypatch):
    monkeypatch.setattr(judgement, "plain_logits", with_one_logit_changed(torch.float16, bad))
    assert list(failures(sound, parameters)) == ["plain torch"]
    monkeypatch.setattr(judgement, "plain_logits", with_one_logit_changed(torch.float64, bad))
    with pytest.raises(WrongReference, match="not finite in 1 of"):
        failures(sound, parameters)


def test_one_wild_logit_of_plain_torch_excuses_none_of_the_decoder(sound, parameters, monkeypatch):
    monkeypatch.setattr(judgement, "plain_logits", with_one_logit_changed(torch.float16, 0.2))
    logits = sound.logits.clone()
    logits[1, 2, 5] -= 0.4
    assert LARGEST in failures(replace(sound, logits=logits), parameters)


@pytest.mark.parametrize("error", [torch.nan, torch.inf, 1e-7])
@pytest.mark.parametrize("step", ["_norm", "_attention", "_activation"])
def test_the_audit_sees_a_wrong_float64_step(step, error, parameters, monkeypatch):
    monkeypatch.setattr(reference, "_is_audited", lambda x: True)
    reference.plain_logits(parameters, PROMPT, 1, torch.float64)
    right = getattr(reference, step)
    # The CPU repeats only the last sequence, so this goes wrong only on the device.
    monkeypatch.setattr(reference, step, lambda x, *rest: right(x, *rest) + (error if len(x) > 1 else 0))
    with pytest.raises(WrongReference, match="of its largest"):
        reference.plain_logits(parameters, PROMPT, 1, torch.float64)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_replayed_and_eager_logits_do_not_agree_on_what_is_not_finite(bad, sound):
    spoiled = replace(sound, logits=sound.logits.index_fill(2, torch.tensor(7), bad))
    assert "not finite" in same_bits(spoiled, spoiled).failure


def test_the_audit_sees_a_wrong_float64_product():
    head = random_parameters(MODELS["gptj6b"].shrunken(), CPU, 0).head
    x = torch.randn(5, 512, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    y = x @ head.weights.dequantized(torch.float64).T + head.bias
    reference.audit(x, head, y)
    with pytest.raises(WrongReference, match="differs from the CPU's"):
        reference.audit(x, head, y.float().double())


def test_one_changed_bit_fails_the_replay(sound):
    logits = sound.logits.clone()
    logits.view(torch.int16)[0, 3, 9] ^= 1
    assert same_bits(sound, sound).failure is None
    assert "generated token 3" in same_bits(replace(sound, logits=logits), sound).failure


def test_a_decoder_that_keeps_each_steps_logits_fails_the_memory_check(cpu, monkeypatch):
    def step(decoder, sound=Decoder.step):
        kept.append(sound(decoder))
        return kept[-1]

    kept = []
    monkeypatch.setattr(Decoder, "step", step)
    findings = memory.holds_only_its_state(cases.DecodeCase(VICUNA, 2, 4, 4), cpu)
    assert [bool(finding.failure) for finding in findings] == [False, True]


def test_a_decoder_forgets_its_last_prompt(packed, sound):
    decoder = Decoder(packed, 2, 16)
    decoder.generate(random_prompt(VICUNA, 2, 14, seed=1), 2)
    assert torch.equal(decoder.generate(PROMPT, 4), sound.logits)


def test_the_logits_of_every_position_conform(packed, parameters):
    decoder = Decoder(packed, 2, 13)
    logits = decoder.start(PROMPT, every_position=True)
    assert not {RMS, LARGEST} & set(failures(Generation(decoder.tokens, logits), parameters))
    assert torch.equal(decoder.tokens[:, -1], logits[:, -1].argmax(1))


@pytest.mark.parametrize(
    ("off", "added", "removed"),
    [
        ("combined", {"q", "k", "v", "gate", "up"}, {"qkv", "gate_up"}),
        ("direct-cache", {"transpose"}, set()),
        ("fused-attention", {"split", "rotary", "cache update"}, set()),
    ],
)
def test_a_switch_changes_the_launches_of_a_step(off, added, removed, packed):
    def launches(switches):
        decoder = Decoder(packed, 2, 14, switches)
        decoder.start(PROMPT)
        return {name: len(calls) for name, calls in decoder.step_in_parts().items()}

    each_layer = dict.fromkeys(("qkv", "attention", "out", "gate_up", "activation", "down"), 2)
    usual = each_layer | {"embed": 1, "norm": 5, "head": 1, "pick": 1}
    assert launches(Switches()) == usual
    kept = {name: count for name, count in usual.items() if name not in removed}
    assert launches(Switches.without(off)) == kept | dict.fromkeys(added, 2)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (PROMPT[:1], r"int64 prompt \[2, length\], got torch.int64 \[1, 12\]"),
        (PROMPT.float(), "got torch.float32"),
        (PROMPT[:, :0], "1 to 12 tokens, not 0"),
        (PROMPT.repeat(1, 2), "1 to 12 tokens, not 24"),
        (PROMPT + 256, "outside the vocabulary, 0 to 255"),
        (PROMPT - 256, "outside the vocabulary"),
    ],
)
def test_a_bad_prompt_is_refused(prompt, message, packed):
    with pytest.raises(ValueError, match=message):
        Decoder(packed, 2, 13).start(prompt)


def test_steps_need_a_prompt_and_room(packed):
    decoder = Decoder(packed, 2, 13)
    with pytest.raises(ValueError, match="call start"):
        decoder.step()
    with pytest.raises(ValueError, match="room for 13 tokens"):
        decoder.generate(PROMPT, 2)
    with pytest.raises(ValueError, match="2 to 2048 tokens, not 2049"):
        Decoder(packed, 1, 2049)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"heads": 8}, "not 32"), ({"intermediate": 100}, "multiple of 8"), ({"rotary": 130}, "within a head")],
)
def test_sizes_that_the_kernels_cannot_take_are_refused(change, message, parameters):
    with pytest.raises(ValueError, match=message):
        PackedNetwork(replace(parameters, model=replace(VICUNA, **change)))


def test_a_model_that_does_not_fit_is_not_applicable(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (6 * 2**30, 8 * 2**30))
    small, large = MODELS["vicuna7b"], MODELS["vicuna13b"]
    network.require_room(small, network.needed_bytes(small, 4, 128, 256), torch.device("cuda"))
    with pytest.raises(NotApplicable, match=r"Vicuna 13B does not fit: it needs about 8\.\d GiB, and 6\.0 GiB"):
        network.require_room(large, network.needed_bytes(large, 4, 128, 256), torch.device("cuda"))


def test_each_level_takes_its_cases(h100):
    sources = (cases.checked_cases, cases.replayed_cases, cases.full_cases)
    assert not any(source(h100, Level.SMOKE) for source in sources)
    standard = cases.checked_cases(h100, Level.STANDARD)
    assert len({case.id for case in standard}) == len(standard)
    assert {case.model.id for case in standard} == set(MODELS)
    assert {(name,) for name in SWITCHES} <= {case.switches.off for case in standard}
    assert not cases.full_cases(h100, Level.STANDARD)
    assert {case.model for case in cases.full_cases(h100, Level.DEEP)} == set(MODELS.values())
