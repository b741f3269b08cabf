"""Timing a slow test again, in pytest processes that share no state with this one."""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pytest

from gpuconform.core.outcomes import BusyOrThrottled, Inconclusive, Verdict
from gpuconform.device.processes import as_child, run_captured
from gpuconform.measure.readings import Timing
from gpuconform.results.record import FILE_NAME, CheckRecord, read_run
from gpuconform.runner.collection import claim_of, input_options, is_latency, uses_all_devices
from gpuconform.runner.resuming import WHOLE_RUN
from gpuconform.runner.settings import SETTINGS

PROCESSES = 2
BATCH = 50
"""Starting a process takes far longer than a timing, so each but the first also times the tests that follow."""


class Remeasurer:
    """Times the slow tests of one session again, and keeps the results of each batch."""

    def __init__(self, session: pytest.Session) -> None:
        self._timed = list(filter(is_latency, session.items))
        self._records: dict[tuple[int, str], CheckRecord] = {}
        in_worker = hasattr(session.config, "workerinput")
        timed = sum(map(is_latency, session.stash.get(WHOLE_RUN, session.items)))
        self.tests = timed * (len(session.config.stash[SETTINGS].all_devices) if in_worker else 1)
        """The number of timed tests in the whole run."""

    def processes_for(self, item: pytest.Item, progress: Callable[[str], None]) -> list[Callable[[], Timing]]:
        return [partial(self._timing, item, number, progress) for number in range(PROCESSES)]

    def _timing(self, item: pytest.Item, number: int, progress: Callable[[str], None]) -> Timing:
        if (number, item.nodeid) not in self._records:
            progress(f"{item.name} is slow; timing it in fresh process {number + 1} of {PROCESSES}")
            # A run's first slow time is mostly chance, and its only one.
            following = self._timed[self._timed.index(item) + 1 :] if self._records and item in self._timed else []
            batch = [item, *(other for other in following if _file_and_device(other) == _file_and_device(item))][:BATCH]
            self._records |= {(number, test): record for test, record in _run_fresh(batch).items()}
        record = self._records[number, item.nodeid]
        if record.verdict is Verdict.UNFIT:
            raise BusyOrThrottled(record.reason)
        if record.verdict is not Verdict.CONFORMS or (measured := record.measurement) is None:
            raise Inconclusive(f"slow, and a fresh process could not time it: {record.reason or record.verdict}")
        return Timing(measured.samples, measured.dropped, measured.kernels, measured.first_call_us)


def _file_and_device(item: pytest.Item) -> object:
    return item.path, (claim := claim_of(item)) and claim.device


def _run_fresh(items: Sequence[pytest.Item]) -> dict[str, CheckRecord]:
    """Time the tests in a new process. That sees only their CUDA devices, from cuda0 on. Vulkan's cannot be hidden."""
    config, claim = items[0].config, claim_of(items[0])
    assert claim is not None
    settings, device = config.stash[SETTINGS], claim.device
    vulkan = device.kind == "vulkan"
    named = device.id if vulkan else f"{device.kind}{'0' * device.is_gpu}"
    ids = [item.nodeid.replace(f"[{device.id}", f"[{named}", 1) for item in items]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    uuids = [ref.uuid or "" for ref in (settings.all_devices if uses_all_devices(items[0]) else [device])]
    if device.uuid:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    with tempfile.TemporaryDirectory(prefix="gpuconform-") as folder:
        command = [sys.executable, "-m", "pytest", "-c", str(config.inipath), f"--rootdir={config.rootpath}", "-qsx"]
        command += [f"-p{plugin}" for plugin in ("no:cacheprovider", *config.option.plugins)]
        command += [
            f"--device={device.kind}",
            f"--level={settings.level}",
            *([f"--gpus={device.index}"] if vulkan and device.is_gpu else []),
            *(f"--kernels={k}" for k in settings.kernels if not vulkan),
            *dict.fromkeys(option for item in items for option in input_options(item)),
            *(["--gpus=all"] if device.uuid and len(uuids) > 1 else []),
        ]
        command += ["--recording=measurements", f"--baselines={folder}", f"--out={folder}"]
        command += [str(config.rootpath / test) for test in ids]
        ended = run_captured(command, as_child(environment))
        ran = read_run(Path(folder)).tests if Path(folder, FILE_NAME).exists() else ()
    absent = CheckRecord("", Verdict.NOT_RUN, reason=f"it ended with status {ended.status}: {ended.last_line}")
    records = {record.id: record for record in ran if record.verdict is not Verdict.NOT_RUN}
    if ids[0] not in records and len(items) > 1:
        # A later test may have crashed before this one's record was written.
        return _run_fresh(items[:1])
    # A test that the process never reached gets one of its own, if it turns out to need it.
    return {items[0].nodeid: absent} | {i.nodeid: records[t] for i, t in zip(items, ids, strict=True) if t in records}
