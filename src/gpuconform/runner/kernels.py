"""Loading subjects: the built-in ones, those of installed packages, and those that `--kernels` names."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device.discovery import Device
from gpuconform.operators.subjects import DEVICE_KINDS, Subject, registered

ENTRY_POINTS = "gpuconform.kernels"


def load_subjects(sources: Sequence[str], device: Device, level: Level) -> None:
    from gpuconform import built_in

    if device.is_cuda and level == Level.DEEP:
        built_in.register_inductor()
    for source in dict.fromkeys(sources):
        subjects = _load(f"--kernels={source}", partial(_import, source))
        if not subjects:
            raise FatalError(
                f"--kernels={source} registers no subject; decorate a function with gpuconform.conv2d or the like"
            )
        # The built-in subjects would otherwise make a green run in which the user's own never ran.
        if not any(device.kind in subject.devices for subject in subjects):
            problem = f"no subject of --kernels={source} lists {device.kind!r} among its devices"
            raise FatalError(f"nothing was checked: {problem}", ExitCode.NOTHING_CHECKED)
    for entry_point in metadata.entry_points(group=ENTRY_POINTS):
        _load(f"the {ENTRY_POINTS} entry point {entry_point.name} = {entry_point.value}", entry_point.load)


def absolute(source: str) -> str:
    """Return a file's full path, so that a printed command works from any folder. A module's name stays as it is."""
    return str(Path(source).resolve()) if _is_file(source) else source


def _is_file(source: str) -> bool:
    return source.endswith(".py") or "/" in source


def _import(source: str) -> None:
    if not _is_file(source):
        sys.path.append(str(Path.cwd()))
        importlib.import_module(source)
        return
    path = Path(source)
    spec = importlib.util.spec_from_file_location(f"kernels_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError("there is no such Python file")
    sys.path.append(str(path.parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _load(name: str, load: Callable[[], object]) -> list[Subject]:
    def everything() -> list[Subject]:
        return [subject for kind in DEVICE_KINDS for subject in registered(None, kind)]

    from gpuconform.device import torch_state

    before = set(map(id, everything()))
    changes: torch_state.Changes = {}
    try:
        with torch_state.applied(changes):
            load()
    except (Exception, SystemExit) as error:
        ours = (str(Path(__file__).parents[1]), "<frozen", str(Path(importlib.__file__).parent))
        theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
        where = f" at {theirs[0].filename}:{theirs[0].lineno}" if theirs else ""
        raise FatalError(f"{name} failed to import{where}: {type(error).__name__}: {error}") from error
    subjects = [subject for subject in everything() if id(subject) not in before]
    for subject in subjects:
        subject.torch_changes.update(changes)
    return subjects
