"""Finding a fleet's results files, and reading those that can be read."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuconform.core.outcomes import FatalError, escaped
from gpuconform.device import host
from gpuconform.device.processes import Pool
from gpuconform.fleet.summary import RunSummary, stored_summary, summarize
from gpuconform.results.record import FILE_NAME

MIN_FILES_FOR_POOL, MAX_READERS = 32, 4


def gather(sources: Sequence[Path]) -> dict[Path, RunSummary | str]:
    """Map each results file in or under `sources` to its summary, or to the reason that it cannot be read."""
    for source in sources:
        if not os.path.lexists(source):
            raise FatalError(escaped(f"{source}: no such file or folder"))
    found: dict[Path, RunSummary | str] = {}
    seen: set[str] = set()
    paths = [path for source in sources for path in _search(source, seen, found)]
    found |= {path: run for path in paths if (run := stored_summary(path))}
    unsummarized = [path for path in paths if path not in found]
    readers = min(MAX_READERS, host.cores())
    if readers == 1 or len(unsummarized) < MIN_FILES_FOR_POOL:
        found.update(zip(unsummarized, map(_read, unsummarized), strict=True))
    else:
        with Pool(readers) as pool:
            found.update(zip(unsummarized, pool.map(_read, unsummarized), strict=True))
    return dict(sorted(found.items()))


def _search(source: Path, seen: set[str], unreadable: dict[Path, RunSummary | str]) -> Iterator[Path]:
    """Yield the results files in or under `source`. Links are followed, and each folder is visited once."""

    def is_new(path: str | Path) -> bool:
        before = len(seen)
        seen.add(os.path.realpath(path))
        return len(seen) > before

    def note(error: OSError) -> None:
        unreadable[Path(error.filename, FILE_NAME)] = f"{error.filename}: cannot be searched: {error.strerror}"

    if not source.is_dir():
        yield from filter(is_new, [source])
        return
    for folder, folders, files in os.walk(source, onerror=note, followlinks=True):
        if not is_new(folder):
            folders.clear()
        elif FILE_NAME in files:
            yield from filter(is_new, [Path(folder, FILE_NAME)])
        folders.sort()


def _read(path: Path) -> RunSummary | str:
    try:
        return summarize(path)
    except FatalError as error:
        return str(error)
