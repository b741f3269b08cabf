"""The controller's side of a run: every collected test must get a verdict, and the exit code follows from those."""

import time
from collections.abc import Generator, Sequence
from datetime import UTC, datetime

import pytest

import gpuconform
from gpuconform.device.stack import stack_versions
from gpuconform.outcomes import ExitCode, Stop, Verdict
from gpuconform.report.verdict import headline, memory_lines, verdict_lines
from gpuconform.results.files import write_file
from gpuconform.results.record import CheckRecord, RunRecord, exit_code_of
from gpuconform.runner.collection import claim_of
from gpuconform.runner.evidence import record_in
from gpuconform.runner.settings import Settings

PYTESTS_OWN = (ExitCode.INTERRUPTED, ExitCode.INTERNAL_ERROR, ExitCode.BAD_INPUT)


class Audit:
    """A pytest plugin. Each test is "not run" from its collection until a report says otherwise."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._records: dict[str, CheckRecord] = {}
        self._started, self._clock = datetime.now(UTC), time.monotonic()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            claim = claim_of(item)
            self._expect(item.nodeid, *((claim.device.id, claim.workload) if claim else ()))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        for test_id in ids:
            self._expect(test_id)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record, earlier = record_in(report), self._records.get(report.nodeid)
        if record and not (earlier and earlier.verdict is Verdict.FAILED):
            self._records[report.nodeid] = record

    # Outermost, so that the verdict comes after all that pytest prints.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        yield
        run = self._run(exitstatus)
        session.exitstatus = run.exit_code
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        if terminal and not self._settings.recording:
            for line in memory_lines(run):
                terminal.write_line(line)
            terminal.write_sep("=", headline(run), bold=True, **{"red" if run.exit_code else "green": True})
            for line in verdict_lines(run):
                terminal.write_line(line)
        try:
            if self._settings.results_path:
                write_file(self._settings.results_path, run)
        except Stop as stop:
            pytest.exit(str(stop), run.exit_code or stop.exit_code)

    def _expect(self, test_id: str, device: str = "unknown", workload: str = "unknown") -> None:
        unrun = CheckRecord(test_id, Verdict.NOT_RUN, device, workload, reason="collected, but never run")
        self._records.setdefault(test_id, unrun)

    def _run(self, pytest_status: int) -> RunRecord:
        settings, tests = self._settings, tuple(self._records.values())
        by_pytest = pytest_status in (*PYTESTS_OWN, ExitCode.FAILED)
        exit_code = ExitCode(pytest_status) if by_pytest else exit_code_of(test.verdict for test in tests)
        return RunRecord(
            suite_version=gpuconform.__version__,
            started=self._started.strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z",
            duration_s=round(time.monotonic() - self._clock, 1),
            level=str(settings.level),
            seed=settings.seed,
            devices=settings.devices,
            stack=stack_versions(gpu=settings.devices[0].is_gpu),
            refresh_command=settings.refresh_command(*settings.devices),
            exit_code=exit_code,
            tests=tests,
        )
