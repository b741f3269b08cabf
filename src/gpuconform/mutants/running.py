"""Runs the real tests against each mutant of `gpuconform selftest`."""

import contextlib
import gc
import io
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.device import host
from gpuconform.device.discovery import Device, cpu_device
from gpuconform.device.processes import Pool
from gpuconform.mutants import plugin
from gpuconform.mutants.catalogue import MUTANTS
from gpuconform.mutants.mutant import Kind, Mutant
from gpuconform.results.baselines.pooling import pool
from gpuconform.results.baselines.storage import merge_into
from gpuconform.results.record import FILE_NAME, RunRecord, critical, function_of, read_run, short_id
from gpuconform.runner.kernels import load_subjects
from gpuconform.runner.suite import run_suite

MAX_PROCESSES, GPU_BYTES_PER_PROCESS = 8, 10 * 2**30
MANY_MODULES = 50
TEST_FILES = {"conv": ("probes", "conv"), "qgemm": ("probes", "qgemm"), "attention": ("probes",)}
"""The test files of each operator. Any other workload has one file, named after it."""


@dataclass(frozen=True)
class MutantResult:
    """`outcome` is "caught" or "passed" if all is well, and otherwise "SURVIVED", "FALSE ALARM" or "BROKEN"."""

    mutant_id: str
    outcome: str
    detail: str
    duration_s: float = 0.0

    @property
    def is_expected(self) -> bool:
        return self.outcome in ("caught", "passed")


def run_mutants(mutants: Sequence[Mutant], device: Device, seed: int, processes: int | None) -> Iterator[MutantResult]:
    """Runs the mutants in several processes, and yields each result as soon as it is known."""
    # Those that take longest start first. Neighbours that meet the same probe share its references.
    ordered = sorted(mutants, key=lambda m: (m.kind not in (Kind.SOUND, Kind.SLOW), m.workload, m.keyword))
    parallel = processes or processes_for(device, host.cores())
    for alone, count in ((False, parallel), (True, 1)):
        # Ctrl-C kills the workers, which then cannot remove their own temporary files.
        with (
            tempfile.TemporaryDirectory(prefix="gpuconform-") as folder,
            Pool(count, partial(torch.set_num_threads, 1), {"TMPDIR": folder}) as workers,
        ):
            pending = {workers.submit(run_mutant, m.id, device, seed): m.id for m in ordered if m.alone == alone}
            for done in as_completed(pending):
                error = done.exception()
                yield (
                    MutantResult(pending[done], "BROKEN", f"{type(error).__name__}: {error}")
                    if error
                    else done.result()
                )


def processes_for(device: Device, cores: int) -> int:
    """Limits the processes by memory too: each holds several GiB of a GPU, and one that runs out proves nothing."""
    fitting = max(1, device.memory_bytes // GPU_BYTES_PER_PROCESS) if device.memory_bytes else MAX_PROCESSES
    return min(MAX_PROCESSES, cores, fitting)


def outcome_of(mutant: Mutant, run: RunRecord) -> tuple[str, str]:
    """Returns the outcome and its detail. A fault that only raised an exception was caught by no check."""
    failed = next((test for test in run.tests if test.verdict is Verdict.FAILED), None)
    if failed is None:
        if run.exit_code is not ExitCode.CONFORMS:
            reasons = [finding.message for finding in critical(run.health)]
            reason = next(iter(reasons + [t.reason for t in run.tests if t.verdict.unjudged]), "no test applies")
            return "BROKEN", f"exit {run.exit_code}: {reason}"
        conforming = sum(test.verdict is Verdict.CONFORMS for test in run.tests)
        return "passed" if mutant.kind is Kind.SOUND else "SURVIVED", f"{conforming} tests conform"
    test = function_of(short_id(failed.id))
    if mutant.kind is Kind.SOUND:
        return "FALSE ALARM", f"{test}: {failed.reason}"
    checks = [
        finding.check for finding in failed.findings if finding.failure and finding.check not in ("call", "raised")
    ]
    return ("caught", f"{test}: {checks[0]}") if checks else ("BROKEN", f"{test}: {failed.reason}")


def run_mutant(mutant_id: str, device: Device, seed: int) -> MutantResult:
    mutant, started = MUTANTS[mutant_id], time.monotonic()
    on_gpu, modules = device.is_gpu, len(sys.modules)
    device = cpu_device() if mutant.backend == "cpu" else device
    # Subjects register on import, which must not happen while a mutant is the only subject.
    load_subjects((), device, Level.STANDARD)
    with tempfile.TemporaryDirectory(prefix="gpuconform-") as folder:
        if mutant.needs_baseline:
            merge_into(
                Path(folder), pool([_run_tests(mutant, device, seed, Path(folder), "--recording=measurements")])[0]
            )
        os.environ[plugin.MUTANT_VARIABLE] = mutant_id
        run = _run_tests(mutant, device, seed, Path(folder), "-p", plugin.__name__)
    # pytest collects garbage after each run, and would scan every library again. A GPU's tensors must stay collectable.
    if len(sys.modules) > modules + MANY_MODULES and not on_gpu:
        gc.freeze()
    return MutantResult(mutant_id, *outcome_of(mutant, run), time.monotonic() - started)


def _run_tests(mutant: Mutant, device: Device, seed: int, baselines: Path, *more: str) -> RunRecord:
    files = [
        f"tests/test_{name}.py" for name in mutant.test_files or TEST_FILES.get(mutant.workload, (mutant.workload,))
    ]
    where = [f"--device={device.kind}", *([f"--gpus={device.index}"] if device.is_gpu else [])]
    keyword = f"({mutant.keyword}) and ({mutant.cpu_sample})" if mutant.cpu_sample else mutant.keyword
    what = [
        f"-k={mutant.keyword if device.is_gpu else keyword}",
        f"--level={mutant.level}",
        f"--seed={seed}",
        f"--baselines={baselines}",
    ]
    what += mutant.options
    results, printed = baselines / "run" / FILE_NAME, io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        run_suite([*files, *where, *what, f"--out={results.parent}", "-x", "-n0", "-p", "no:cacheprovider", *more])
    if not results.exists():
        raise FatalError(f"the tests did not run: {printed.getvalue().strip()[-500:]}")
    return read_run(results)
