"""Reading checkpoints, refusing bad ones with their cause, and judging their layers."""

import json
import math
import shlex
import struct
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpuconform import Arithmetic
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import FatalError, Inconclusive
from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.quantized_gemm.case import QgemmCase, random_weights
from gpuconform.operators.subjects import Subject
from gpuconform.results.record import read_run
from gpuconform.workloads.checkpoint import shards
from gpuconform.workloads.checkpoint.cases import LayerCase, require_supported_layer, sampled_layers, summary
from gpuconform.workloads.checkpoint.formats import FORMATS, mlc
from gpuconform.workloads.checkpoint.formats.format import Scheme
from gpuconform.workloads.checkpoint.layers import read_checkpoint
from gpuconform.workloads.checkpoint.problems import problem

PLAIN = Scheme(4, 32)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
FILE, INDEX = "model.safetensors", "model.safetensors.index.json"


def drawn(scheme, n=16, k=64):
    case = QgemmCase(1, k, n, scheme.group_size, scheme.bits, scheme.zero_points, scheme.activation_order)
    weights = random_weights(case, torch.float16, RandomSource(0, case, torch.device("cpu")))
    return replace(weights, zeros=weights.zeros.clamp(min=1))


def layer(name="proj", format="gptq-v1", scheme=PLAIN, weights=None, **size):
    packed = FORMATS[format].pack(weights or drawn(scheme, **size), scheme)
    return {f"{name}.{part}": tensor for part, tensor in packed.items()}


def write(folder, tensors, config=GPTQ):
    save_file(tensors, folder / FILE)
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def compressed(**weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def refusal(path):
    with pytest.raises(FatalError) as raised:
        read_checkpoint(path)
    assert raised.value.exit_code == 4
    return str(raised.value)


def subject(dtype=torch.float16, bits=4, supports=None):
    return Subject("qgemm", "mine", None, dtype, ("cpu",), Arithmetic(), supports, bits)


@pytest.mark.parametrize(
    ("format", "scheme", "config"),
    [
        ("gptq-v1", Scheme(4, 32, True, True), GPTQ | {"sym": False, "desc_act": True}),
        ("gptq-v2", Scheme(8, None), GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}),
        ("gptq-v1", Scheme(8, 16), GPTQ | {"dynamic": {"+:(a+)+$": {"bits": 8, "group_size": 16}, "-:head": {}}}),
        ("awq", Scheme(4, 32, True), {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
        ("compressed-tensors", Scheme(4, 32, True, True), compressed(symmetric=False, actorder="group")),
        ("compressed-tensors", Scheme(8, None), compressed(num_bits=8, strategy="channel", group_size=None)),
        ("gptq-v1", Scheme(8, 32, True, True), None),
        ("awq", Scheme(4, 16, True), None),
        ("compressed-tensors", PLAIN, None),
    ],
)
def test_a_layer_is_read_as_it_was_written(tmp_path, format, scheme, config):
    write(tmp_path, layer(format=format, scheme=scheme) | {"norm.scales": torch.ones(3)}, config)
    checkpoint = read_checkpoint(tmp_path / FILE)
    (found,) = checkpoint.layers
    assert (found.name, found.format.name, found.scheme) == ("proj", format, scheme)
    torch.testing.assert_close(vars(found.load()), vars(drawn(scheme)), rtol=0, atol=0)
    assert ("read from the shapes" in summary(checkpoint, Level.SMOKE)[-1]) == (config is None)


def test_mlc_tensors_are_known_by_their_names(tmp_path):
    weights = FORMATS["mlc-q4f16_1"].quantize(torch.eye(64), mlc.SCHEME)
    (found,) = read_checkpoint(write(tmp_path, layer("proj", "mlc-q4f16_1", mlc.SCHEME, weights), None)).layers
    assert torch.equal(found.load().codes, 7 + 7 * torch.eye(64, dtype=torch.uint8))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_two_config_files_complete_each_other(tmp_path, encoding):
    write(tmp_path, layer(format="gptq-v2"))
    own = tmp_path / "quantize_config.json"
    own.write_text(json.dumps({"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}), encoding)
    assert read_checkpoint(tmp_path).layers[0].format.name == "gptq-v2"
    own.write_text(json.dumps({"bits": 8, "group_size": 32}), encoding)
    assert "config.json and quantize_config.json disagree on field bits: 4 and 8" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "config.json: field quantization_config > quant_method is 'bitsandbytes'"),
        ({"bits": 4}, "quant_method is missing"),
        ([], "field quantization_config must hold a JSON object"),
        (GPTQ | {"bits": 3}, "bits is 3, which is not supported: it should be 4 or 8"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"group_size": None}, "group_size is missing"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        (compressed() | {"format": "nvfp4-pack-quantized"}, "format is 'nvfp4-pack-quantized'"),
        (compressed(strategy="block"), "config_groups > group_0 > weights > strategy is 'block'"),
        (compressed(group_size=None), "strategy group does not go with group_size None"),
        (compressed() | {"config_groups": {}}, "declares 0 ways to quantize"),
        (GPTQ | {"group_size": 16}, "'proj.qzeros' has the shape [2, 2], but gptq-v1 with N = 16, K = 64 and 4 bits"),
        (GPTQ | {"bits": 8}, "K = 32 and 8 bits in groups of 32 needs [1, 4] (declared in config.json)"),
        (GPTQ | {"quant_method": "awq"}, "layer 'proj': awq needs whole groups"),
        (compressed(), "tensor 'proj.weight_packed' is missing"),
    ],
)
def test_an_unknown_or_inconsistent_config_is_named(tmp_path, config, cause):
    assert cause in refusal(write(tmp_path, layer(), config))


@pytest.mark.parametrize(
    ("changes", "config", "cause"),
    [
        ({"proj.qzeros": None}, GPTQ, "model.safetensors: tensor 'proj.qzeros' is missing"),
        ({"proj.g_idx": None}, GPTQ | {"desc_act": True}, "tensor 'proj.g_idx' is missing"),
        ({"next.qzeros": torch.ones(2, 2).int()}, GPTQ, "tensor 'next.qweight' is missing"),
        ({"proj.qweight": torch.ones(8, 16)}, GPTQ, "'proj.qweight' is float32, but gptq-v1 needs int32"),
        ({"proj.qweight": torch.ones(8, 16).short()}, GPTQ, "'proj.qweight' is I16"),
        ({"proj.qweight": torch.ones(2, 8, 16).int()}, GPTQ, "[2, 8, 16], but must be a matrix"),
        ({"proj.qweight": torch.ones(0, 16).int()}, GPTQ, "'proj.qweight' is empty"),
        ({"proj.weight_scale": torch.ones(1)}, GPTQ, "'proj.weight_scale' has no place in gptq-v1"),
        ({"proj.scales": torch.ones(7, 7)}, None, "layer 'proj' is in an unknown format"),
        ({"proj.qweight": None}, GPTQ, "no quantized layer: none of its 3 tensors"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, changes, config, cause):
    tensors = {name: tensor for name, tensor in (layer() | changes).items() if tensor is not None}
    assert cause in refusal(write(tmp_path, tensors, config))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"proj.scales": torch.full((2, 16), math.nan)}, "tensor 'proj.scales' holds NaN"),
        ({"proj.g_idx": torch.arange(64)}, "does not put the columns into whole groups"),
        ({"proj.g_idx": torch.arange(64) % 2}, "no activation order is declared"),
        (layer(format="gptq-v2"), "zero point 9 and not 8: qzeros is stored as checkpoint_format gptq_v2"),
    ],
)
def test_values_that_contradict_the_config_are_named_when_the_layer_is_loaded(tmp_path, changes, cause):
    (found,) = read_checkpoint(write(tmp_path, layer() | changes)).layers
    with pytest.raises(FatalError, match=cause):
        found.load()


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (FILE, lambda intact: intact[:-1], "truncated, corrupt or not safetensors"),
        (FILE, lambda intact: b"", "truncated, corrupt or not safetensors"),
        (FILE, lambda intact: struct.pack("<Q", 2**60) + intact[8:], "truncated, corrupt or not safetensors"),
        (FILE, lambda intact: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("config.json", lambda intact: intact[:-9], "corrupt or truncated at line 1"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, damage, cause):
    path = write(tmp_path, layer()) / name
    path.write_bytes(damage(path.read_bytes()))
    assert refusal(tmp_path).startswith(f"{path}: {cause}")


def test_a_path_without_weights_is_named(tmp_path):
    assert "holds no .safetensors file" in refusal(tmp_path)
    assert "absent: no such file or folder" in refusal(tmp_path / "absent")


def test_shards_may_split_a_layer_and_must_all_be_there(tmp_path):
    tensors = load_file(write(tmp_path, layer()) / FILE)
    places = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, tmp_path / shard)
    assert f"is in {FILE} too" in refusal(tmp_path)

    def index(weight_map):
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
        return tmp_path

    assert torch.equal(read_checkpoint(index(places)).layers[0].load().codes, drawn(PLAIN).codes)
    assert "puts tensor 'lost' in model-00001" in refusal(index(places | {"lost": min(places.values())}))
    assert "which is not in this folder" in refusal(index(places | {"lost": f"../{tmp_path.name}/{FILE}"}))
    assert "field weight_map must give" in refusal(index([]))
    (tmp_path / max(places.values())).unlink()
    assert "names the shard 'model-00002-of-00002.safetensors'" in refusal(index(places))
    (tmp_path / INDEX).unlink()
    assert "the shard model-00002-of-00002.safetensors is missing" in refusal(tmp_path)


def test_a_layer_over_the_limit_is_refused_from_its_header(tmp_path):
    n, k, header, end = 2**16, 2**15, {}, 0
    for part, dtype, shape in (
        ("qweight", "I32", [k // 8, n]),
        ("qzeros", "I32", [1, n // 8]),
        ("scales", "F32", [1, n]),
    ):
        header[f"huge.{part}"] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end := end + 4 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    with (tmp_path / FILE).open("wb") as sparse:
        sparse.truncate(sparse.write(struct.pack("<Q", len(text)) + text) + end)
    assert "'huge.qweight' holds 65,536 × 32,768 weights; the limit is 1,073,741,824" in refusal(tmp_path)


def test_too_many_tensors_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_TENSORS", 3)
    assert "over the limit of 3 tensors" in refusal(write(tmp_path, layer()))


def test_any_names_give_plain_and_distinct_ids(tmp_path):
    names = ["a_b", "a b", "a/b", "a]::[b", "$(a)\n\x1b[2J", "层", "", "x" * 300, "y" + "x" * 300]
    tensors = {key: tensor for name in names for key, tensor in layer(name).items()}
    ids = {found.id for found in read_checkpoint(write(tmp_path, tensors)).layers}
    assert (len(ids), "a_b" in ids) == (len(names), True)
    assert all(shlex.quote(each) == each and len(each) < 120 for each in ids)
    del tensors[f"{names[4]}.scales"]
    assert r"'$(a)\n\x1b[2J.scales' is missing" in refusal(write(tmp_path, tensors))


def test_each_level_takes_the_layers_of_the_one_before_and_more(tmp_path):
    tensors = layer("h.10") | layer("h.2") | layer("up", n=32) | layer("wide", scheme=Scheme(8, 32), n=64)
    checkpoint = read_checkpoint(write(tmp_path, tensors, GPTQ | {"dynamic": {"wide": {"bits": 8}}}))
    taken = [[found.name for found in sampled_layers(checkpoint, level)] for level in Level]
    assert taken == [["h.2", "wide"], ["h.2", "up", "wide"], ["h.2", "h.10", "up", "wide"]]


@pytest.mark.parametrize(
    ("only", "cause"), [(subject(bits=8), "has 4 bits"), (subject(supports=lambda case: "too small"), "too small")]
)
def test_a_checkpoint_that_no_subject_takes_is_not_green(tmp_path, only, cause):
    with pytest.raises(FatalError, match=cause) as raised:
        require_supported_layer(read_checkpoint(write(tmp_path, layer())), [only], Level.SMOKE)
    assert raised.value.exit_code == 5


def test_scales_of_another_dtype_are_rounded_for_both_sides_and_that_is_said(tmp_path, cpu):
    case = LayerCase(read_checkpoint(write(tmp_path, layer())).layers[0], 2)
    assert problem(subject(torch.float32), case, cpu, 0).caveat is None
    rounded = problem(subject(torch.bfloat16), case, cpu, 0)
    assert rounded.caveat.startswith("float16 scales rounded to bfloat16")
    assert torch.equal(rounded.weights.scales, drawn(PLAIN).scales.bfloat16())
    assert torch.equal(rounded.reference.value, rounded.x.double() @ rounded.weights.dequantized(torch.float64).T)


@pytest.mark.parametrize(("scale", "cause"), [(1e6, "do not fit"), (1e-9, "do not fit"), (2e4, "overflow float16")])
def test_weights_beyond_a_subjects_dtype_are_not_judged(tmp_path, cpu, scale, cause):
    tensors = layer(f"by_{scale}") | {f"by_{scale}.scales": torch.full((2, 16), scale)}
    with pytest.raises(Inconclusive, match=cause):
        problem(subject(), LayerCase(read_checkpoint(write(tmp_path, tensors)).layers[0], 2), cpu, 0)


KERNELS = """
import torch, gpuconform

def register(name, **options):
    return gpuconform.quantized_gemm(name, bits=[4], devices=["cpu"], **options)

@register("sound", dtypes=[torch.bfloat16], supports=lambda case: None if case.group_size == 32 else "not 32")
def sound(weights):
    return lambda x: (x.float() @ weights.dequantized(torch.float32).T).to(x.dtype)

@register("unordered", dtypes=[torch.float16], supports=lambda case: None if case.group_size == 32 else "not 32")
def unordered(weights):
    weights.group_index.copy_(weights.group_index.sort().values)
    return sound(weights)
"""


def test_a_run_judges_real_layers_and_the_replay_command_names_the_checkpoint(tmp_path, cli):
    tensors = layer("a b", scheme=Scheme(4, 32, True, True)) | layer("odd", scheme=Scheme(4, 24, True, True))
    write(tmp_path, tensors, GPTQ | {"sym": False, "desc_act": True, "dynamic": {"odd": {"group_size": 24}}})
    (tmp_path / "mine.py").write_text(KERNELS)
    (tmp_path / "conftest.py").write_text("raise SystemExit('code beside a checkpoint must not run')")
    options = ["--checkpoint", ".", "--kernels=mine.py", "--level=smoke", "--out=out"]
    result = cli("run", "tests/test_checkpoint.py", *options, "-k", "m=16 and (gemv or sound or unordered) or left")
    verdicts = {
        (test.parameters.get("subject"), "odd" in test.case): test.verdict for test in read_run(tmp_path / "out").tests
    }
    assert result.returncode == 1
    assert [verdicts[name, False] for name in ("gemv-fp16", "sound-bf16", "unordered-fp16")] == [
        "conforms",
        "conforms",
        "failed",
    ]
    assert (verdicts["sound-bf16", True], verdicts[None, True]) == ("not-applicable", "inconclusive")
    assert not any("int8" in (name or "") for name, _ in verdicts)
    for said in ("takes 2 of 2 quantized layers", "scales rounded to bfloat16", f"--checkpoint={tmp_path} --level"):
        assert said in result.stdout


def test_a_bad_checkpoint_ends_the_run_before_any_test(tmp_path, cli):
    result = cli("run", "-n0", f"--checkpoint={write(tmp_path, layer(), {'quant_method': 'hqq'})}")
    assert (result.returncode, len(result.stdout.strip().splitlines())) == (4, 1)
    assert "quant_method is 'hqq', an unknown format" in result.stdout
