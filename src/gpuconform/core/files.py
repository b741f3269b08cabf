"""Writing files atomically, and preparing their folders. Every error names the path."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from gpuconform.core.outcomes import FatalError
from gpuconform.core.reading import adapter_of


def write_json(path: Path, content: object) -> None:
    """Write a record with sorted keys and one value a line, so that it diffs well."""
    kind: type = type(content)
    document = json.loads(adapter_of(kind).dump_json(content))
    write_bytes(path, (json.dumps(document, indent=1, sort_keys=True, ensure_ascii=False) + "\n").encode())


def write_bytes(path: Path, content: bytes, mode: int | None = None) -> None:
    """Write atomically, and end the command with a message if that fails."""
    try:
        write_atomically(path, content, mode)
    except OSError as error:
        raise FatalError(f"{path}: cannot be written: {error.strerror}") from error


def write_atomically(path: Path, content: bytes, mode: int | None = None) -> None:
    """Leave either the old file or the new one, whenever the process is killed. A `mode` overrides the umask."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            # Some network and object file systems have no modes, and refuse this.
            with suppress(OSError):
                draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a file's lock while it is read and rewritten, so that two commands cannot lose each other's changes."""
    make_folder(path.parent)
    try:
        with filelock.FileLock(path.with_suffix(".lock")):
            yield
    except OSError as error:
        raise FatalError(f"{path}: cannot be written: {error.strerror}") from error


def clear_path(path: Path) -> Path:
    """Delete an earlier run's output, so that it cannot be mistaken for this run's if this one writes none."""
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
