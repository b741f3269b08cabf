"""A run's output files are its own: never an earlier run's, and never shared with one that is still going.

pytest.ini loads this as a plugin, which is before pytest refuses an option or loads conftest.py. PYTEST_DONT_REWRITE
"""

import argparse
import fcntl
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from gpuconform.core.files import clear_path, make_folder
from gpuconform.core.outcomes import FatalError
from gpuconform.fleet import summary
from gpuconform.results.record import FILE_NAME

WORKER_VARIABLE = "GPUCONFORM_WORKER"
NOT_A_RUN = (
    *("-h", "--help", "-V", "--version", "--markers", "--cache-show", "--co", "--collect-only", "--collectonly"),
    *("--fixtures", "--funcargs", "--fixtures-per-test", "--setup-only", "--setuponly", "--setup-plan", "--setupplan"),
)


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    config = pluginmanager.get_plugin("pytestconfig")
    if config and WORKER_VARIABLE not in os.environ:
        discard_earlier(list(map(str, config.invocation_params.args)))


def discard_earlier(arguments: Sequence[str]) -> None:
    """Remove what an earlier run left where these arguments point, however wrong the rest of them are."""
    with suppress(ValueError):
        arguments = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *arguments]
    if not set(arguments).isdisjoint(NOT_A_RUN):
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for names in (["--out"], ["--junitxml", "--junit-xml"], ["--alluredir"]):
        parser.add_argument(*names, nargs="?")
    given, _ = parser.parse_known_args(arguments)
    # A run that gets far enough to claim them for itself reports any error.
    with suppress(FatalError, OSError), ExitStack() as claims:
        if given.out is not None and Path(given.out, FILE_NAME).exists():
            claim_results(Path(given.out), claims)
    with suppress(FatalError, OSError), ExitStack() as claims:
        if given.junitxml and Path(given.junitxml).is_file():
            claim_file(Path(given.junitxml), claims)
    with suppress(FatalError, OSError), ExitStack() as claims:
        if given.alluredir and Path(given.alluredir).is_dir():
            claim_allure(Path(given.alluredir), False, claims)


def claim_results(folder: Path, claims: ExitStack) -> Path:
    path = claim_file(folder / FILE_NAME, claims)
    clear_path(folder / summary.FILE_NAME)
    return path


def claim_file(path: Path, claims: ExitStack) -> Path:
    claims.enter_context(_locked(path.parent, path.name, path))
    return clear_path(path)


def claim_allure(folder: Path, clean: bool, claims: ExitStack) -> Path:
    from gpuconform.report.export.allure import begin_results

    claims.enter_context(_locked(folder, "allure", folder))
    return begin_results(folder, clean)


@contextmanager
def _locked(folder: Path, name: str, output: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    make_folder(folder)
    with ExitStack() as held:
        try:
            fcntl.flock(held.enter_context((folder / f".{name}.lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FatalError(f"{output}: another run is writing it; wait for that run, or give each its own") from None
        except OSError:
            # Lustre may be mounted without locks. A folder that cannot be written shows with the output itself.
            pass
        yield
