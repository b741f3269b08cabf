"""The part of a traceback that belongs to a subject."""

import itertools
import sys
import traceback
from types import FrameType, TracebackType

LIBRARIES = ("gpuconform", "torch", "triton", "numpy", *sys.stdlib_module_names)


def subjects_traceback(error: BaseException) -> str:
    """Format an error from the subject's first frame on."""
    start = error.__traceback__
    while start and start.tb_next and _package(start.tb_frame) in ("gpuconform", "contextlib"):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()


def down_to_the_subject(error: BaseException) -> TracebackType | None:
    """Return an error's traceback without the libraries that the subject called, or None if it has no frame there."""
    frames, trimmed = list(traceback.walk_tb(error.__traceback__))[::-1], None
    for frame, line in itertools.dropwhile(lambda entry: _package(entry[0]) in LIBRARIES, frames):
        trimmed = TracebackType(trimmed, frame, frame.f_lasti, line)
    return trimmed


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
