"""`gpuconform vram`, on tiny models."""

import base64
import json
import os
import re
from dataclasses import replace

import pytest
from commands import run_command

from gpuconform.cli.vram_context import outside_bytes
from gpuconform.core.outcomes import BusyOrThrottled, ExitCode, FatalError
from gpuconform.profile.section import Line, Timeline
from gpuconform.report import images
from gpuconform.report.html.profiles import image_address, read_profiles
from gpuconform.workloads.vram.command import architecture, card, estimate
from gpuconform.workloads.vram.command.formula_comparison import compare_formulas
from gpuconform.workloads.vram.command.formulas import dimensions_of, korthikanti_terms, notebook_activation_bytes
from gpuconform.workloads.vram.command.user_config import HUB_NAMES, read_config
from gpuconform.workloads.vram.job import BUILT_IN, Attention, Job, Optimizer, Precision, built_in_config
from gpuconform.workloads.vram.measurement import JobMeasurement, MeasuredPhase
from gpuconform.workloads.vram.prediction import predict as predicting
from gpuconform.workloads.vram.prediction.shape_only import Unpredictable
from gpuconform.workloads.vram.prediction.target_gpu import H100

MIB = 2**20
LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 2, "intermediate_size": 96, "vocab_size": 500}
GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 4, "vocab_size": 500, "n_positions": 24}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
NO_SEARCH = "--card=1MiB"


@pytest.fixture
def vram(tmp_path):
    def run(config, *arguments):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return run_command("vram", tmp_path, "--length=24", *arguments)

    return run


def figures(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def job_of(name, precision=Precision.MIXED_BF16, attention=Attention.EAGER, **changes):
    return Job(name, built_in_config(name, **changes), 4, 512, precision, Optimizer.SGD, attention)


def assert_refused(result, words, code=ExitCode.BAD_INPUT):
    assert result.exit_code == code, result.output
    assert words in result.stderr
    assert result.stdout == ""
    assert result.stderr[:-1].isprintable()
    assert len(result.stderr) < 800


def test_training_is_printed_saved_and_drawn_for_the_page(vram, tmp_path):
    result = vram(LLAMA, "--batch=2", NO_SEARCH, f"--out={tmp_path / 'out'}")
    assert result.exit_code == 0, result.output
    saved = json.loads((tmp_path / "out" / "profile.json").read_text())
    peak, last = saved["peak"], saved["phases"][-1]
    assert last["bytes_by_role"]["optimizer state"] == 2 * 4 * saved["parameters"]
    assert sum(peak["bytes_by_role"].values()) == peak["requested_bytes"]
    assert saved["nvml_bytes"] == saved["reserved_bytes"] + outside_bytes()
    assert f"Peak: {peak['requested_bytes'] / MIB:,.1f} MiB requested, in {peak['phase']}" in result.stdout
    for words in (peak["tensor"], "--optimizer=none", "an H100's measured", "missed", "not even a batch of 1"):
        assert words in result.stdout
    (profile,) = read_profiles([tmp_path / "out"]).values()
    assert "predicted for an H100" in profile.exhibit.title
    assert ": missed (-" in profile.exhibit.statements[-1].text
    (timeline,) = profile.exhibit.timelines
    highest = max(map(sum, zip(*(area.values for area in timeline.areas), strict=True)))
    assert highest == pytest.approx(peak["requested_bytes"] / MIB, abs=0.005)
    assert base64.b64decode(image_address(timeline).split(",")[1]) == (tmp_path / "out" / "timeline.png").read_bytes()


def test_the_largest_batch_fits_and_the_next_does_not(vram):
    inference = LLAMA | {"vocab_size": 2**20}, "--new-tokens=0", "--card=2GB", "--json"
    found = figures(vram(*inference))
    assert (found["job"]["dtype"], found["formulas"], found["fit"]["card"]["total_bytes"]) == ("bf16", None, 2**31)
    job = Job("", json.dumps(inference[0]), 1, 24, Precision.BF16, Optimizer.NONE, Attention.SDPA)
    runs = [predicting.predict(replace(job, batch=found["fit"]["largest_batch"] + more), H100) for more in (0, 1)]
    assert [predicting.fits(run.events, 2**31 - outside_bytes(), H100) for run in runs] == [True, False]


def test_a_quantized_model_generates_and_the_answer_comes_first(vram):
    config = {
        "model_type": "llava",
        "text_config": LLAMA | {"max_position_embeddings": 300},
        "quantization_config": AWQ,
    }
    lines = vram(config, "--batch=65536").stdout.splitlines()
    assert re.fullmatch(
        r"Fits: It needs [\d,]+ MiB, and an H100 80GB \(81,079 MiB\) has [\d,]+ MiB to spare\.", lines[0]
    )
    assert lines[2].startswith("Longest context: 300 tokens")
    assert re.search(r"generation, batch 65536 × 24 tokens and 256 new, .*, awq$", lines[4])
    for words in ("KV cache: 128 bytes a token in bfloat16", "Serving engine", "workspaces are not measured"):
        assert any(words in line for line in lines)


def test_the_memory_that_a_job_needs_decides_whether_it_fits(vram):
    arguments = LLAMA | {"max_position_embeddings": 24}, "--new-tokens=1", "--batch=65536", "--json"
    found = figures(vram(*arguments))
    fit, weights = found["fit"], found["phases"][1]["predicted"]["requested_bytes"]
    assert found["peak"]["requested_bytes"] <= fit["needed_bytes"] - outside_bytes() <= found["reserved_bytes"]
    assert fit["serving"]["tokens"] == (fit["card"]["total_bytes"] - outside_bytes() - weights) // 128
    short = figures(vram(*arguments, NO_SEARCH))["fit"]
    assert (short["fits"], short["spare_bytes"], short["longest_context"]) == (False, MIB - fit["needed_bytes"], 0)


def test_checkpointing_in_a_config_is_named_and_can_be_turned_off(vram):
    config, arguments = (
        LLAMA | {"gradient_checkpointing": True},
        ("--dtype=bf16", "--optimizer=sgd", NO_SEARCH, "--json"),
    )
    on, off = (figures(vram(config, *arguments, *more)) for more in ((), ("--no-checkpointing",)))
    assert "gradient checkpointing" in on["program"]
    assert "--no-checkpointing" in on["notes"][0]
    assert (on["formulas"], off["notes"]) == (None, [])
    assert on["phases"][2]["bytes_by_role"]["activations"] < off["phases"][2]["bytes_by_role"]["activations"]


def test_the_cpu_is_measured_beside_its_prediction(vram):
    phases = figures(vram(GPT2, "--measure", "--device=cpu", "--dtype=fp32", "--attention=eager", "--json"))["phases"]
    assert [p["measured"]["requested_bytes"] for p in phases] == [p["predicted"]["requested_bytes"] for p in phases]
    assert phases[-1]["measured"]["requested_bytes"] > 0
    assert phases[-1]["measured"]["nvml_bytes"] is phases[-1]["predicted"]["reserved_bytes"] is None


def test_a_gpus_readings_and_size_are_shown(vram, monkeypatch, h100):
    read = MeasuredPhase(1 * MIB, 2 * MIB, 3 * MIB, None)
    phases = dict.fromkeys(("libraries", "load", "prefill", "decode", "release"), read)
    monkeypatch.setattr("gpuconform.cli.vram.find_devices", lambda _: [h100])
    monkeypatch.setattr("gpuconform.workloads.vram.prediction.target_gpu.target_gpu_of", lambda _: H100)
    monkeypatch.setattr(card, "card_in", lambda _: card.Card("this GPU", MIB))
    monkeypatch.setattr(estimate, "free_bytes", lambda _: 2**40)
    monkeypatch.setattr(
        estimate, "measure", lambda *_: JobMeasurement(phases, None, disturbance=BusyOrThrottled("a neighbour grew"))
    )
    output = vram(GPT2, "--measure", "--optimizer=none").output
    assert re.search(r"\nprefill +\S+ +1\.0 +\S+ +2\.0 +\S+ +3\.0 +\S+ +-\n", output), output
    assert "fits this GPU" in output
    assert "a neighbour grew" in output


def test_nothing_is_measured_without_a_gpu_or_without_free_memory(vram, monkeypatch, cpu):
    monkeypatch.setattr("gpuconform.cli.vram.find_devices", lambda _: [cpu])
    assert_refused(vram(GPT2, "--measure"), "--device=cpu", ExitCode.NOTHING_CHECKED)
    monkeypatch.setattr(estimate, "free_bytes", lambda _: 5 * MIB)
    result = vram(GPT2 | {"vocab_size": 2**20}, "--measure", "--device=cpu", "--optimizer=none")
    assert_refused(result, "cpu has 5 MiB free", ExitCode.NOTHING_CHECKED)
    assert int(re.search(r"take (\d+) MiB", result.stderr)[1]) >= 128, "the embeddings alone take so much"


def test_the_formulas_give_their_published_figures():
    assert notebook_activation_bytes(job_of("phi-1_5")) == 7104 * MIB
    job, s, b, h, a = job_of("mistral-7b", Precision.FP32), 512, 4, 4096, 32
    assert sum(t.size_bytes for t in korthikanti_terms(job, dimensions_of(job))) == s * b * h * (34 + 5 * a * s / h)


@pytest.mark.parametrize(
    ("job", "verdicts", "absent"),
    [
        (
            job_of("phi-1_5", num_hidden_layers=2),
            {"from _softmax": "too narrow", "from tanh": "missed", "in mlp.fc2": "counted"},
            {"dropout mask of the softmax", "second norm's input"},
        ),
        (
            job_of("mistral-7b", Precision.BF16, Attention.SDPA, num_hidden_layers=2),
            {"in mlp.up_proj": "missed", "[4, 8, 512, 128]": "counted", "mul in post_attention": "counted"},
            {"softmax's output", "softmax after dropout"},
        ),
    ],
    ids=["phi", "mistral"],
)
def test_a_formulas_error_is_traced_to_tensors(job, verdicts, absent):
    gaps = compare_formulas(job, predicting.predict(job, H100))
    for words, verdict in verdicts.items():
        assert [one.counts["Bekman"].verdict for one in gaps.tensors if words in one.tensor] == [verdict], words
    assert absent <= set(gaps.formulas["Bekman"].absent_bytes)
    assert not {"queries", "keys", "values"} & set(gaps.formulas["Bekman"].absent_bytes)
    for name, formula in gaps.formulas.items():
        counted = sum(one.counts[name].size_bytes for one in gaps.tensors)
        assert counted + sum(formula.absent_bytes.values()) == formula.layer_bytes


def test_code_that_a_config_names_is_not_run(vram, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    named = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, "torch_dtype": "own"}
    named |= {"_attn_implementation": "own/kernel", "experts_implementation": "own/kernel", "_name_or_path": "."}
    named |= {"return_dict": False}
    multimodal = {"model_type": "llava", "text_config": LLAMA | named, "vision_config": named} | named
    plain, found = (figures(vram(one, "--optimizer=none", NO_SEARCH, "--json")) for one in (LLAMA, multimodal))
    assert found["phases"] == plain["phases"]
    assert all(word in " ".join(found["notes"]) for word in ("auto_map", "text_config"))
    assert "own" not in json.dumps(read_config(str(tmp_path)).settings)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "arguments", "words"),
    [
        ("{", (), "corrupt or truncated at line 1"),
        ("[" * 10**5, (), "corrupt"),
        (" " * (16 * MIB + 1), (), "limit of 16 MiB"),
        ('{"model_type": "llama", "a": ' + "[" * 20 + "]" * 20 + "}", (), "field a is nested deeper"),
        ([], (), "field model_type is missing"),
        ({"model_type": "own\x1b\n" * 999}, (), "has no architecture"),
        ({"model_type": "t5"}, (), "no causal language model"),
        ({"model_type": "bert"}, (), "is an encoder"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, (), "field architectures"),
        (LLAMA | {"hidden_size": "64"}, (), 'field hidden_size must be an integer above 0, not "64"'),
        (LLAMA | {"num_key_value_heads": 3}, (), "a multiple of num_key_value_heads"),
        (LLAMA | {"hidden_act": "own"}, (), "field hidden_act"),
        (LLAMA | {"text_config": {"num_hidden_layers": 10**9}}, (), "text_config > num_hidden_layers is past"),
        (LLAMA | {"num_hidden_layers": 200, "num_experts": 4000}, (), "200 layers of 4,000 experts"),
        (LLAMA | {"hidden_size": 2**20, "intermediate_size": 2**22}, (), "parameters are past the limit"),
        ({"model_type": "bloom"}, ("--attention=sdpa",), "pass --attention=eager"),
        (GPT2, ("--length=25",), "past the model's 24 position embeddings"),
        (GPT2, ("--batch=65536", "--length=65"), "4,194,304 tokens"),
        (GPT2, ("--new-tokens=2",), "--new-tokens=2 are past the model's 24 position embeddings"),
        (LLAMA | {"quantization_config": {"quant_method": "own"}}, (), "quant_method is 'own', and only awq"),
        (LLAMA | {"quantization": {"bits": 4, "group_size": 64}}, (), "field quantization: quant_method is None"),
        (LLAMA | {"quantization_config": AWQ | {"group_size": 0}}, (), "field quantization_config: group_size"),
        (LLAMA | {"quantization_config": AWQ}, ("--optimizer=sgd",), "add --lora=RANK"),
        (LLAMA, ("--quantization=mxfp4",), "mxfp4 quantizes none of this model's layers"),
        (LLAMA, ("--quantization=awq", "--lora=4", "--fsdp=2"), "FSDP shards only"),
        (LLAMA, ("--lora=4", "--lora-targets=query"), "the model has q_proj, k_proj"),
        (LLAMA, ("--lora-targets=q_proj",), "add --lora=RANK"),
        (LLAMA, ("--optimizer=none", "--fsdp=2"), "--fsdp is for training"),
        (LLAMA, ("--optimizer=sgd", "--new-tokens=2"), "--new-tokens for inference"),
        (LLAMA, ("--tensor-parallel=3",), "does not divide the model's 4 attention heads"),
        (GPT2, ("--tensor-parallel=2",), "no plan of tensor parallelism"),
        (GPT2, ("--card=24",), "such as 24GiB"),
        (GPT2, ("--device=cpu",), "add --measure"),
    ],
    ids=lambda value: value[:30].strip() if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(vram, config, arguments, words):
    assert_refused(vram(config, *arguments), words)


def test_a_model_that_is_unpredictable_or_endless_gets_one_line(vram, monkeypatch):
    def unpredictable(*_):
        assert os.environ["HF_HUB_OFFLINE"] == "1"
        raise Unpredictable("it reads its weights")

    monkeypatch.setattr(predicting, "predict", unpredictable)
    assert_refused(vram(GPT2), "cannot be predicted: it reads its weights")
    monkeypatch.setattr(predicting, "predict", lambda *_: sum(1 for _ in range(10**9)))
    monkeypatch.setattr(architecture, "MAX_CPU_S", 0.1)
    assert_refused(vram(GPT2), "limit of 0.1 s of CPU time")


@pytest.mark.fresh_python
def test_reading_a_config_needs_no_torch(python):
    modules = "gpuconform.workloads.vram.command.architecture, gpuconform.workloads.vram.command.card"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert python("-c", code).returncode == 0


def test_hub_names_mean_the_built_in_models():
    assert set(HUB_NAMES.values()) == set(BUILT_IN)
    assert read_config("meta-llama/Llama-2-7b-hf") == read_config("llama-2-7b")
    with pytest.raises(FatalError, match=r"no such file or model.*mistral-7b"):
        read_config("mixtral")


def test_a_hub_id_is_found_in_the_cache_and_otherwise_refused_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--some--model", "0" * 40
    for path, text in (("refs/main", commit), (f"snapshots/{commit}/config.json", json.dumps(LLAMA))):
        (repository / path).parent.mkdir(parents=True)
        (repository / path).write_text(text)
    found = read_config("some/model")
    assert (found.name, found.settings) == ("some/model", LLAMA)
    with pytest.raises(FatalError, match=r"some/other: no such file, and the hub's config.json cannot be had"):
        read_config("some/other")
    with pytest.raises(FatalError, match="no such file or model"):
        read_config("some/other.json")


def test_a_timeline_needs_equally_long_lines_and_may_be_empty():
    with pytest.raises(ValueError, match="same number of values"):
        Timeline("", ["load"], [Line("a", [1])], [Line("b", [1, 2])])
    assert images.png(Timeline("$x^", ["load"], [Line("a", [None])], [])).startswith(b"\x89PNG")
