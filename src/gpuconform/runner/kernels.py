"""Loading subjects: the built-in ones, those of installed packages, and those that `--kernels` names."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from importlib import metadata
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

import pytest

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device.discovery import Device
from gpuconform.operators.subjects import DEVICE_KINDS, Subject, registered
from gpuconform.runner.fingerprints import sources_near
from gpuconform.runner.suite import ROOT

ENTRY_POINTS = "gpuconform.kernels"
PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", ".git")


def load_subjects(sources: Sequence[str], device: Device, level: Level) -> tuple[str, ...]:
    """Load all subjects, and return the files that the user's may come from."""
    from gpuconform import built_in
    from gpuconform.probes.catalogue import require_distinct_ids

    if device.is_cuda and level == Level.DEEP:
        built_in.register_inductor()
    known, own = {name.partition(".")[0] for name in sys.modules} | sys.stdlib_module_names, []
    for source in dict.fromkeys(sources):
        own += (subjects := _load(f"--kernels={source}", partial(_import, source)))
        if not subjects:
            raise FatalError(
                f"--kernels={source} registers no subject; decorate a function with gpuconform.conv2d or the like"
            )
        # The built-in subjects would otherwise make a green run in which the user's own never ran.
        if not any(device.kind in subject.devices for subject in subjects):
            problem = f"no subject of --kernels={source} lists {device.kind!r} among its devices"
            raise FatalError(f"nothing was checked: {problem}", ExitCode.NOTHING_CHECKED)
    for entry_point in metadata.entry_points(group=ENTRY_POINTS):
        own += _load(f"the {ENTRY_POINTS} entry point {entry_point.name} = {entry_point.value}", entry_point.load)
    files = _files_behind(own, known)
    try:
        require_distinct_ids(registered(None, device.kind))
    except ValueError as error:
        raise FatalError(str(error)) from None
    # pytest would take a user's module for the suite's own file of that name, and run its tests in their place.
    for path in (ROOT / "tests").glob("*.py"):
        sys.modules.pop(f"tests.{path.stem}", None)
    return files


def _files_behind(subjects: Sequence[Subject], known_packages: Collection[str]) -> tuple[str, ...]:
    """List the modules that loading has imported, and the sources that a subject could read or import later."""

    def files_of(names: Iterable[str]) -> list[Path]:
        # Asking a lazy module for an attribute would import more.
        found = (inspect.getattr_static(sys.modules.get(name), "__file__", None) for name in names)
        return [Path(file).absolute() for file in found if isinstance(file, str)]

    homes = files_of(getattr(subject.function, "__module__", "") for subject in subjects)
    imported = files_of([name for name in list(sys.modules) if name.partition(".")[0] not in known_packages])
    local = [path for path in (*homes, *imported) if {"site-packages", "dist-packages"}.isdisjoint(path.parts)]
    folders = [*(path.parent for path in (*homes, *local)), *map(_project_of, local)]
    return tuple(map(str, dict.fromkeys([*imported, *sources_near(folders)])))


def absolute(source: str) -> str:
    """Return a file's full path, so that a printed command works from any folder. A module's name stays as it is."""
    return str(Path(source).resolve()) if _is_file(source) else source


def _is_file(source: str) -> bool:
    return source.endswith(".py") or "/" in source


def _import(source: str) -> ModuleType:
    if not _is_file(source):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source)
    if not (path.is_file() and path.suffix == ".py"):
        raise FileNotFoundError("there is no such Python file")
    root = _import_root(path)
    sys.path += map(str, dict.fromkeys([root, path.parent, _project_of(path), Path.cwd()]))
    parts = path.relative_to(root).with_suffix("").parts
    if all(part.isidentifier() for part in parts) and _is_found_in(root, parts[0]):
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    # Another module has its name, so its folder becomes a package of a new one.
    package = ModuleType(f"kernels_{len(sys.modules)}")
    package.__path__ = [str(path.parent)]
    sys.modules[package.__name__] = package
    loader = SourceFileLoader(f"{package.__name__}.{path.stem.replace('.', '_')}", source)
    sys.modules[loader.name] = module = importlib.util.module_from_spec(ModuleSpec(loader.name, loader, origin=source))
    module.__file__ = source
    loader.exec_module(module)
    return module


def _project_of(path: Path) -> Path:
    """Return the nearest folder above a file that looks like a repository's root, or else the file's own."""
    for folder in path.parents:
        if any((folder / name).exists() for name in PROJECT_FILES) or path.is_relative_to(folder / "tests"):
            return folder
    return path.parent


def _import_root(path: Path) -> Path:
    """Return the folder that a file's dotted name starts from."""
    project = _project_of(path)
    if (path.parent / "__init__.py").exists() and not path.is_relative_to(project / "tests"):
        return next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    return project / "src" if path.is_relative_to(project / "src") else project


def _is_found_in(folder: Path, name: str) -> bool:
    if name.startswith("__") or not (spec := importlib.util.find_spec(name)):
        return False
    places = list(spec.submodule_search_locations or [spec.origin or ""])
    return Path(places[0]).resolve().parent == folder


def _load(name: str, load: Callable[[], object]) -> list[Subject]:
    def everything() -> list[Subject]:
        return [subject for kind in DEVICE_KINDS for subject in registered(None, kind)]

    from gpuconform.device import torch_state

    before = set(map(id, everything()))
    changes: torch_state.Changes = {}
    try:
        with torch_state.applied(changes):
            module = load()
    except (pytest.skip.Exception, pytest.fail.Exception) as reason:
        problem = f"nothing was checked: {name} asks pytest to go no further: {reason}"
        raise FatalError(problem, ExitCode.NOTHING_CHECKED) from None
    except (Exception, SystemExit) as error:
        ours = (str(Path(__file__).parents[1]), "<frozen", str(Path(importlib.__file__).parent))
        theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
        where = f" at {theirs[0].filename}:{theirs[0].lineno}" if theirs else ""
        raise FatalError(f"{name} failed to import{where}: {type(error).__name__}: {error}") from error
    subjects = [subject for subject in everything() if id(subject) not in before]
    for subject in subjects:
        subject.torch_changes.update(changes)
    # An earlier file may have imported this one.
    home = getattr(module, "__name__", "")
    return subjects or [subject for subject in everything() if getattr(subject.function, "__module__", None) == home]
