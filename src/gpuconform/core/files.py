"""Reading and writing the project's files. An error names the file and the field."""

import json
import os
from pathlib import Path
from typing import TypeVar

import pydantic

from gpuconform.core.outcomes import FatalError
from gpuconform.core.reading import read_json, spell_field

T = TypeVar("T")


def read_file(path: Path, schema: type[T], format_version: int) -> T:
    return validated(path, read_json(path), schema, format_version)


def validated(path: Path, document: object, schema: type[T], format_version: int) -> T:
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


def write_file(path: Path, content: object) -> None:
    """With sorted keys and one value a line, so that it diffs well."""
    document = json.loads(pydantic.TypeAdapter(type(content)).dump_json(content))
    write_bytes(path, (json.dumps(document, indent=1, sort_keys=True, ensure_ascii=False) + "\n").encode())


def write_bytes(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise FatalError(f"{path}: cannot be written: {error.strerror}") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the new one, whenever the process is killed."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def clear_path(path: Path) -> Path:
    """Make way for a run's output. However the run ends, nobody may take an earlier one's for its own."""
    make_folder(path.parent)
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise FatalError(f"{path}: cannot be replaced: {error.strerror}") from error
    return path.resolve()


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FatalError(f"{folder}: cannot be used as a folder: {error.strerror}") from error
