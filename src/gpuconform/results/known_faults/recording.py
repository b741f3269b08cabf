"""Turning the failures of a finished run into an entry of known-faults.toml."""

import glob
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w
from packaging.version import InvalidVersion, Version

from gpuconform.core.files import locked, write_bytes
from gpuconform.core.finding import CRASH
from gpuconform.core.outcomes import FatalError
from gpuconform.core.reading import read_bytes
from gpuconform.device.stack import STACK_NAMES
from gpuconform.results.baselines.gate import BASELINE
from gpuconform.results.known_faults import matching
from gpuconform.results.record import CheckRecord, RunRecord, critical

ERROR_MARGIN = 2
"""Another seed or card may make the same fault this many times as large."""

RECORDED_VERSIONS = ("driver", "cuda", "cudnn", "cublas", "cufft", "triton", "torch")


def why_not_recordable(run: RunRecord, test: CheckRecord) -> str | None:
    """Say why a failed test must not become a known fault, or return None if it may."""
    if test.suspect is None:
        return "the run does not say what its failures point to; run the test again"
    if test.suspect not in ("library", "kernel"):
        return f"it points to the {test.suspect}, and only faults of a library or of your own kernel are recorded"
    if any(finding.check == BASELINE for finding in test.unexcused_failures):
        return "it differs from a baseline, which `gpuconform baseline accept` records"
    if not test.unexcused_failures or matching.signature(test.unexcused_failures[-1]) == f"{CRASH}:":
        return "its process crashed or hung, so the case at fault is not known; leave the test out with -k"
    suspected_cards = [other.device for other in run.tests if other.suspect == "card" and other.verdict == test.verdict]
    if test.device in suspected_cards or any(finding.device == test.device for finding in critical(run.health)):
        return f"other findings of that run point to {test.device} itself; record the fault on a healthy card"
    return None


def entry_for(run: RunRecord, tests: Sequence[CheckRecord], reason: str, library: str | None) -> dict[str, Any]:
    """Make an entry that holds for the architecture that showed the failures, from this version of the library on."""
    failures: dict[str, dict[str, float]] = defaultdict(dict)
    for test in tests:
        limits = failures[matching.key_of_test(test.id, test.parameters)]
        for finding in test.unexcused_failures:
            limit = math.inf if finding.error is None else float(f"{ERROR_MARGIN * finding.error:.3g}")
            limits[matching.signature(finding)] = max(limit, limits.get(matching.signature(finding), 0.0))
    devices = [device for device in run.devices if any(test.device == device.id for test in tests)]
    stack = {name: run.stack[name] for name in RECORDED_VERSIONS if name in run.stack}
    runs = {tuple(matching.describe_run(device, stack, run.level, run.seed).items()) for device in devices}
    subjects = sorted({f"{test.workload}/{test.parameters.get('subject', '')}" for test in tests})
    if library is None and any(test.suspect == "library" for test in tests):
        library = "cudnn" if all("cudnn" in subject for subject in subjects) and "cudnn" in stack else "torch"
    return {
        "reason": reason,
        "subjects": list(map(glob.escape, subjects)),
        "versions": {library: f">={_version_of(library, run)}"} if library else {},
        "architectures": sorted({device.architecture or device.kind for device in devices}),
        "recorded_on": [dict(described) for described in sorted(runs)],
        "failures": failures,
    }


def add_entry(folder: Path, shipped: Path, name: str | None, entry: dict[str, Any]) -> tuple[Path, str]:
    """Append an entry, so that the file's comments and layout stay. Return the file and the entry's name."""
    path = folder / matching.FILE_NAME
    with locked(path):
        taken = matching.read_known_faults([shipped, folder])
        if name in taken:
            raise FatalError(f"there is a known fault {name} already; choose another --name")
        name = name or _free_name(entry["subjects"][0], list(taken))
        before = read_bytes(path) if path.exists() else f"format_version = {matching.FORMAT_VERSION}\n".encode()
        content = before + f"\n{tomli_w.dumps({'fault': {name: entry}})}".encode()
        # A file that the next run would refuse is never written.
        matching.parse_known_faults(path, content)
        write_bytes(path, content)
    return path, name


def _version_of(library: str, run: RunRecord) -> str:
    try:
        return Version(run.stack.get(library, "") if library in STACK_NAMES else "").base_version
    except InvalidVersion:
        names = ", ".join(name for name in STACK_NAMES if run.stack.get(name, "unknown") != "unknown")
        raise FatalError(f"the run holds no version of {library!r}; give --library one of {names}") from None


def _free_name(subject: str, taken: Sequence[str]) -> str:
    stem = re.sub(r"\W+", "-", subject).strip("-")
    return next(name for number in range(1, len(taken) + 2) if (name := f"{stem}-{number}") not in taken)
