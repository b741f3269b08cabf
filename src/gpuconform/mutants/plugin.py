"""A pytest plugin that puts one mutant of `gpuconform selftest` in place, also in a process that measures again."""

import os
from contextlib import ExitStack

import pytest

from gpuconform.mutants.catalogue import MUTANTS
from gpuconform.runner.settings import SETTINGS

VARIABLE = "GPUCONFORM_PLANT"


def pytest_sessionstart(session: pytest.Session) -> None:
    planted = ExitStack()
    session.config.add_cleanup(planted.close)
    planted.enter_context(MUTANTS[os.environ[VARIABLE]].planted(session.config.stash[SETTINGS].devices[0]))
