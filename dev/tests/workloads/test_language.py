"""Reading a model's config.json, and judging the operators of language models at its shapes."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import FatalError
from gpuconform.results.record import read_run
from gpuconform.workloads.language import families
from gpuconform.workloads.language.cases import judged_cases, timed_cases
from gpuconform.workloads.language.config import read_model, read_models
from gpuconform.workloads.language.models import MODELS
from gpuconform.workloads.language.notes import summary

TINY = {"model_type": "llama", "hidden_size": 96, "num_attention_heads": 2, "intermediate_size": 80, "vocab_size": 50}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def write(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def shape_of(folder, config):
    return read_model(write(folder, config)).shape


@pytest.mark.parametrize("family", families.DEFAULTS)
def test_the_defaults_are_those_of_transformers(tmp_path, family):
    saved = transformers.CONFIG_MAPPING[family]().to_dict()
    assert shape_of(tmp_path, {"model_type": family}) == shape_of(tmp_path, saved)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("qwen3-30b-a3b", {"model_type": "qwen3_moe", "head_dim": 128}),
        ("mixtral-8x7b", {"model_type": "mixtral", "quantization_config": {"quant_method": "fp8"}}),
        ("deepseek-v3", {"model_type": "deepseek_v3", "quantization_config": FP8}),
        ("gemma-2-2b", {"model_type": "gemma2"}),
    ],
)
def test_a_built_in_model_is_the_one_that_transformers_defaults_to(tmp_path, name, config):
    assert replace(shape_of(tmp_path, config), id=name) in MODELS


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"model_type": "gemma3", "text_config": {"hidden_size": 2560, "sliding_window": 1024}},
            {"hidden": 2560, "heads": 8, "head_size": 256, "window": 1024, "cap": None, "vocabulary": 262_208},
        ),
        ({"model_type": "gpt2", "n_embd": 1600, "n_head": 25, "n_inner": None}, {"intermediate": 6400, "rotary": 0}),
        ({"model_type": "gpt_neox", "rotary_pct": 0.5}, {"head_size": 96, "rotary": 48}),
        ({"model_type": "phi3", "rope_parameters": {"partial_rotary_factor": 0.75}}, {"rotary": 72}),
        ({"model_type": "gptj"}, {"head_size": 256, "rotary": 64, "interleaved": True}),
        ({"model_type": "gpt_oss", "num_local_experts": 32}, {"experts": 32, "expert_intermediate": 2880}),
        ({"model_type": "mistral", "sliding_window": None}, {"window": None}),
        ({"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": False}, {"window": None}),
        ({"model_type": "qwen2", "use_sliding_window": True}, {"window": 4096}),
        ({"model_type": "qwen2", "use_sliding_window": True, "num_hidden_layers": 28}, {"window": None}),
        ({"model_type": "gpt_oss", "layer_types": ["full_attention"]}, {"window": None}),
        (TINY | {"model_type": "mine", "multi_query": True, "rope_theta": 1e4}, {"key_heads": 1, "rotary": 48}),
        (TINY | {"quantization_config": {"quant_method": "awq"}}, {"scaling": "row"}),
    ],
)
def test_each_familys_fields_are_understood(tmp_path, config, expected):
    assert expected.items() <= vars(shape_of(tmp_path, config)).items()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([], "must hold a JSON object"),
        ({"model_type": "resnet"}, "field hidden_size is missing"),
        ({"text_config": TINY | {"vocab_size": None}}, "field text_config > vocab_size is missing or null"),
        (TINY | {"hidden_size": True}, "field hidden_size is True: it should be a number"),
        (TINY | {"vocab_size": 2**40}, "it should be less than or equal to 1048576"),
        ({"model_type": "gpt2", "n_embd": 0}, "field n_embd is 0"),
        (TINY | {"num_key_value_heads": 3}, "num_key_value_heads is 3, which does not divide"),
        (TINY | {"num_attention_heads": 5}, "head_dim is missing, and 5 heads do not divide"),
        (TINY | {"rotary_dim": 64}, "rotary_dim turns 64 of a head's 48 features"),
        (TINY | {"attn_logit_softcapping": float("nan")}, "field attn_logit_softcapping is nan"),
        (TINY | {"quantization_config": FP8 | {"weight_block_size": 128}}, "quantization_config > weight_block_size"),
    ],
)
def test_a_bad_field_is_named(tmp_path, config, cause):
    with pytest.raises(FatalError, match=cause) as raised:
        shape_of(tmp_path, config)
    assert raised.value.exit_code == 4


def test_ids_differ_between_models_and_not_between_ways_to_one(tmp_path, h100):
    first = write(tmp_path / "a" / "llama-3-8b", TINY)
    second = write(tmp_path / "b" / "llama-3-8b", TINY | {"vocab_size": 51})
    cached = write(tmp_path / "models--meta--llama-3-8b" / "snapshots" / "0f1e", TINY)
    models = read_models([first, second, first / "config.json", cached])
    assert (len(models), models[1]) == (2, read_model(second))
    for source in (judged_cases, timed_cases):
        cases = source(h100, Level.DEEP, models)
        assert len({(case.id, case.operator) for case in cases}) == len(cases) == len(source(h100, Level.DEEP)) + 24


def test_the_note_says_what_was_assumed_and_cut(tmp_path):
    config = {"model_type": "deepseek_v3", "sliding_window": 512, "quantization_config": {"weight_block_size": [1, 32]}}
    note = summary(read_model(write(tmp_path, config)))
    for said in (
        "defaults of deepseek_v3: hidden_size 7168",
        "cut to 32 of 128 key heads, 8 of 256 experts",
        "the keys' size of 192, not at 128",
        "no blocks of [1, 32]",
        "hides no key at the length of varlen_attention (256)\n",
    ):
        assert said in f"{note}\n"


KERNELS = """
import torch
from gpuconform.operators import rms_norm, scaled_gemm

@rms_norm.subject("mine", dtypes=[torch.float32], devices=["cpu"])
def norm(x, weight, eps):
    return rms_norm(x, weight, eps) * (1.001 if len(weight) == 96 else 1)

@scaled_gemm.subject("mine", dtypes=[torch.bfloat16], devices=["cpu"])
def product(x, weights, x_scales, weight_scales, *rest):
    return scaled_gemm(x, weights, x_scales, weight_scales[:1].expand_as(weight_scales), *rest)
"""


def test_a_run_brings_models_and_their_fp8_layers_to_a_users_subjects(tmp_path, cli):
    odd = write(tmp_path / "odd", TINY | {"quantization_config": FP8})
    write(tmp_path / "even", TINY | {"hidden_size": 64})
    (odd / "conftest.py").write_text("raise SystemExit('code beside a config must not run')")
    codes, scales = torch.ones(130, 96).to(torch.float8_e4m3fn), torch.tensor([[1.0], [2.0]])
    save_file({"up.weight": codes, "up.weight_scale_inv": scales}, odd / "model.safetensors")
    (tmp_path / "mine.py").write_text(KERNELS)
    options = ["--model", "odd", "--model=even/config.json", "--checkpoint=odd", "--kernels=mine.py", "--level=smoke"]
    files = ["tests/test_language.py", "tests/test_checkpoint.py"]
    result = cli("run", *files, *options, "-n0", "--out=out", "-k", "rms_norm-mine and conforms or m=16")
    tests = read_run(tmp_path / "out").tests
    assert {
        (test.parameters["subject"], test.parameters["case"].partition("+")[0]): test.verdict for test in tests
    } == {
        ("mine-fp32", "model.odd"): "failed",
        ("mine-fp32", "model.even"): "conforms",
        ("mine-bf16", "up-m=16"): "failed",
        ("dequantized-bf16", "up-m=16"): "conforms",
    }
    for said in (f"--model={odd} --level", f"{odd} is model.odd+", "hidden 64,", "1 × fp8, weights by block"):
        assert said in result.stdout
