"""The record of a run. Every collected test gets a verdict, from which the exit code and all output files follow."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import pytest

import gpuconform
from gpuconform.core.files import write_json
from gpuconform.core.outcomes import ABORTED, ExitCode, FatalError, Verdict
from gpuconform.device.discovery import Device
from gpuconform.report.export.prometheus import write_metrics
from gpuconform.report.terminal.verdict import earlier_failure_lines, memory_lines, verdict_lines
from gpuconform.report.wording import headline, health_lines
from gpuconform.results.record import CheckRecord, HealthFinding, RunRecord, critical, exit_code_of
from gpuconform.runner import resuming
from gpuconform.runner.check_log import record_in
from gpuconform.runner.collection import CollectedTests
from gpuconform.runner.health_monitor import HealthMonitor
from gpuconform.runner.settings import Settings

SAVE_EVERY_S = 5.0


class RunRecorder:
    """A pytest plugin that builds the run's record. A collected test is "not run" until a report says otherwise.

    `exports` write the finished run in other formats. `abort_code` is the exit code of what ended it early. A
    `serial` run has its tests in this process.
    """

    def __init__(
        self,
        settings: Settings,
        exports: Sequence[Callable[[RunRecord], None]] = (),
        resumption: resuming.Resumption | None = None,
        serial: bool = True,
    ) -> None:
        self.abort_code: ExitCode | None = None
        self._settings, self._exports = settings, exports
        self._devices: dict[str, Device] = {}
        self._stack: dict[str, str] = {}
        self._left_out: set[str] = set()
        self._records: dict[str, CheckRecord] = {}
        self._input_options: dict[str, list[str]] = {}
        self._refresh_options: set[str] = set()
        self._started = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"
        self._clock = self._save_at = time.monotonic()
        self._monitor = HealthMonitor()
        self._resumption, self._serial, self._has_tests = resumption, serial, False
        self._running_since: dict[str, float] = {}
        self._saving, self._ended = threading.Lock(), threading.Event()
        self._watcher: threading.Thread | None = None
        self._earlier = earlier = resumption.earlier if resumption else None
        if earlier:
            self._devices = {device.id: device for device in earlier.devices}
            self._records = {test.id: test for test in earlier.tests}
            self._stack, self._left_out = dict(earlier.stack), set(earlier.left_out)

    # Before xdist starts its workers, so that whatever is on a GPU by then is not ours.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.add_cleanup(self._monitor.end)
        self._monitor.start(session.config.option.device, session.config.option.gpus)

    def pytest_report_header(self, config: pytest.Config) -> str | None:
        if self._resumption and self._earlier:
            judged = f"{len(self._resumption.judged)} of its {len(self._earlier.tests)} tests"
            return f"resuming the run of {self._earlier.started}, which has judged {judged}"
        return f"{config.option.out} holds no run to resume, so this is a new one" if config.option.resume else None

    def add_tests(self, collected: CollectedTests) -> None:
        """Raise FatalError if these are not the tests of the run that is resumed. Nothing is then written."""
        try:
            if self._resumption:
                self._resumption.admit(collected)
        except FatalError:
            self._has_tests = False
            raise
        self._has_tests = True
        self._devices |= {device.id: device for device in collected.devices}
        self._monitor.follow(list(self._devices.values()))
        self._stack |= collected.stack
        self._left_out.update(collected.left_out)
        self._input_options |= collected.input_options
        self._refresh_options.update(collected.refresh_options)
        for test in collected.tests:
            # A record that was read from a file has its parameters sorted.
            self._records[test.id] = replace(self._records.get(test.id, test), parameters=test.parameters)

    def replay_command(self, test_id: str) -> str:
        device = self._devices[self._records[test_id].device]
        return self._settings.replay_command(test_id, device, self._input_options.get(test_id, ()))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._running_since[nodeid] = time.monotonic()
        if self._settings.results_path and not self._watcher:
            self._watcher = threading.Thread(target=self._watch, name="saving results", daemon=True)
            # A test that kills this process must not leave a file that can be resumed as if it had never begun.
            if self._earlier:
                self._save_so_far()
            if not self._serial:
                self._watcher.start()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        earlier = self._records.get(report.nodeid)
        record = record_in(report, earlier)
        if record and not (earlier and earlier.verdict is Verdict.FAILED):
            if earlier and earlier.verdict is Verdict.NOT_RUN:
                took_s = time.monotonic() - self._running_since.get(report.nodeid, self._clock)
                record = resuming.after_stop(earlier, record, took_s)
            self._records[report.nodeid] = record
        if record:
            self._running_since.pop(report.nodeid, None)
            if self._settings.results_path and (report.failed or time.monotonic() >= self._save_at):
                self._save_so_far()

    def _save_so_far(self) -> None:
        """If this process is killed, the files say that the run was interrupted, and how far it had come."""
        with self._saving:
            began = time.monotonic()
            run = self._record(ExitCode.INTERRUPTED, self._health())
            self._save(replace(run, conditions=None) if self._serial else run)
            self._save_at = _next_save(began)

    def _watch(self) -> None:
        """Save while no report comes, as in a hang: the last verdicts, new health findings, and the hang's length."""
        saved, look_at = None, _next_save(time.monotonic())
        while not self._ended.wait(look_at - time.monotonic()):
            began, running = time.monotonic(), dict(self._running_since)
            # The main thread reports a file that cannot be written.
            with suppress(Exception):
                longest = max(1, (began - min(running.values(), default=began)) / resuming.LONG_S)
                health = {(finding.device, finding.topic, finding.severity) for finding in self._health()}
                state = (running, health, math.ceil(math.log(longest, 1.25)))
                if state != saved and began >= self._save_at:
                    self._save_so_far()
                    saved = state
            look_at = _next_save(began)

    # Outermost, so that the verdict comes after all that pytest prints.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        stopped_at = time.monotonic()
        self._ended.set()
        yield
        if self._watcher and self._watcher.is_alive():
            self._watcher.join()
        if not (self._devices and self._has_tests):
            session.exitstatus = exitstatus or ExitCode.NOTHING_CHECKED
            return
        self._monitor.end()
        health = self._health()
        run = self._record(self._exit_code(exitstatus, health), health, stopped_at)
        session.exitstatus = run.exit_code
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        if terminal and not self._settings.recording:
            for line in (*memory_lines(run), *earlier_failure_lines(self._earlier, self.replay_command)):
                terminal.write_line(line)
            terminal.write_sep("=", headline(run), bold=True, **{"red" if run.exit_code else "green": True})
            for line in verdict_lines(run):
                terminal.write_line(line)
        elif terminal:
            for line in health_lines(critical(health)):
                terminal.write_line(line)
        self._save(run, *self._exports)

    def _health(self) -> tuple[HealthFinding, ...]:
        found = self._monitor.findings(sorted(self._devices.values(), key=lambda device: device.index or 0))
        return resuming.health_of_all_parts(self._earlier, found) if self._earlier else found

    def _exit_code(self, pytest_status: int, health: Sequence[HealthFinding]) -> ExitCode:
        if pytest_status in (*ABORTED, ExitCode.FAILED):
            return ExitCode(pytest_status)
        by_tests = exit_code_of(test.verdict for test in self._records.values())
        code = by_tests if by_tests is ExitCode.FAILED else self.abort_code or by_tests
        return ExitCode.UNFIT if critical(health) and code not in (*ABORTED, ExitCode.FAILED) else code

    def _save(self, run: RunRecord, *exports: Callable[[RunRecord], None]) -> None:
        try:
            if self._settings.results_path:
                write_json(self._settings.results_path, run)
                write_metrics(self._settings.results_path.parent, run)
            for export in exports:
                export(run)
        except FatalError as error:
            pytest.exit(str(error), ExitCode.FAILED if run.exit_code is ExitCode.FAILED else error.exit_code)

    def _record(self, exit_code: ExitCode, health: tuple[HealthFinding, ...], now: float | None = None) -> RunRecord:
        # The watcher's thread calls this too, so it works on copies.
        earlier, running, records = self._earlier, dict(self._running_since), dict(self._records)
        now = now or time.monotonic()
        for test_id, since in running.items():
            if test_id in records and records[test_id].verdict is Verdict.NOT_RUN:
                records[test_id] = resuming.as_stopped(records[test_id], now - since)
        devices = sorted(self._devices.values(), key=lambda device: (device.kind, device.index or 0))
        settings = replace(self._settings, devices=tuple(devices))
        order = {device.id: position for position, device in enumerate(settings.devices)}
        # A refresh of a device that measures nothing, as under Vulkan, is refused, and would stop those after it.
        measuring = {test.device for test in records.values() if test.measurement}
        to_refresh = [device for device in devices if device.id in measuring] or devices
        return RunRecord(
            suite_version=gpuconform.__version__,
            started=earlier.started if earlier else self._started,
            duration_s=round(time.monotonic() - self._clock + (earlier.duration_s if earlier else 0), 1),
            level=str(settings.level),
            seed=settings.seed,
            devices=settings.devices,
            stack=dict(self._stack),
            refresh_command=settings.refresh_command(*to_refresh, input_options=sorted(self._refresh_options)),
            exit_code=exit_code,
            tests=tuple(sorted(records.values(), key=lambda test: order.get(test.device, -1))),
            left_out=tuple(sorted(self._left_out)),
            # Under Slurm, by the name that draining it takes.
            host=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
            health=health,
            selection=settings.selection,
            conditions=self._resumption.conditions if self._resumption and exit_code is ExitCode.INTERRUPTED else None,
            resumed=(*earlier.resumed, self._started) if earlier else (),
        )


def _next_save(began: float) -> float:
    """Return when to save again, so that saving takes at most a tenth of the time."""
    return time.monotonic() + max(SAVE_EVERY_S, 10 * (time.monotonic() - began))
