"""Reading and writing the project's files. An error names the file and the field."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import pydantic_core

from gpuconform.device.cache import write_atomically
from gpuconform.outcomes import Stop

T = TypeVar("T")

LARGEST_FILE_BYTES = 64 * 2**20


def read_file(path: Path, schema: type[T], format_version: int) -> T:
    return validated(path, read_json(path), schema, format_version)


def read_json(path: Path) -> object:
    """Any Unicode encoding that JSON allows, with or without a byte-order mark, and either kind of line end."""
    try:
        return json.loads(read_bytes(path), object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}{_last_field(error.doc[: error.pos])}"
        raise Stop(f"{path}: corrupt or truncated at {where}: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise Stop(f"{path}: corrupt: {error}") from error


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise Stop(f"{path}: cannot be read: {error.strerror}") from error
    if len(content) > LARGEST_FILE_BYTES:
        raise Stop(f"{path}: larger than the limit of {LARGEST_FILE_BYTES // 2**20} MiB")
    return content


def validated(path: Path, document: object, schema: type[T], format_version: int) -> T:
    found = document.get("format_version") if isinstance(document, dict) else None
    if type(found) is not int or found < 1:
        raise Stop(f"{path}: field format_version is missing or invalid, so this is not a file of gpuconform's")
    if found > format_version:
        raise Stop(
            f"{path}: field format_version is {found}, but this gpuconform reads up to {format_version}; upgrade"
        )
    try:
        return pydantic.TypeAdapter(schema).validate_json(json.dumps(document, default=str))
    except pydantic.ValidationError as error:
        first, others = error.errors()[0], error.error_count() - 1
        more = f" (and {others} more)" if others else ""
        raise Stop(f"{path}: field {_spell(first['loc'])}: {first['msg']}{more}") from error


def write_file(path: Path, content: object) -> None:
    """With sorted keys and one value a line, so that it diffs well."""
    document = json.loads(pydantic.TypeAdapter(type(content)).dump_json(content))
    write_bytes(path, (json.dumps(document, indent=1, sort_keys=True, ensure_ascii=False) + "\n").encode())


def write_bytes(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise Stop(f"{path}: cannot be written: {error.strerror}") from error


def clear_path(path: Path) -> Path:
    """Make way for a run's output. However the run ends, nobody may take an earlier one's for its own."""
    make_folder(path.parent)
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise Stop(f"{path}: cannot be replaced: {error.strerror}") from error
    return path.resolve()


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Stop(f"{folder}: cannot be used as a folder: {error.strerror}") from error


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"field {Counter(name for name, _ in pairs).most_common(1)[0][0]} appears twice")
    return fields


def _last_field(readable: str) -> str:
    try:
        node, path = pydantic_core.from_json(readable, allow_partial=True), []
    except ValueError:
        return ""
    while isinstance(node, dict) and node:
        path.append(next(reversed(node)))
        node = node[path[-1]]
    return f", after field {_spell(path)}" if path else ""


def _spell(path: Iterable[object]) -> str:
    return " > ".join(map(str, path))
