"""Where the suite and its baselines are, in a checkout or in an installed package, and how to start it."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from gpuconform.core.outcomes import FatalError

PACKAGE = Path(__file__).resolve().parents[1]
INSTALLED = (PACKAGE / "_suite").is_dir()
ROOT = PACKAGE / "_suite" if INSTALLED else PACKAGE.parents[1]

OPTIONS_THAT_TAKE_A_TEST = ("--deselect", "--ignore", "-k")
OPTIONS_THAT_TAKE_A_PATH = ("--out", "--baselines", "--kernels", "--checkpoint", "--weights")


def baseline_folders(chosen: Path | None, must_exist: bool = True) -> list[Path]:
    """Later folders take precedence, and a refresh writes to the last. That is never inside an installed package."""
    if chosen is not None:
        # A mistyped folder would otherwise switch off every gate that waits for a baseline.
        if not chosen.is_dir() and (must_exist or chosen.exists()):
            raise FatalError(f"--baselines={chosen}: no such folder; `{command('baseline', 'refresh')}` can make one")
        return [chosen]
    if not INSTALLED:
        return [ROOT / "baselines"]
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return [ROOT / "baselines", data / "gpuconform" / "baselines"]


def command(*arguments: str) -> str:
    """A command line of ours to paste into a shell, whether or not this environment is activated there."""
    script = shutil.which("gpuconform")
    on_path = script is not None and Path(script).parent == Path(sys.executable).parent
    return shlex.join([*(["gpuconform"] if on_path else [sys.executable, "-m", "gpuconform"]), *arguments])


def run_suite(arguments: Sequence[str]) -> int:
    """Run pytest on the suite from the current folder, whose own pytest files play no part."""
    if INSTALLED:
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    import pytest

    from gpuconform.runner.outputs import discard_earlier

    # pytest refuses a bad value of its own options before it loads any plugin.
    discard_earlier(arguments)
    arguments = with_paths_attached(arguments)
    located = [
        str(ROOT / argument) if _names_tests(argument) and before not in OPTIONS_THAT_TAKE_A_TEST else argument
        for before, argument in zip(["", *arguments], arguments, strict=False)
    ]
    tests = [str(ROOT / "tests")] if located == list(arguments) else []
    no_cache = ["-p", "no:cacheprovider"] if INSTALLED else []
    return pytest.main(["-c", str(ROOT / "pytest.ini"), f"--rootdir={ROOT}", *no_cache, *tests, *located])


def with_paths_attached(arguments: Sequence[str]) -> list[str]:
    """Before it knows our options, pytest takes a path after one for a test path, and loads the conftest.py there."""
    joined: list[str] = []
    for argument in arguments:
        attached = joined and joined[-1] in OPTIONS_THAT_TAKE_A_PATH and not argument.startswith("-")
        joined.append(f"{joined.pop()}={argument}" if attached else argument)
    return joined


def _names_tests(argument: str) -> bool:
    return argument.startswith("tests/test_")
