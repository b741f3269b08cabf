"""Quantized weights, generation, fine-tuning and sharding, against published sizes and real runs on the CPU."""

import json
from contextlib import ExitStack
from dataclasses import astuple, replace

import pytest
import torch
from torch._C._profiler import _EventType

from gpuconform.workloads.vram.job import Lora
from gpuconform.workloads.vram.loading import meta_model
from gpuconform.workloads.vram.measurement import measure
from gpuconform.workloads.vram.prediction import capacity, loops
from gpuconform.workloads.vram.prediction.allocator import CachingAllocator
from gpuconform.workloads.vram.prediction.predict import Role, fits, predict
from gpuconform.workloads.vram.prediction.target_gpu import H100
from gpuconform.workloads.vram.prediction.trace import Allocation
from gpuconform.workloads.vram.program import JobProgram
from gpuconform.workloads.vram.techniques import generation
from gpuconform.workloads.vram.techniques.formats import Matrix, Part, format_of
from gpuconform.workloads.vram.techniques.generation import CachedLayers
from gpuconform.workloads.vram.validation import judgement
from gpuconform.workloads.vram.validation.judgement import MemoryPair
from gpuconform.workloads.vram.validation.technique_jobs import job_with, sized, technique_jobs

MIB = 2**20
CPU = torch.device("cpu")
TINY = sized("llama", 64, 4, 2, 128, 384)
WINDOWED = TINY | {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 16}
WINDOWED |= {"layer_types": ["sliding_attention", "full_attention"]}
LATENT = sized("deepseek_v3", 64, 4, 4, 128, 384, first_k_dense_replace=2, q_lora_rank=None, kv_lora_rank=32)
HYBRID = TINY | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
EXPERTS = sized("qwen3_moe", 64, 4, 2, 128, 384, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
LLAMA_8B = sized("llama", 4096, 32, 8, 14_336, 128_256, num_hidden_layers=32)
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
AWQ, GPTQ, FP8 = {"quant_method": "awq"}, {"quant_method": "gptq", "bits": 4}, {"quant_method": "fp8"}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}
DOWN = Matrix(("model.layers.3.mlp.down_proj",), Part.LINEAR, 256, 512, 2)


def job(settings, row="bf16 none 2 24", **techniques):
    return job_with("model", settings, row, **techniques)


def compressed(layout, weights, inputs=None, **more):
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": scheme}} | more


def stored_bytes(job):
    with ExitStack() as resources:
        model = meta_model(job, CPU, resources)
    saved = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
    return sum(tensor.nbytes for tensor in saved.values())


def held(prediction, phase):
    return prediction.by_role(prediction.phases[phase].held)


def profiled(job):
    """Runs the job, and returns what the CPU's allocator really held at the end of each phase."""
    program = JobProgram(job, CPU)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        for phase in program.phases():
            with torch.profiler.record_function(f"end of {phase}"):
                pass
    events, pending = [], list(profile.profiler.kineto_results.experimental_event_tree())
    while pending:
        events.append(pending.pop())
        pending += events[-1].children
    total, ends = 0, {}
    for event in sorted(events, key=lambda event: event.start_time_ns):
        total += event.extra_fields.alloc_size if event.tag == _EventType.Allocation else 0
        if event.name.startswith("end of "):
            ends[event.name.removeprefix("end of ")] = total
    return ends


@pytest.mark.parametrize(
    ("settings", "quantization", "size_bytes"),
    [
        (LLAMA_8B, "awq", 6_979_321_856 * (4 * 128 + 20) // 1024 + 2 * (2 * 128_256 + 65) * 4096),
        (GPT_OSS_20B, "mxfp4", 13_761_264_768),
    ],
)
def test_a_quantized_model_has_the_bytes_of_its_checkpoint(settings, quantization, size_bytes):
    """Llama's has 4 bits a weight, and 20 more for each 128. That of gpt-oss is the total in its published index."""
    assert stored_bytes(job(settings, attention="eager", quantization=quantization)) == size_bytes


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (AWQ, 65_536 + 512 + 2048),
        (AWQ | {"w_bit": 4, "q_group_size": 64}, 65_536 + 1024 + 4096),
        (AWQ | {"modules_to_not_convert": ["down", "layers.31"]}, 65_536 + 512 + 2048),
        (AWQ | {"modules_to_not_convert": ["model.layers.3."]}, None),
        (GPTQ, 65_536 + 512 + 2048 + 2048),
        (GPTQ | {"bits": 3, "group_size": -1}, 49_152 + 96 + 512 + 2048),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, 131_072 + 1024 + 2048 + 2048),
        (GPTQ | {"dynamic": {r"-:.*\.3\..*": {}}}, None),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"]]}, None),
        (FP8 | {"weight_block_size": [128, 128]}, 131_072 + 32),
        (FP8 | {"activation_scheme": "static"}, 131_072 + 8),
        (FP8 | {"ignored_layers": ["model.layers.*.mlp"]}, None),
        ({"quant_method": "fbgemm_fp8"}, 131_072 + 1024),
        ({"quant_method": "mxfp4"}, None),
        (BNB, 65_536 + 8192 + 64),
        (BNB | {"bnb_4bit_use_double_quant": True}, 65_536 + 2048 + 64 + 32 + 1024 + 4),
        ({"load_in_8bit": True}, 131_072 + 1024),
        (compressed("pack-quantized", {"num_bits": 4, "group_size": 128}), 65_536 + 2048 + 16),
        (compressed("pack-quantized", {"num_bits": 4, "group_size": 128, "symmetric": False}), 68_112),
        (compressed("float-quantized", {"strategy": "channel"}, {"dynamic": True}), 131_072 + 512),
        (compressed("int-quantized", {"strategy": "tensor"}, {}), 131_072 + 4),
        (compressed("nvfp4-pack-quantized", {"num_bits": 4, "group_size": 16, "strategy": "tensor_group"}), 73_732),
        (compressed("mxfp4-pack-quantized", {"num_bits": 4, "group_size": 32}), 65_536 + 4096),
        (compressed("int-quantized", {}, ignore=["re:.*down_proj$"]), None),
    ],
)
def test_a_format_counts_its_codes_and_scales_or_leaves_the_layer(config, expected):
    stored = format_of(config).stored(DOWN)
    assert (stored and sum(stored.values())) == expected


def test_the_head_is_quantized_only_if_asked_for_and_not_tied():
    plain, asked = (replace(job(TINY), quantization=json.dumps(GPTQ | {"lm_head": head})) for head in (False, True))
    assert stored_bytes(plain) - stored_bytes(asked) == 384 * 64 * 2 - (384 * 32 + 192 + 768 + 256)
    tied = json.dumps(TINY | {"tie_word_embeddings": True})
    assert stored_bytes(replace(plain, config=tied)) == stored_bytes(replace(asked, config=tied))


def test_experts_of_4_bits_are_counted_in_an_fp8_model():
    fp8, fp4 = (stored_bytes(job(EXPERTS | more, quantization="fp8")) for more in ({}, {"expert_dtype": "fp4"}))
    assert fp8 - fp4 == 2 * 4 * 3 * (64 * 32 + 4 - 64 * 17)


def test_each_technique_is_predicted_to_the_byte_on_the_cpu(cpu):
    for one in technique_jobs(cpu):
        pair = MemoryPair(measure(one, cpu), predict(one, None), exact=True)
        assert not judgement.boundaries_as_predicted(pair).failure, one.id
        assert not judgement.peak_as_predicted(pair).failure, one.id


@pytest.mark.parametrize(
    ("settings", "length"), [(WINDOWED, 8), (WINDOWED, 24), (HYBRID, 8)], ids=["into a window", "past it", "hybrid"]
)
def test_leaving_out_most_new_tokens_changes_no_figure(cpu, settings, length):
    one = job(settings, f"fp32 none 2 {length}", new_tokens=22)
    pair = MemoryPair(measure(one, cpu), predict(one, None), exact=True)
    assert not judgement.boundaries_as_predicted(pair).failure
    assert not judgement.peak_as_predicted(pair).failure


def test_a_cache_of_another_kind_is_grown_in_one_pass_that_leaves_no_peak(monkeypatch):
    one = job(TINY, "bf16 none 2 8", new_tokens=100)
    plain = predict(one, H100)
    monkeypatch.setattr(generation, "PLAIN_LAYERS", ())
    other = predict(one, H100)
    assert (other.peak.requested_bytes, other.cache) == (plain.peak.requested_bytes, plain.cache)
    assert held(other, "decode") == held(plain, "decode")


def test_generation_makes_the_cache_and_the_tokens_of_transformers_own():
    program = JobProgram(job(WINDOWED, "fp32 none 2 24", new_tokens=4), CPU)
    calls = []
    program.model.register_forward_hook(lambda _, __, out: calls.append(out.logits))
    list(program.phases())
    program.model.generation_config.eos_token_id = None
    program.model.generate(program.tokens, max_new_tokens=4, do_sample=False)
    assert len(calls) == 8
    torch.testing.assert_close(calls[:4], calls[4:])


@pytest.mark.parametrize(
    ("settings", "groups", "state_bytes"),
    [
        (WINDOWED, [(1, 128, "bfloat16", 16, False), (1, 128, "bfloat16", None, False)], 0),
        (LATENT, [(2, 2 * 2 * (32 + 64), "bfloat16", None, True)], 0),
        (HYBRID, [(1, 256, "bfloat16", None, False)], 768 * 4 * 2 + 2 * 128 * 128 * 4),
    ],
    ids=["window", "latent", "hybrid"],
)
def test_the_cache_has_a_row_of_its_own_and_no_logits_are_kept(settings, groups, state_bytes):
    prediction = predict(job(settings, new_tokens=41), H100)
    assert prediction.cache.groups == tuple(CachedLayers(*group) for group in groups)
    assert prediction.cache.state_bytes == state_bytes
    assert held(prediction, "decode")[Role.CACHE] == 2 * prediction.cache.sequence_bytes(64)
    assert Role.OUTPUTS not in prediction.roles.values()
    assert not [one for one in prediction.roles if one.shape == (2, 24, 384)]


def test_one_pass_keeps_the_logits_apart_from_the_cache():
    sizes = held(predict(job(TINY), H100), "forward")
    assert (sizes[Role.OUTPUTS], sizes[Role.CACHE]) == (2 * 24 * 384 * 2, 2 * 24 * 256)


@pytest.mark.parametrize(
    ("row", "techniques"), [("none", {"new_tokens": 1}), ("sgd", {}), ("sgd", {"checkpointing": True})], ids=str
)
def test_cutting_a_loop_over_chunks_short_changes_no_figure(row, techniques, monkeypatch):
    one = job(HYBRID, f"bf16 {row} 1 560", **techniques)
    shortened = predict(one, H100, one_step=True)
    monkeypatch.setattr(loops, "FIRST_TURNS", 100)
    whole = predict(one, H100, one_step=True)
    assert len(shortened.events) < len(whole.events)
    for name, phase in whole.phases.items():
        assert astuple(replace(shortened.phases[name], held=()))[1:3] == (phase.requested_bytes, phase.peak_bytes)


def test_checkpointing_keeps_each_layers_input_and_charges_nothing_to_a_stale_module():
    prediction = predict(job(TINY, "bf16 sgd 2 24", checkpointing=True), H100)
    in_layers = [
        one.shape for one in prediction.phases["forward 2"].held if "layers" in one.module or "embed" in one.module
    ]
    assert in_layers == [(2, 24, 64)] * 2
    assert {one.module for one in prediction.roles if "embedding_dense_backward" in one.operation} == {""}


def test_lora_and_8_bit_adam_keep_what_their_formulas_say():
    prediction = predict(job(TINY, "bf16 adamw-8bit 2 24", lora=Lora(64, ("q_proj", "v_proj"))), H100)
    sizes, large, small = held(prediction, "backward 2"), 2 * 3 * 64 * 64, 2 * 64 * 32
    assert sizes[Role.GRADIENTS] == 4 * (large + small)
    assert sizes[Role.STATE] == 2 * (large + 4 * large // 256 + 4 * small + 1024)


@pytest.mark.parametrize(
    "techniques", [{}, {"lora": Lora(4), "quantization": "nf4", "tensor_parallel": 2}], ids=["full", "qlora"]
)
def test_a_rank_of_fsdp_holds_what_the_cpus_allocator_does(techniques):
    one = job(TINY, "mixed-bf16 momentum 2 24", attention="eager", fsdp=4, **techniques)
    prediction = predict(one, None)
    ends = {name: phase.requested_bytes for name, phase in prediction.phases.items()}
    assert ends == pytest.approx(profiled(one), abs=128), "autograd also keeps Python's numbers, on the host"
    assert held(prediction, "forward 2")[Role.GATHERED]
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    "one",
    [job(TINY, "mixed-fp16 adamw 2 24"), job(TINY, "bf16 momentum 2 24", fsdp=2, checkpointing=True)],
    ids=["amp", "fsdp"],
)
def test_a_second_step_that_is_copied_from_the_first_has_the_real_ones_figures(one):
    copied, real = (predict(one, H100, one_step).phases.values() for one_step in (True, False))
    assert [astuple(replace(phase, held=())) for phase in copied] == [
        astuple(replace(phase, held=())) for phase in real
    ]


def test_a_stream_reuses_only_its_own_blocks():
    allocator = CachingAllocator()
    for stream in (0, 1, 0):
        allocator.allocate(block := Allocation(30 * MIB, "empty", stream=stream))
        allocator.release(block)
    assert allocator.reserved_bytes == 60 * MIB
    assert len({one.stream for one in predict(job(TINY, "bf16 sgd 1 8", fsdp=2), H100).roles}) == 3


@pytest.mark.parametrize(("ranks", "key_heads"), [(2, 1), (4, 1)])
def test_tensor_parallelism_splits_the_matrices_and_the_cache_down_to_one_head(ranks, key_heads):
    one = job(EXPERTS | {"head_dim": 16}, new_tokens=1, tensor_parallel=ranks)
    split, whole = 2 * (2 * 64 * 64 + 4 * 3 * 64 * 32) + 384 * 64, 384 * 64 + 2 * (4 * 64 + 2 * 64 + 2 * 16) + 64
    assert stored_bytes(one) == 2 * (split // ranks + whole + 2 * 2 * 64 * 16 * key_heads)
    assert predict(one, H100).cache.token_bytes == 2 * 2 * 2 * 16 * key_heads


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_longest_prompt_fits_and_the_next_does_not(attention, monkeypatch):
    one, limit, runs = job(TINY, "bf16 none 1 100", attention=attention, new_tokens=9), 300 * MIB, []
    monkeypatch.setattr(capacity, "predict", lambda *given, **_: runs.append(given) or predict(*given))
    length = capacity.longest_prompt(one, predict(one, H100), H100, limit, 2**20)
    found = [
        fits(predict(replace(one, length=length + more), H100).events, limit, H100) for more in (0, 1 + length // 256)
    ]
    assert found == [True, False]
    assert len(runs) <= 5
