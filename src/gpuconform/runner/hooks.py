"""The hooks through which a workload takes part in a run. Its file in fixtures/ implements those that it needs.

A workload adds options with pytest's own `pytest_addoption`. The first three hooks here may raise FatalError, which
ends the run before any test.
"""

from collections.abc import Sequence
from typing import Any

import pytest

from gpuconform.device.discovery import DeviceRef


def pytest_gpuconform_check_options(
    config: pytest.Config, devices: Sequence[DeviceRef], backend: str, serial: bool
) -> None:
    """Refuse options that do not fit this run. A `serial` run has no workers, and takes one device after another."""


def pytest_gpuconform_inputs(config: pytest.Config) -> dict[str, Any] | None:
    """Read what the workload's options name, in each process that runs tests, once its subjects are loaded.

    The result joins `Settings.inputs`. A source of cases gets an input by having a parameter of its name.
    """


def pytest_gpuconform_selected(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Reorder the tests that will run, or refuse a selection that leaves an option unused. `items` is not empty."""


def pytest_gpuconform_replay_option(item: pytest.Item) -> str | None:
    """Return the option without which a command that replays this test would not find it."""
