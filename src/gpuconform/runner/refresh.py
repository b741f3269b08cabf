"""What the baseline commands ask of the suite: to measure, which measuring tests it has, and what `-k` selects."""

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pydantic
import pytest
from _pytest.mark.expression import Expression

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device.processes import as_child, run_captured, run_child
from gpuconform.results.baselines.pooling import MeasuringTest, require_clean_run
from gpuconform.results.record import FILE_NAME, CheckRecord, RunRecord, read_run
from gpuconform.runner import progress
from gpuconform.runner.collection import arguments_of, claim_of, for_keyword, is_measurement

RUN = (sys.executable, "-m", "gpuconform", "run")
LISTING = pydantic.TypeAdapter(list[MeasuringTest])
MARKERS = ("workload", "over", "claim")


def measure(arguments: Sequence[str], processes: int) -> list[RunRecord]:
    """Measure in several processes, the first with numerics. Raises FatalError at a run unfit to be a baseline."""
    runs, took_s = [], 0.0
    for number in range(1, processes + 1):
        # The first process does more than the others, so it says nothing of their time.
        left = f"; about {took_s * (processes - number + 1):.0f} s to go" if number > 2 else ""
        work = "numerics and measurements" if number == 1 else "measurements"
        print(f"Process {number} of {processes}: {work}{left}", flush=True)
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="gpuconform-") as folder:
            own = ["-q", "-p", progress.__name__, f"--out={folder}"]
            own.append(f"--recording={'all' if number == 1 else 'measurements'}")
            status = run_child([*RUN, *own, *arguments])
            if not Path(folder, FILE_NAME).exists():
                code = ExitCode(status) if 0 < status <= max(ExitCode) else ExitCode.INTERNAL_ERROR
                raise FatalError(
                    f"nothing was written: process {number} ended with status {status} and no results", code
                )
            runs.append(read_run(Path(folder, FILE_NAME)))
        require_clean_run(runs[-1])
        took_s = time.monotonic() - began
    return runs


def list_measuring_tests(arguments: Sequence[str]) -> list[MeasuringTest]:
    """List the measuring tests of every level. `arguments` name the devices and the user's kernels."""
    # Options from the environment could leave whole files out, whose entries would then look orphaned.
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_ADDOPTS"}
    with tempfile.TemporaryDirectory(prefix="gpuconform-") as folder:
        path = Path(folder, "listing")
        own = ["--collect-only", "-qq", f"--level={max(Level)}", f"--baselines={folder}"]
        command = [*RUN, *own, "-p", __name__, f"--list-measuring={path}", *arguments]
        ended = run_captured(command, as_child(environment))
        if ended.status or not path.exists():
            problem = f"listing the tests ended with status {ended.status}: {ended.last_line}"
            raise FatalError(f"orphaned entries were not looked for: {problem}", ExitCode.INTERNAL_ERROR)
        return LISTING.validate_json(path.read_bytes())


def pytest_addoption(parser: pytest.Parser) -> None:
    """This module is a plugin of the process that `list_measuring_tests` starts, and of no other."""
    parser.addoption("--list-measuring", metavar="FILE", type=Path, help="write the measuring tests here")


def pytest_collection_finish(session: pytest.Session) -> None:
    listed = []
    for item in session.items:
        if (claim := claim_of(item)) and is_measurement(item):
            subject = arguments_of(item).get("subject")
            case, built_in = "-".join(claim.parameters.values()), bool(getattr(subject, "built_in", True))
            listed.append(
                MeasuringTest(claim.device.id, claim.workload, case, claim.parameters.get("subject"), built_in)
            )
    session.config.option.list_measuring.write_bytes(LISTING.dump_json(listed))


def matching(run: RunRecord, keyword: str) -> list[CheckRecord]:
    """List the tests that `-k` would have selected, by pytest's own parser."""
    if not keyword.strip():
        raise FatalError("-k is empty; name the tests, or leave it out to take all that differ from their baseline")
    gpus = {device.id for device in run.devices if device.is_gpu}

    def matches(expression: Expression, test: CheckRecord) -> bool:
        path, _, name = test.id.partition("::")
        words = [*path.split("/"), for_keyword(name), *MARKERS, *(["gpu"] if test.device in gpus else [])]

        def holds(part: str, /, **arguments: object) -> bool:
            if arguments:
                raise FatalError(f"-k {keyword!r}: a name takes no arguments")
            return any(part.lower() in word.lower() for word in words)

        return expression.evaluate(holds)

    try:
        expression = Expression.compile(for_keyword(keyword.lstrip()))
    except SyntaxError as error:
        raise FatalError(f"-k {keyword!r}: at column {error.offset}: {error.msg}") from error
    return [test for test in run.tests if matches(expression, test)]
