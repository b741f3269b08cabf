"""Reading fp8 checkpoints, refusing bad ones with their cause, and judging their layers."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import gpuconform.built_in  # noqa: F401
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import FatalError, Inconclusive
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.operators import scaled_gemm
from gpuconform.operators.catalogue import operator_of
from gpuconform.probes.runner import ProbeRunner
from gpuconform.workloads.checkpoint.cases import layer_cases, require_supported_layer, sampled_layers, summary
from gpuconform.workloads.checkpoint.fp8 import problems
from gpuconform.workloads.checkpoint.layers import read_checkpoint

E4M3, N, K = torch.float8_e4m3fn, 144, 272
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}


def compressed(weights, activations, dynamic=True, **more):
    e4m3 = {"type": "float", "num_bits": 8}
    inputs = activations and e4m3 | {"strategy": activations, "dynamic": dynamic}
    groups = {"g": {"weights": e4m3 | {"strategy": weights} | more, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


def layer(name="proj", shape=(2, 3), scale="weight_scale_inv", dtype=torch.float32, n=N, k=K):
    draws = RandomSource(0, name, HOST)
    scales = draws.uniform(shape or (1,), dtype, 1e-4, 1e-3).reshape(shape)
    return {f"{name}.weight": draws.normal((n, k), E4M3, 64), f"{name}.{scale}": scales}


def read(folder, tensors, config=BLOCKS):
    """Each layer's codes and scales lie in different shards."""
    tensors = tensors | {"lm_head.weight": torch.ones(4, 4, dtype=torch.bfloat16)}
    for number in (1, 2):
        shard = {name: t for name, t in tensors.items() if t is not None and name.endswith("t") == (number == 1)}
        save_file(shard, folder / f"model-0000{number}-of-00002.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config} if config else {}))
    return read_checkpoint(folder)


@pytest.fixture(scope="module")
def sound():
    return next(subject for subject in problems.subjects_on("cpu", Level.SMOKE) if subject.name == "dequantized")


def failures(subject, case, cpu):
    return [one.failure for one in ProbeRunner(subject, operator_of(subject), cpu, 0).run(case) if one.failure]


@pytest.mark.parametrize(
    ("config", "tensors", "scaling", "repeats"),
    [
        (BLOCKS, layer(), "block", (128, 128)),
        (BLOCKS | {"scale_fmt": "ue8m0"}, layer(dtype=torch.float8_e8m0fnu), "block", (128, 128)),
        ({"quant_method": "fp8"}, layer(dtype=torch.bfloat16), "block", (128, 128)),
        (compressed("block", "group", block_structure=[128, 128]), layer(scale="weight_scale"), "block", (128, 128)),
        (compressed("channel", "token"), layer(shape=(N, 1), scale="weight_scale"), "row", (1, K)),
        (compressed("tensor", "token"), layer(shape=(1,), scale="weight_scale"), "row", (N, K)),
        ({"quant_method": "fbgemm_fp8"}, layer(shape=(N, 1), scale="weight_scale"), "row", (1, K)),
        (STATIC, layer(shape=(), scale="weight_scale") | {"proj.input_scale": torch.tensor(0.5)}, "tensor", (N, K)),
    ],
)
def test_a_subject_gets_the_stored_weights_and_activations_that_fill_the_range(
    tmp_path, cpu, sound, config, tensors, scaling, repeats
):
    calls = []

    def recording(*arguments):
        calls.append(arguments)
        return scaled_gemm(*arguments)

    _, case = layer_cases(read(tmp_path, tensors, config), Level.SMOKE)
    assert not failures(replace(sound, function=recording), case, cpu)
    ((x, weights, x_scales, weight_scales, given, _),) = calls
    codes, scales = list(tensors.values())[:2]
    spread = torch.kron(torch.atleast_2d(scales.float()), torch.ones(repeats))[:N, :K]
    ones = torch.ones(1 if scaling == "tensor" else K, x_scales.shape[1])
    dense = scaled_gemm(torch.eye(K), weights, ones, weight_scales, given, torch.float32).T
    assert (given, torch.equal(dense, codes.float() * spread)) == (scaling, True)
    assert all(operand.is_contiguous() for operand in calls[0][:4])
    groups = {"block": x.float().split(128, 1), "row": [x.float()], "tensor": [x.float().view(1, -1)]}[scaling]
    largest = torch.stack([group.abs().amax(1) for group in groups], 1)
    assert largest.shape == x_scales.shape
    if "scale_fmt" in config:
        assert (largest.min() >= 224, x_scales.log2().frac().any()) == (True, False)
    else:
        assert (largest == 448).all()
    assert (x_scales == 0.5).all() == (config is STATIC)


def test_a_kernel_that_misreads_the_short_last_block_fails(tmp_path, cpu, sound):
    def wrong(x, weights, x_scales, weight_scales, *rest):
        return scaled_gemm(x, weights, x_scales, weight_scales[:, [0, 1, 1]], *rest)

    assert failures(replace(sound, function=wrong), layer_cases(read(tmp_path, layer()), Level.SMOKE)[0], cpu)


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        (BLOCKS | {"weight_block_size": [64, 64]}, {}, "weight_block_size is [64, 64], which is not supported"),
        (BLOCKS | {"fmt": "e5m2"}, {}, "fmt is 'e5m2'"),
        (BLOCKS | {"expert_dtype": "fp4"}, {}, "expert_dtype is 'fp4'"),
        (compressed("block", None), {}, "config_groups > g: it quantizes no input_activations"),
        (compressed("channel", "group"), {}, "no scaling for weights by channel with activations by group"),
        (compressed("block", "token", dynamic=False), {}, "must be dynamic"),
        (compressed("block", "group", symmetric=False), {}, "symmetric is False"),
        (None, {}, "no config.json beside it declares fp8"),
        (STATIC, {}, "has no input_scale or activation_scale beside it"),
        (BLOCKS, layer(shape=(3, 2)), "has the shape [3, 2], but 144 × 272 weights need [2, 3] by block"),
        (BLOCKS, layer(dtype=torch.uint8), "is U8, but scales must be"),
        (BLOCKS, layer(scale="weight_scale"), "are both there"),
        (BLOCKS, {"proj.weight_scale_inv": None}, "'proj.weight' has no weight_scale_inv or weight_scale"),
        (BLOCKS, {"proj.weight": None}, "'proj.weight_scale_inv' has no weight"),
        (BLOCKS, {"proj.weight": torch.ones(N, K)}, "'proj.weight' is F32, but it has scales"),
        (BLOCKS, {"experts.down_proj": torch.ones(2, 4, 4).to(E4M3)}, "stacked experts are not read"),
        (BLOCKS, {"other.qweight": torch.ones(4, 4).int()}, "holds packed codes"),
        (BLOCKS, dict.fromkeys(layer()), "no quantized layer: config.json declares fp8"),
    ],
)
def test_what_cannot_be_judged_is_refused_with_its_cause(tmp_path, config, changes, cause):
    with pytest.raises(FatalError) as raised:
        read(tmp_path, layer() | changes, config)
    assert (raised.value.exit_code, cause in str(raised.value)) == (4, True), raised.value


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("weight", -torch.nan, "'proj.weight' holds NaN"),
        ("weight_scale_inv", torch.inf, "holds NaN or infinity"),
        ("weight_scale_inv", -1, "holds a negative scale"),
        ("input_scale", 0, "'proj.input_scale' is zero"),
    ],
)
def test_values_that_contradict_the_config_are_bad_input(tmp_path, name, value, cause):
    tensors = layer() | {"proj.input_scale": torch.ones(1)}
    tensors[f"proj.{name}"].view(-1)[-1] = value
    with pytest.raises(FatalError, match=cause):
        layer_cases(read(tmp_path, tensors, STATIC), Level.SMOKE)[0].weights()


def test_outputs_that_overflow_are_not_judged(tmp_path, cpu, sound):
    checkpoint = read(tmp_path, layer() | {"proj.weight_scale_inv": torch.full((2, 3), 1e38)})
    with pytest.raises(Inconclusive, match="proj has no answer"):
        failures(sound, layer_cases(checkpoint, Level.SMOKE)[0], cpu)


def test_a_checkpoint_that_no_subject_takes_is_not_green(tmp_path, sound):
    with pytest.raises(FatalError, match="no blocks") as raised:
        require_supported_layer(read(tmp_path, layer()), [replace(sound, supports=lambda _: "no blocks")], Level.SMOKE)
    assert raised.value.exit_code == 5


def test_levels_limit_the_experts_and_a_cut_keeps_each_rows_scale(tmp_path, monkeypatch):
    tall = layer("tall", (8, 3), n=7 * 128 + 16)
    checkpoint = read(tmp_path, tall | {name: t for i in range(10) for name, t in layer(f"e.{i}").items()})
    taken = [[found.name for found in sampled_layers(checkpoint, level)] for level in Level]
    assert taken == [["e.0"], ["e.0", "tall"], ["e.0", "e.3", "e.6", "e.9", "tall"]]
    monkeypatch.setitem(problems.MAX_WEIGHTS, Level.STANDARD, 700 * K)
    cut, (codes, scales) = layer_cases(checkpoint, Level.STANDARD)[-1].weights(), tall.values()
    assert torch.equal(cut.codes.float(), torch.cat([codes.float()[:512], codes.float()[-16:]]))
    assert torch.equal(cut.scales, scales[[0, 1, 2, 3, 7]])
    assert summary(checkpoint, Level.STANDARD)[-1] == "layers of 912 × 272 are cut to 528 rows"
