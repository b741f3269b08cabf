"""Where the suite and its baselines are, in a checkout or in an installed package, and how to start it."""

import configparser
import hashlib
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from gpuconform.core.outcomes import FatalError
from gpuconform.runner.startup import importing

PACKAGE = Path(__file__).resolve().parents[1]
INSTALLED = (PACKAGE / "_suite").is_dir()
ROOT = PACKAGE / "_suite" if INSTALLED else PACKAGE.parents[1]

OPTIONS_THAT_TAKE_A_TEST = ("--deselect", "--ignore", "-k")


def baseline_folders(chosen: Path | None, must_exist: bool = True) -> list[Path]:
    """List the folders of baselines. Later ones win. A refresh writes to the last, which is never in site-packages."""
    if chosen is not None:
        # A mistyped folder would otherwise switch off every gate that waits for a baseline.
        if not chosen.is_dir() and (must_exist or chosen.exists()):
            raise FatalError(f"--baselines={chosen}: no such folder; `{command('baseline', 'refresh')}` can make one")
        return [chosen]
    if not INSTALLED:
        return [ROOT / "baselines"]
    return [ROOT / "baselines", platformdirs.user_data_path("gpuconform") / "baselines"]


def command(*arguments: str) -> str:
    """Return a command line of ours to paste into a shell, whether or not this environment is activated there."""
    script = shutil.which("gpuconform")
    on_path = script is not None and Path(script).parent == Path(sys.executable).parent
    return shlex.join([*(["gpuconform"] if on_path else [sys.executable, "-m", "gpuconform"]), *arguments])


def run_suite(arguments: Sequence[str]) -> int:
    """Run pytest on the suite from the current folder, whose own pytest files play no part."""
    if INSTALLED:
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    with importing("pytest"):
        import pytest

        from gpuconform.runner.outputs import discard_earlier

    # pytest refuses a bad value of its own options before it loads any plugin.
    discard_earlier(arguments)
    arguments = with_paths_attached(arguments)
    # `tests/test_conv.py` means the suite's own file, from any folder.
    rooted = [
        str(ROOT / argument) if _names_tests(argument) and before not in OPTIONS_THAT_TAKE_A_TEST else argument
        for before, argument in zip(["", *arguments], arguments, strict=False)
    ]
    tests = [str(ROOT / "tests")] if rooted == list(arguments) else []
    # `--lf` remembers each working folder's failures, and never in site-packages.
    cache = platformdirs.user_cache_path("gpuconform") / "pytest" / hashlib.sha256(bytes(Path.cwd())).hexdigest()[:16]
    caching = [] if any("no:cacheprovider" in one for one in arguments) else [f"--override-ini=cache_dir={cache}"]
    return pytest.main(["-c", str(ROOT / "pytest.ini"), f"--rootdir={ROOT}", *caching, *tests, *rooted])


def with_paths_attached(arguments: Sequence[str]) -> list[str]:
    """Write `--out DIR` as `--out=DIR`, and likewise for each of `path_options` in pytest.ini.

    Before it knows our options, pytest takes a path after one for a test path, and loads the conftest.py there.
    """
    (ini := configparser.ConfigParser()).read(ROOT / "pytest.ini", encoding="utf-8")
    options = ini["gpuconform"]["path_options"].split()
    joined: list[str] = []
    for argument in arguments:
        is_path = joined and joined[-1] in options and not argument.startswith("-")
        joined.append(f"{joined.pop()}={argument}" if is_path else argument)
    return joined


def _names_tests(argument: str) -> bool:
    return argument.startswith("tests/test_")
