"""A run's output files, which are never an earlier run's and never shared with one that is still going.

pytest.ini loads this plugin, so it acts before pytest refuses an option or loads conftest.py. PYTEST_DONT_REWRITE
"""

import argparse
import fcntl
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from gpuconform.core.files import clear_path, make_folder, write_bytes
from gpuconform.core.outcomes import FatalError
from gpuconform.fleet import summary
from gpuconform.report.export import prometheus
from gpuconform.report.export.junit import junit_xml
from gpuconform.results.record import FILE_NAME, RunRecord

WORKER_VARIABLE = "GPUCONFORM_WORKER"
IN_OUT = (prometheus.FILE_NAME, summary.FILE_NAME, FILE_NAME)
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
    resumes = any(argument.partition("=")[0] == "--resume" for argument in arguments)
    # A run that gets far enough to lock them for itself reports any error.
    with suppress(FatalError, OSError), ExitStack() as locks:
        if given.out is not None and not resumes and any(Path(given.out, name).exists() for name in IN_OUT):
            lock_results(Path(given.out), locks)
    with suppress(FatalError, OSError), ExitStack() as locks:
        if given.junitxml and Path(given.junitxml).is_file():
            lock_file(Path(given.junitxml), locks)
    with suppress(FatalError, OSError), ExitStack() as locks:
        if given.alluredir and Path(given.alluredir).is_dir():
            lock_allure(Path(given.alluredir), False, locks)


def take_over_outputs(config: pytest.Config) -> list[Callable[[RunRecord], None]]:
    """Clear and lock every output of the run, and return the functions that write them from its finished record.

    `--junitxml` and `--alluredir` are taken from their own plugins, so that both agree with the run's exit code.
    """
    exports: list[Callable[[RunRecord], None]] = []
    config.add_cleanup((locks := ExitStack()).close)
    if config.option.out is not None:
        results = lock_results(config.option.out, locks, config.option.resume)
        exports.append(lambda _: summary.write_summary(results))
    if junit := config.getoption("xmlpath", None):
        config.option.xmlpath = None
        exports.append(partial(_write_junit, lock_file(Path(junit), locks)))
    if folder := config.getoption("allure_report_dir", None):
        from gpuconform.report.export.allure import write_results

        _silence_allure_pytest(config)
        exports.append(partial(write_results, lock_allure(Path(folder), config.option.clean_alluredir, locks)))
    return exports


def lock_results(folder: Path, locks: ExitStack, resumes: bool = False) -> Path:
    locks.enter_context(_locked(folder, FILE_NAME, folder / FILE_NAME))
    for name in () if resumes and (folder / FILE_NAME).exists() else IN_OUT:
        clear_path(folder / name)
    return folder.resolve() / FILE_NAME


def lock_file(path: Path, locks: ExitStack) -> Path:
    locks.enter_context(_locked(path.parent, path.name, path))
    return clear_path(path)


def lock_allure(folder: Path, clean: bool, locks: ExitStack) -> Path:
    from gpuconform.report.export.allure import begin_results

    locks.enter_context(_locked(folder, "allure", folder))
    return begin_results(folder, clean)


@contextmanager
def _locked(folder: Path, name: str, output: Path) -> Iterator[None]:
    """Hold a lock that also ends with the process, however that ends."""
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


def _silence_allure_pytest(config: pytest.Config) -> None:
    """Switch it off in the workers too, or each would clean the folder. They parse the arguments, and the last wins."""
    config.option.allure_report_dir = None
    arguments = list(config.invocation_params.args)
    arguments.insert(arguments.index("--") if "--" in arguments else len(arguments), "--alluredir=")
    config.invocation_params = replace(config.invocation_params, args=tuple(arguments))


def _write_junit(path: Path, run: RunRecord) -> None:
    write_bytes(path, junit_xml(run))
