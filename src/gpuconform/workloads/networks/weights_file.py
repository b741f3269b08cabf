"""Reading a user's state dict of VGG-19 or AlexNet, without running any code in it."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from gpuconform.core.outcomes import MAX_QUOTE_LENGTH, FatalError, escaped, quoted
from gpuconform.workloads.networks.architecture import NETWORKS, ConvNetwork

MAX_BYTES = 2**31
"""VGG-19 takes 548 MiB in fp32, and three times that with the state of Adam."""

WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
ZIP, PICKLE, LFS_POINTER = b"PK\x03\x04", b"\x80", b"version https://git-lfs"
REMEDY = "save the weights alone, with torch.save(model.state_dict(), ...)"


@dataclass(frozen=True, eq=False)
class WeightsFile:
    """A file of `--weights` that has been read. Its `parameters` are dense fp32 tensors on the host."""

    path: Path
    network: ConvNetwork
    parameters: dict[str, torch.Tensor]

    @property
    def case_name(self) -> str:
        return f"{self.network.name}-weights=file"


class BadWeights(FatalError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(escaped(f"--weights={path}: {cause}"))


def read_weights(paths: Sequence[Path], networks: Sequence[ConvNetwork] = NETWORKS) -> tuple[WeightsFile, ...]:
    """Read each file and find its network by keys and shapes. Two files of one network are an error."""
    files: dict[str, WeightsFile] = {}
    for path in paths:
        state = _state_dict(path, _load(path))
        network = max(networks, key=lambda one: (_matching_keys(state, one), -len(state.keys() ^ one.shapes.keys())))
        if network.name in files:
            raise BadWeights(path, f"is a second file of {network.name}, after {files[network.name].path}; name one")
        files[network.name] = WeightsFile(path, network, _parameters(path, state, network))
    return tuple(files.values())


def _load(path: Path) -> object:
    """Load a file in the format that its first bytes show, whatever its extension."""
    try:
        if not path.is_file():
            raise BadWeights(path, "is a folder; name the file" if path.is_dir() else "no such file")
        _check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as error:
        raise BadWeights(path, f"cannot be read: {error.strerror}") from error
    if head.startswith(LFS_POINTER):
        raise BadWeights(path, "is a Git LFS pointer, not the weights; run `git lfs pull`")
    if head[4:9] == b"\0\0\0\0{":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise BadWeights(path, f"is truncated or corrupt safetensors: {_first_line(error)}") from error
    if head.startswith((ZIP, PICKLE)):
        return _unpickle(path, zipped=head.startswith(ZIP))
    if head[257:262] == b"ustar":
        raise BadWeights(path, f"is a tar archive, which torch cannot read without running its code; {REMEDY}")
    raise BadWeights(path, "is neither a file of torch.save nor safetensors" if head else "is empty")


def _unpickle(path: Path, zipped: bool) -> object:
    try:
        if zipped:
            _check_archive(path)
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            try:
                return torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                # torch's own message advises loading without `weights_only`. A file may end within a name.
                if (code := re.search(r"GLOBAL (\S+)", str(error))) and (zipped or file.read(1)):
                    raise BadWeights(path, f"needs the code {quoted(code[1])}, which is never run; {REMEDY}") from None
                raise BadWeights(path, "is truncated, corrupt or not what torch.save writes by default") from None
    except FatalError:
        raise
    except Exception as error:
        # A damaged pickle can raise nearly anything.
        raise BadWeights(path, f"is truncated, corrupt or not from torch.save: {_first_line(error)}") from error


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        _check_size(path, sum(member.file_size for member in members))
        if any(member.filename.endswith("/constants.pkl") for member in members):
            raise BadWeights(path, f"is a TorchScript program, and its code is never run; {REMEDY}")
        # torch does not look at the checksums, and can be told to write none.
        if all(member.CRC or not member.file_size for member in members) and (damaged := archive.testzip()):
            raise BadWeights(path, f"is corrupt: the checksum of {quoted(damaged)} is wrong")


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise BadWeights(path, f"holds {size_bytes:,} bytes, over the limit of {MAX_BYTES:,}")


def _state_dict(path: Path, loaded: object) -> dict[object, object]:
    """Find the state dict. Training scripts nest it beside the optimizer's, and DataParallel adds `module.` to keys."""
    if not isinstance(loaded, Mapping):
        raise BadWeights(path, f"holds a {type(loaded).__name__}, not a state dict; {REMEDY}")
    inner = next((loaded[key] for key in WRAPPER_KEYS if isinstance(loaded.get(key), Mapping)), loaded)
    state: dict[object, object] = {}
    for key, value in inner.items():
        bare = re.sub(r"\bmodule\.", "", key) if isinstance(key, str) else key
        if bare in state:
            raise BadWeights(path, f"holds the key {quoted(bare)} both with and without 'module.'")
        state[bare] = value
    return state


def _matching_keys(state: Mapping[object, object], network: ConvNetwork) -> int:
    return sum(_mismatch(state, key, shape) is None for key, shape in network.shapes.items())


def _mismatch(state: Mapping[object, object], key: str, shape: tuple[int, ...]) -> str | None:
    if key not in state:
        return "is missing"
    tensor = state[key]
    if not isinstance(tensor, torch.Tensor):
        return f"holds a {type(tensor).__name__}, not a tensor"
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        return "is not a dense tensor with values"
    return None if tensor.shape == shape else f"has the shape {quoted(list(tensor.shape))}, expected {list(shape)}"


def _parameters(path: Path, state: Mapping[object, object], network: ConvNetwork) -> dict[str, torch.Tensor]:
    def bad(key: object, cause: str) -> BadWeights:
        meant = network.name if _matching_keys(state, network) else " or ".join(known.name for known in NETWORKS)
        return BadWeights(path, f"does not fit torchvision's {meant}: key {quoted(key)} {cause}")

    shapes, parameters = network.shapes, {}
    for key, shape in shapes.items():
        if cause := _mismatch(state, key, shape):
            raise bad(key, cause)
        stored = state[key]
        assert isinstance(stored, torch.Tensor)
        if stored.dtype not in DTYPES:
            raise bad(key, f"is {stored.dtype}, expected fp32, fp16, bf16 or fp64")
        parameters[key] = stored.detach().float().contiguous()
        if not (finite := parameters[key].isfinite()).all():
            raise bad(
                key, f"has values that are NaN or infinite in fp32: {int((~finite).sum()):,} of {finite.numel():,}"
            )
    if extra := [key for key in state if key not in shapes]:
        raise bad(extra[0], "is not one of its parameters")
    return parameters


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:MAX_QUOTE_LENGTH] or type(error).__name__
