"""Measuring for a refresh: the suite in several fresh processes, one after the other."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpuconform.outcomes import ExitCode, Stop
from gpuconform.results.pooling import require_sound
from gpuconform.results.record import FILE_NAME, RunRecord, read_run


def measure(arguments: Sequence[str], processes: int) -> list[RunRecord]:
    """Only the first process checks numerics. Raises Stop at the first run that must not become a baseline."""
    runs = []
    for number in range(1, processes + 1):
        print(f"Process {number} of {processes}: {'numerics and ' if number == 1 else ''}measurements", flush=True)
        with tempfile.TemporaryDirectory(prefix="gpuconform-") as folder:
            own = ["-q", f"--out={folder}", f"--recording={'all' if number == 1 else 'measurements'}"]
            status = subprocess.run([sys.executable, "-m", "gpuconform", "run", *own, *arguments]).returncode
            if not Path(folder, FILE_NAME).exists():
                code = ExitCode(status) if 0 < status <= max(ExitCode) else ExitCode.INTERNAL_ERROR
                raise Stop(f"nothing was written: process {number} ended with status {status} and no results", code)
            runs.append(read_run(Path(folder, FILE_NAME)))
        require_sound(runs[-1])
    return runs
