import json
import shlex
import sys
from dataclasses import asdict
from typing import NoReturn

import click

from gpuconform.core.outcomes import ExitCode, escaped

DISTRIBUTIONS = {"pynvml": "nvidia-ml-py"}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each GPU's raw readings.")
def doctor(as_json: bool) -> None:
    """Show the stack, each GPU's health, and what the install lacks.

    It takes seconds, puts no load on a GPU and changes no setting.

    \b
    Exit codes: 0 nothing critical, 5 no GPU to judge, 6 a GPU's sensors
    could not be read at all, 7 a critical fault of a GPU or of the install.
    """
    try:
        from gpuconform.doctor.examination import examine
        from gpuconform.doctor.summary import summary_lines
    except ImportError as error:
        _report_missing_package(error, as_json)
    examination = examine()
    click.echo(json.dumps(asdict(examination), indent=1) if as_json else "\n".join(summary_lines(examination)))
    sys.exit(examination.exit_code)


def _report_missing_package(error: ImportError, as_json: bool) -> NoReturn:
    """Reports that one of the few packages that the doctor itself needs is missing, in the doctor's own format."""
    module = (error.name or "gpuconform").partition(".")[0]
    reinstall = ["install", "--force-reinstall", DISTRIBUTIONS.get(module, module)]
    pip = [sys.executable, "-m", "pip", *(["check"] if module == "gpuconform" else reinstall)]
    message, step = f"nothing else was examined: {error}", f"`{shlex.join(pip)}`"
    finding = {"device": "machine", "topic": "packages", "severity": "critical", "message": message, "next_step": step}
    document = {"exit_code": ExitCode.UNFIT, "findings": [finding], "format_version": 1}
    click.echo(json.dumps(document, indent=1) if as_json else escaped(f"gpuconform doctor: {message}; next: {step}"))
    sys.exit(ExitCode.UNFIT)
