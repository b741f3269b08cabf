"""The files of `--weights`: what is read, what is refused, and how a run takes them."""

import io
import json
import math
import runpy
import tarfile
import zipfile
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save, save_file

from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.workloads.networks import weights_file
from gpuconform.workloads.networks.architecture import ALEXNET
from gpuconform.workloads.networks.cases import SHRUNK
from gpuconform.workloads.networks.weights_file import read_weights

SMALL = [replace(network, hidden=8) for network in SHRUNK]
DRAWS = RandomSource(0, "weights", HOST)
VGG, ALEX = ({key: DRAWS.normal(shape, torch.float32) for key, shape in network.shapes.items()} for network in SMALL)


def pickled(value, zipped=True):
    torch.save(value, buffer := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return buffer.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def changed(key, value):
    return pickled(ALEX | {key: value})


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def read(tmp_path):
    def read(*contents):
        paths = [tmp_path / f"{number}.pth" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        return read_weights(paths, SMALL)

    return read


READABLE = {
    "zip": pickled(ALEX),
    "legacy": pickled(OrderedDict((key, torch.nn.Parameter(t)) for key, t in ALEX.items()), zipped=False),
    "safetensors": save(ALEX),
    "fp64, reversed": pickled({key: ALEX[key].double() for key in reversed(ALEX)}),
    "channels-last": changed("features.3.weight", ALEX["features.3.weight"].to(memory_format=torch.channels_last)),
    "training": pickled({"epoch": 3, "state_dict": {k.replace("res.", "res.module."): t for k, t in ALEX.items()}}),
}

REFUSED = {
    "is empty": b"",
    "neither a file of torch.save nor safetensors": b"<!DOCTYPE html>",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "is a tar archive": tarfile.TarInfo("storages").tobuf(),
    "is a TorchScript program": zipped("model/constants.pkl", b""),
    "not from torch.save: .*subdirectory": zipped("weights.npy", b""),
    "truncated.*not a zip file": READABLE["zip"][:-100],
    "truncated.*EOF": READABLE["legacy"][:-100],
    "truncated": READABLE["legacy"][:200],
    "truncated or corrupt safetensors": READABLE["safetensors"][:-100],
    "the checksum of .* is wrong": flipped(READABLE["zip"]),
    "needs the code 'torch.nn.modules.linear.Linear'": pickled(torch.nn.Linear(1, 1)),
    "holds a list, not a state dict": pickled([1]),
    "vgg19 or alexnet: key 'features.0.weight' is missing": pickled({"conv1.weight": torch.ones(1)}),
    "vgg19: key 'features.16.weight' is missing": pickled({k: t for k, t in VGG.items() if ".16." not in k}),
    r"alexnet: key 'classifier.6.bias' has the shape \[9\], expected \[1000\]": changed(
        "classifier.6.bias", torch.ones(9)
    ),
    "'features.0.bias' holds a str": changed("features.0.bias", "text"),
    "'features.0.bias' is torch.int8": changed("features.0.bias", torch.ones(8, dtype=torch.int8)),
    "'features.0.bias' is not a dense tensor": changed("features.0.bias", torch.ones(8, device="meta")),
    "NaN or infinite in fp32: 1 of 8": changed("features.0.bias", torch.tensor([math.nan, *[0] * 7])),
    "NaN or infinite in fp32: 8 of 8": changed("features.0.bias", torch.full([8], 1e300, dtype=torch.float64)),
    r"key '\\x1b.weight' is not one of its parameters": changed("\x1b.weight", torch.ones(1)),
    "both with and without": changed("module.features.0.bias", torch.ones(8)),
}


@pytest.mark.parametrize("form", READABLE)
def test_every_form_gives_the_same_weights(read, form):
    (file,) = read(READABLE[form])
    assert (file.network.name, list(file.parameters)) == ("alexnet", list(ALEX))
    for key, tensor in file.parameters.items():
        assert torch.equal(tensor, ALEX[key])
        assert (tensor.dtype, tensor.is_contiguous(), tensor.requires_grad) == (torch.float32, True, False)


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_file_is_refused_with_its_cause(read, message):
    with pytest.raises(FatalError, match=f"--weights=.*0.pth: .*{message}") as refusal:
        read(REFUSED[message])
    assert refusal.value.exit_code == ExitCode.BAD_INPUT


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_no_code_in_a_file_is_run(read, tmp_path, monkeypatch, zipped):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(FatalError, match="which is never run"):
        read(pickled(ALEX | {"more": Payload(tmp_path / "touched")}, zipped))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("content", [bytes(2000), zipped("archive/data/0", bytes(2000))], ids=["stored", "unpacked"])
def test_size_is_limited(read, monkeypatch, content):
    monkeypatch.setattr(weights_file, "MAX_BYTES", 1000)
    with pytest.raises(FatalError, match="holds 2,000 bytes, over the limit of 1,000"):
        read(content)


def test_a_run_takes_one_file_of_each_network(read, tmp_path):
    assert [file.network.name for file in read(save(ALEX), save(VGG))] == ["alexnet", "vgg19"]
    with pytest.raises(FatalError, match="is a second file of alexnet"):
        read(save(ALEX), pickled(ALEX))
    for path, cause in ((tmp_path, "is a folder"), (tmp_path / "gone", "no such file")):
        with pytest.raises(FatalError, match=cause):
            read_weights([path])


def test_a_wrong_file_keeps_a_run_from_starting(root, tmp_path):
    save_file(ALEX, path := tmp_path / "small.safetensors")
    read_inputs = runpy.run_path(root / "fixtures" / "networks.py")["pytest_gpuconform_inputs"]
    with pytest.raises(FatalError, match=r"key 'features.0.weight' has the shape \[8, 3, 11, 11\]"):
        read_inputs(SimpleNamespace(option=SimpleNamespace(weights=[path])))


def test_a_file_is_judged_at_full_size_and_replayed(cli, tmp_path):
    # One row stands for all of a linear layer's, which keeps the file small.
    rows = ALEXNET.shapes.items()
    generator = torch.Generator().manual_seed(0)
    state = {
        key: (torch.rand(shape[-1:] if len(shape) == 2 else shape, generator=generator) - 0.4).div(50).expand(shape)
        for key, shape in rows
    }
    torch.save(state, tmp_path / "alexnet.pth")
    (tmp_path / "mine.py").write_text(
        "import gpuconform, torch\n"
        "gpuconform.conv2d('mine', dtypes=[torch.float32], devices=['cpu'])("
        "lambda *a: torch.conv2d(*a) + (a[1].shape[0] == 384))"
    )
    options = "--weights=alexnet.pth", "--kernels=mine.py", "--level=smoke", "--out=out", "-k", "mine", "-n0"
    run = cli("run", "tests/test_conv_networks.py", *options)
    (test,) = json.loads((tmp_path / "out" / "results.json").read_text())["tests"]
    assert (run.returncode, test["parameters"]["case"]) == (ExitCode.FAILED, "alexnet-weights=file-batch=2")
    assert "in alexnet.conv3, mine-fp32 uses" in test["reason"]
    assert f"--weights={tmp_path / 'alexnet.pth'} " in run.stdout
