"""A pytest plugin that puts one mutant of `gpuconform selftest` in place, also in a process that measures again."""

import os
from contextlib import ExitStack

import pytest

from gpuconform.mutants.catalogue import MUTANTS
from gpuconform.runner.settings import SETTINGS

MUTANT_VARIABLE = "GPUCONFORM_MUTANT"


def pytest_sessionstart(session: pytest.Session) -> None:
    stack = ExitStack()
    session.config.add_cleanup(stack.close)
    stack.enter_context(MUTANTS[os.environ[MUTANT_VARIABLE]].applied(session.config.stash[SETTINGS].devices[0]))
