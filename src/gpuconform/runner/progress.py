"""A pytest plugin of a refresh's processes. In place of a dot for each test, it prints a line every few seconds."""

import time
from collections.abc import Generator
from typing import Any

import pytest

EVERY_S = 10.0


class Progress:
    """Counts the tests that are done, and says how long they have taken."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._began = config, time.monotonic()
        self._done: set[str] = set()
        self._show_at = 0.0

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    # After the controller has counted the tests of all devices.
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        terminal, now = self._config.pluginmanager.get_plugin("terminalreporter"), time.monotonic()
        if terminal and now >= self._show_at:
            self._show_at, done, count = now + EVERY_S, len(self._done), self._session.testscollected
            where = nodeid.partition("::")[0]
            terminal.write_line(f"  {now - self._began:4.0f} s: {done} of {count} tests are done; now in {where}")
            terminal.flush()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._done.add(report.nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        status = yield
        return status if report.failed else (status[0], "", "")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Progress(config))
