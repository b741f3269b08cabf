"""Keeping Python's garbage collector off the imported libraries, whose scans take a quarter of a short run."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(module: str) -> Iterator[None]:
    """Surround the first import of a large library. The collector pauses, and never scans what exists by the end.

    Garbage made inside is never freed, so no tensor and none of a user's code belongs there.
    """
    if module in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # Python's last collections would scan all that is imported later.
        atexit.register(gc.freeze)
