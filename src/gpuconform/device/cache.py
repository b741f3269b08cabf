"""Where compiled code is kept between runs: never in the installed package."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


@functools.cache
def cache_dir() -> Path:
    """The user's cache folder, or a temporary one where the home folder is read-only."""
    try:
        path = cache_home() / "gpuconform"
        path.mkdir(parents=True, exist_ok=True)
        if os.access(path, os.W_OK):
            return path
    except (OSError, RuntimeError):
        pass
    path = Path(tempfile.mkdtemp(prefix="gpuconform-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path
