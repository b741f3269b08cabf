"""Taking over `--junitxml` and `--alluredir`, so that both come from the run's record and agree with its exit code.

The summary beside results.json is written with them, once the run has ended.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from gpuconform.core.files import write_bytes
from gpuconform.fleet.summary import write_summary
from gpuconform.report.export.junit import junit_xml
from gpuconform.results.record import RunRecord
from gpuconform.runner.outputs import claim_allure, claim_file, claim_results


def take_exports(config: pytest.Config) -> list[Callable[[RunRecord], None]]:
    """Clears every output of the run, and keeps other runs out of them until this one ends."""
    exports: list[Callable[[RunRecord], None]] = []
    config.add_cleanup((claims := ExitStack()).close)
    if config.option.out is not None:
        results = claim_results(config.option.out, claims)
        exports.append(lambda _: write_summary(results))
    if junit := config.getoption("xmlpath", None):
        config.option.xmlpath = None
        exports.append(partial(_write_junit, claim_file(Path(junit), claims)))
    if folder := config.getoption("allure_report_dir", None):
        from gpuconform.report.export.allure import write_results

        _silence_allure_pytest(config)
        exports.append(partial(write_results, claim_allure(Path(folder), config.option.clean_alluredir, claims)))
    return exports


def _silence_allure_pytest(config: pytest.Config) -> None:
    """In the workers too, each of which would clean the folder. They parse the arguments anew, and the last wins."""
    config.option.allure_report_dir = None
    arguments = list(config.invocation_params.args)
    arguments.insert(arguments.index("--") if "--" in arguments else len(arguments), "--alluredir=")
    config.invocation_params = replace(config.invocation_params, args=tuple(arguments))


def _write_junit(path: Path, run: RunRecord) -> None:
    write_bytes(path, junit_xml(run))
