"""Which files a run's verdicts depend on, and telling whether they have changed."""

import hashlib
import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from gpuconform.runner.suite import PACKAGE, ROOT

SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".ptx", ".cubin", ".so", ".wgsl")
MAX_ENTRIES_SEARCHED = 5000
MAX_HASHED_BYTES = 16 * 2**20


def fingerprint(path: Path) -> str:
    """Hash a file. A large one, such as a checkpoint, is known by its size and modification time."""
    try:
        status = path.stat()
        if status.st_size > MAX_HASHED_BYTES or not stat.S_ISREG(status.st_mode):
            return f"{status.st_size} bytes at {int(status.st_mtime)}"
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    except OSError:
        return "unreadable"


def suite_fingerprint() -> str:
    """Hash the suite's own code, which in a clone changes while the version stays."""
    sources = sources_near([PACKAGE, ROOT / "tests", ROOT / "fixtures"])
    return hashlib.sha256("".join(sorted(map(fingerprint, sources))).encode()).hexdigest()[:16]


def sources_near(folders: Iterable[Path]) -> list[Path]:
    """List the source files in and below these folders, nearest first. One of them may be a whole home folder."""
    return [path for path in islice(_breadth_first(folders), MAX_ENTRIES_SEARCHED) if path.suffix in SOURCE_SUFFIXES]


def _breadth_first(folders: Iterable[Path]) -> Iterator[Path]:
    waiting = deque(seen := dict.fromkeys(folders))
    while waiting:
        with suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in ("__pycache__", "site-packages", "dist-packages"):
                    continue
                yield (path := Path(entry.path))
                if entry.is_dir(follow_symlinks=False) and path not in seen:
                    waiting.append(path)


def files_named_by(option: str) -> list[Path]:
    """List the files of an option such as `--checkpoint=/a/b`: all those of a folder, or a file and its config."""
    path = Path(option.partition("=")[2])
    if not path.is_absolute():
        return []
    beside = path.glob("[!.]*") if path.is_dir() else [path, path.with_name("config.json")]
    return [file for file in beside if file.is_file()]
