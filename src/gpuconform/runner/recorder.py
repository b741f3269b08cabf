"""The record of a run. Every collected test gets a verdict, from which the exit code and all output files follow."""

import os
import socket
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

import pytest

import gpuconform
from gpuconform.core.files import write_json
from gpuconform.core.outcomes import ABORTED, ExitCode, FatalError, Verdict
from gpuconform.device.discovery import Device
from gpuconform.report.export.prometheus import write_metrics
from gpuconform.report.terminal.verdict import memory_lines, verdict_lines
from gpuconform.report.wording import headline, health_lines
from gpuconform.results.record import CheckRecord, HealthFinding, RunRecord, critical, exit_code_of
from gpuconform.runner.check_log import record_in
from gpuconform.runner.collection import CollectedTests
from gpuconform.runner.health_monitor import HealthMonitor
from gpuconform.runner.settings import Settings

SAVE_EVERY_S = 5.0


class RunRecorder:
    """A pytest plugin that builds the run's record. A collected test is "not run" until a report says otherwise.

    `exports` write the finished run in other formats. `abort_code` is the exit code of what ended it early.
    """

    def __init__(self, settings: Settings, exports: Sequence[Callable[[RunRecord], None]] = ()) -> None:
        self.abort_code: ExitCode | None = None
        self._settings, self._exports = settings, exports
        self._devices: dict[str, Device] = {}
        self._stack: dict[str, str] = {}
        self._left_out: set[str] = set()
        self._records: dict[str, CheckRecord] = {}
        self._input_options: dict[str, list[str]] = {}
        self._refresh_options: set[str] = set()
        self._started, self._clock = datetime.now(UTC), time.monotonic()
        self._save_at = self._clock
        self._monitor = HealthMonitor()

    # Before xdist starts its workers, so that whatever is on a GPU by then is not ours.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.add_cleanup(self._monitor.end)
        self._monitor.start(session.config.option.device, session.config.option.gpus)

    def add_tests(self, collected: CollectedTests) -> None:
        self._devices |= {device.id: device for device in collected.devices}
        self._monitor.follow(list(self._devices.values()))
        self._stack |= collected.stack
        self._left_out.update(collected.left_out)
        self._input_options |= collected.input_options
        self._refresh_options.update(collected.refresh_options)
        for test in collected.tests:
            self._records.setdefault(test.id, test)

    def replay_command(self, test_id: str) -> str:
        device = self._devices[self._records[test_id].device]
        return self._settings.replay_command(test_id, device, self._input_options.get(test_id, ()))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        earlier = self._records.get(report.nodeid)
        record = record_in(report, earlier)
        if record and not (earlier and earlier.verdict is Verdict.FAILED):
            self._records[report.nodeid] = record
        # If this process is killed, the file says that the run was interrupted, and how far it had come.
        if self._settings.results_path and record and (report.failed or time.monotonic() >= self._save_at):
            began = time.monotonic()
            self._save(self._record(ExitCode.INTERRUPTED, self._health()))
            self._save_at = time.monotonic() + max(SAVE_EVERY_S, 10 * (time.monotonic() - began))

    # Outermost, so that the verdict comes after all that pytest prints.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        yield
        if not self._devices:
            session.exitstatus = exitstatus or ExitCode.NOTHING_CHECKED
            return
        self._monitor.end()
        health = self._health()
        run = self._record(self._exit_code(exitstatus, health), health)
        session.exitstatus = run.exit_code
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        if terminal and not self._settings.recording:
            for line in memory_lines(run):
                terminal.write_line(line)
            terminal.write_sep("=", headline(run), bold=True, **{"red" if run.exit_code else "green": True})
            for line in verdict_lines(run):
                terminal.write_line(line)
        elif terminal:
            for line in health_lines(critical(health)):
                terminal.write_line(line)
        self._save(run, *self._exports)

    def _health(self) -> tuple[HealthFinding, ...]:
        return self._monitor.findings(sorted(self._devices.values(), key=lambda device: device.index or 0))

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

    def _record(self, exit_code: ExitCode, health: tuple[HealthFinding, ...]) -> RunRecord:
        devices = sorted(self._devices.values(), key=lambda device: (device.kind, device.index or 0))
        settings = replace(self._settings, devices=tuple(devices))
        order = {device.id: position for position, device in enumerate(settings.devices)}
        # A refresh of a device that measures nothing, as under Vulkan, is refused, and would stop those after it.
        measuring = {test.device for test in self._records.values() if test.measurement}
        to_refresh = [device for device in devices if device.id in measuring] or devices
        return RunRecord(
            suite_version=gpuconform.__version__,
            started=self._started.strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z",
            duration_s=round(time.monotonic() - self._clock, 1),
            level=str(settings.level),
            seed=settings.seed,
            devices=settings.devices,
            stack=self._stack,
            refresh_command=settings.refresh_command(*to_refresh, input_options=sorted(self._refresh_options)),
            exit_code=exit_code,
            tests=tuple(sorted(self._records.values(), key=lambda test: order.get(test.device, -1))),
            left_out=tuple(sorted(self._left_out)),
            # Under Slurm, by the name that draining it takes.
            host=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
            health=health,
            selection=settings.selection,
        )
