"""Reading files that may hold anything. Every error names the file and the place in it."""

import functools
import json
import stat
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, TypeVar

import pydantic
import pydantic_core

from gpuconform.core.outcomes import FatalError

MAX_FILE_BYTES = 512 * 2**20
"""No larger file is read. A standard run leaves about 4 MB for each GPU, and a node may have 56 MIG instances."""


class Versioned(Protocol):
    @property
    def format_version(self) -> int: ...


T = TypeVar("T", bound=Versioned)

adapter_of = functools.cache(pydantic.TypeAdapter[Any])


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FatalError(f"{path}: cannot be read: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise FatalError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return content


def require_regular_file(path: Path) -> Path:
    """Refuse a pipe or a device, which a search of a folder may find and whose reading might never end."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise FatalError(f"{path}: not a regular file")
    except OSError as error:
        raise FatalError(f"{path}: cannot be read: {error.strerror}") from error
    return path


def read_json(path: Path) -> object:
    """Parse a JSON file in any Unicode encoding, and refuse a field that appears twice."""
    try:
        return json.loads(read_bytes(path), object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}{_last_field(error.doc[: error.pos])}"
        raise FatalError(f"{path}: corrupt or truncated at {where}: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise FatalError(f"{path}: corrupt: {error}") from error


def read_versioned(path: Path, schema: type[T], format_version: int) -> T:
    """Read one of gpuconform's own JSON files, of this `format_version` or an earlier one."""
    return validate_versioned(path, read_json(path), schema, format_version)


def read_large_versioned(path: Path, schema: type[T], format_version: int) -> T:
    """Read as `read_versioned` does, several times faster, but without looking for a field that appears twice."""
    content = read_bytes(path)
    try:
        parsed: T = adapter_of(schema).validate_json(content.decode(json.detect_encoding(content)))
    except ValueError as error:
        # Broken syntax or a newer format is a better explanation than the first field that does not fit.
        _require_version(path, _version_in(read_json(path)), format_version)
        raise _schema_error(path, error) from error
    _require_version(path, parsed.format_version, format_version)
    return parsed


def validate_versioned(path: Path, document: object, schema: type[T], format_version: int) -> T:
    """Check a document that was parsed from `path` against its schema."""
    _require_version(path, _version_in(document), format_version)
    try:
        # Only from JSON does a strict schema take an object for a dataclass, and an array for a tuple.
        parsed: T = adapter_of(schema).validate_json(json.dumps(document, default=str))
    except pydantic.ValidationError as error:
        raise _schema_error(path, error) from error
    return parsed


def _version_in(document: object) -> object:
    return document.get("format_version") if isinstance(document, dict) else None


def _require_version(path: Path, found: object, newest: int) -> None:
    if type(found) is not int or found < 1:
        raise FatalError(f"{path}: field format_version is missing or invalid, so this is not a file of gpuconform's")
    if found > newest:
        raise FatalError(f"{path}: field format_version is {found}, but this gpuconform reads up to {newest}; upgrade")


def _schema_error(path: Path, error: ValueError) -> FatalError:
    if not isinstance(error, pydantic.ValidationError):
        return FatalError(f"{path}: corrupt: {error}")
    first, others = error.errors()[0], error.error_count() - 1
    more = f" (and {others} more)" if others else ""
    return FatalError(f"{path}: field {_field_path(first['loc'])}: {first['msg']}{more}")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"field {Counter(name for name, _ in pairs).most_common(1)[0][0]} appears twice")
    return fields


def _last_field(valid_prefix: str) -> str:
    """Name the last field before a syntax error."""
    try:
        node, path = pydantic_core.from_json(valid_prefix, allow_partial=True), []
    except ValueError:
        return ""
    while isinstance(node, dict) and node:
        path.append(next(reversed(node)))
        node = node[path[-1]]
    return f", after field {_field_path(path)}" if path else ""


def _field_path(keys: Iterable[object]) -> str:
    return " > ".join(map(str, keys))
