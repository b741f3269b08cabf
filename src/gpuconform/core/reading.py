"""Reading a file that may hold anything. An error names the file and the place."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import pydantic_core

from gpuconform.core.outcomes import FatalError

T = TypeVar("T")

MAX_FILE_BYTES = 512 * 2**20
"""It holds for every command. A standard run leaves about 4 MB for each GPU, and a node may have 56 MIG instances."""


def read_versioned(path: Path, schema: type[T], format_version: int) -> T:
    return validate_versioned(path, read_json(path), schema, format_version)


def validate_versioned(path: Path, document: object, schema: type[T], format_version: int) -> T:
    found = document.get("format_version") if isinstance(document, dict) else None
    if type(found) is not int or found < 1:
        raise FatalError(f"{path}: field format_version is missing or invalid, so this is not a file of gpuconform's")
    if found > format_version:
        raise FatalError(
            f"{path}: field format_version is {found}, but this gpuconform reads up to {format_version}; upgrade"
        )
    try:
        return pydantic.TypeAdapter(schema).validate_json(json.dumps(document, default=str))
    except pydantic.ValidationError as error:
        first, others = error.errors()[0], error.error_count() - 1
        more = f" (and {others} more)" if others else ""
        raise FatalError(f"{path}: field {spell_field(first['loc'])}: {first['msg']}{more}") from error


def read_json(path: Path) -> object:
    """Any Unicode encoding that JSON allows, with or without a byte-order mark, and either kind of line end."""
    try:
        return json.loads(read_bytes(path), object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}{_last_field(error.doc[: error.pos])}"
        raise FatalError(f"{path}: corrupt or truncated at {where}: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise FatalError(f"{path}: corrupt: {error}") from error


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FatalError(f"{path}: cannot be read: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise FatalError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return content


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
    return f", after field {spell_field(path)}" if path else ""


def spell_field(path: Iterable[object]) -> str:
    return " > ".join(map(str, path))
