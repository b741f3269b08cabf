"""The safetensors files of a checkpoint, and what their headers say."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from gpuconform.core.outcomes import BadFile, quoted
from gpuconform.core.reading import read_json
from gpuconform.workloads.checkpoint.formats.compressed_tensors import SHAPE

SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
NUMBERED_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")
LFS_POINTER = b"version https://git-lfs"
MAX_SHARDS, MAX_TENSORS = 1024, 500_000
DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's header. `values` is set for a layer's pair of N and K, the only data that is read with it."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    values: tuple[int, ...] | None = None

    def as_meta(self) -> torch.Tensor:
        if self.dtype not in DTYPES:
            raise self.error(f"is {self.dtype}, but the formats that are read hold only {', '.join(DTYPES)}")
        if self.values:
            return torch.tensor(self.values, dtype=DTYPES[self.dtype])
        if 0 in self.shape:
            raise self.error(f"is empty, with the shape {quoted(list(self.shape))}")
        return torch.empty(self.shape, dtype=DTYPES[self.dtype], device="meta")

    def load(self) -> torch.Tensor:
        with _opened(self.path) as file:
            tensor: torch.Tensor = file.get_tensor(self.name)
        return tensor

    def error(self, cause: str) -> BadFile:
        return BadFile(self.path, f"tensor {quoted(self.name)} {cause}")


def read_headers(path: Path) -> dict[str, StoredTensor]:
    """Lists the tensors of one file, or of a folder's shards."""
    if path.is_file():
        return _tensors_in([path])
    if not path.is_dir():
        raise BadFile(path, "no such file or folder; a model on a hub must be downloaded first")
    indexes = _files(path, INDEX_SUFFIX)
    if len(indexes) > 1:
        raise BadFile(path, f"holds several indexes, {indexes[0].name} and {indexes[1].name}; keep one")
    return _indexed(indexes[0]) if indexes else _tensors_in(_unindexed(path))


def _files(folder: Path, suffix: str) -> list[Path]:
    """Hidden files are left out: macOS puts a `._` file beside each that it copies."""
    try:
        return sorted(path for path in folder.iterdir() if path.name.endswith(suffix) and path.name[0] != ".")
    except OSError as error:
        raise BadFile(folder, f"cannot be read: {error.strerror}") from error


def _unindexed(folder: Path) -> list[Path]:
    if not (paths := _files(folder, SUFFIX)):
        raise BadFile(folder, f"holds no {SUFFIX} file; pickled weights (.bin, .pt) are not read")
    names = {path.name for path in paths}
    for series in filter(None, map(NUMBERED_SHARD.fullmatch, sorted(names))):
        number, count = int(series[2]), int(series[4])
        for neighbour in (number - 1, number + 1):
            name = f"{series[1]}{neighbour:0{len(series[2])}}{series[3]}"
            # A series that counts from 0 ends one short of its count.
            from_zero = f"{series[1]}{0:0{len(series[2])}}{series[3]}" in names
            if 1 <= neighbour <= count - from_zero and name not in names:
                raise BadFile(folder, f"the shard {name} is missing")
    return paths


def _indexed(index: Path) -> dict[str, StoredTensor]:
    document = read_json(index) if index.is_file() else None
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise BadFile(index, "field weight_map must give the name of a file for each tensor")
    shards, present = sorted(set(weight_map.values())), {path.name for path in _files(index.parent, SUFFIX)}
    for shard in shards:
        if shard not in present:
            raise BadFile(index, f"field weight_map names the shard {quoted(shard)}, which is not in this folder")
    tensors = _tensors_in([index.parent / shard for shard in shards])
    for name, shard in weight_map.items():
        if name not in tensors or tensors[name].path.name != shard:
            raise BadFile(index, f"field weight_map puts tensor {quoted(name)} in {shard}, which lacks it")
    return tensors


def _tensors_in(paths: Collection[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        if len(paths) > MAX_SHARDS:
            raise BadFile(path.parent, f"has {len(paths):,} shards, over the limit of {MAX_SHARDS:,}")
        with _opened(path) as file:
            names = file.keys()
            if len(tensors) + len(names) > MAX_TENSORS:
                raise BadFile(path, f"takes the checkpoint over the limit of {MAX_TENSORS:,} tensors")
            for name in names:
                if name in tensors:
                    raise tensors[name].error(f"is in {path.name} too; name one file, or keep one model in a folder")
                tensors[name] = _described(file, path, name)
    return tensors


def _described(file: Any, path: Path, name: str) -> StoredTensor:
    header = file.get_slice(name)
    dtype, shape = header.get_dtype(), tuple(header.get_shape())
    is_size = name.rpartition(".")[2] == SHAPE and shape == (2,) and dtype in ("I32", "I64")
    return StoredTensor(path, name, dtype, shape, tuple(file.get_tensor(name).tolist()) if is_size else None)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise BadFile(path, "is not a file, or is a link to one that is gone")
    try:
        # The library would report a file that it may not read as one that does not exist.
        with path.open("rb") as raw:
            if raw.read(len(LFS_POINTER)) == LFS_POINTER:
                raise BadFile(path, "is a Git LFS pointer, not the weights; run `git lfs pull`")
        with safe_open(path, framework="pt") as file:
            yield file
    except OSError as error:
        raise BadFile(path, f"cannot be read: {error.strerror or error}") from error
    except SafetensorError as error:
        raise BadFile(path, f"truncated, corrupt or not safetensors: {str(error)[:300]}") from error
