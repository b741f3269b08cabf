"""Where compiled code is kept: never in the installed package."""

import atexit
import functools
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

RUN_FOLDER_VARIABLE = "GPUCONFORM_RUN_FOLDER"
"""Names a folder that lasts for one run, in which its workers share what they compile."""


@functools.cache
def cache_dir() -> Path:
    """Return the user's cache folder, or a temporary one where the home folder is read-only, as on many clusters."""
    # RuntimeError: a container's user may have no home at all.
    with suppress(OSError, RuntimeError):
        if os.access(path := platformdirs.user_cache_path("gpuconform", ensure_exists=True), os.W_OK):
            return path
    path = Path(tempfile.mkdtemp(prefix="gpuconform-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path
