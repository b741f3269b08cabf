"""One card for each row of the table of architectures. As a pytest plugin, it lists the tests of them all."""

from unittest.mock import patch

import pytest

from gpuconform.device.architectures import ARCHITECTURES
from gpuconform.device.discovery import Device, DeviceRef, Hardware

COMPILED_FOR = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
MEMORY_GIB = {"sm_75": 15, "sm_80": 39, "sm_86": 7.6, "sm_89": 23, "sm_90": 79, "sm_100": 178, "sm_120": 31}

CARDS = [
    Device("cuda", Hardware(row.name), index, f"GPU-{index}", row.name, int(MEMORY_GIB.get(row.name, 64) * 2**30))
    for index, row in enumerate(ARCHITECTURES)
]
LISTED = []


def needs_ampere(source):
    """Whether it has instructions that sm_75 lacks. No plan may launch it there."""
    return "constexpr int BF16 = 1;" in source.text


def pytest_addoption():
    parametrize = pytest.Metafunc.parametrize

    def listed(metafunc, names, rows):
        """Making a pytest item of every test of every card would take most of a minute."""
        LISTED.extend(f"{metafunc.definition.nodeid}[{row.id}]" for row in rows)
        parametrize(metafunc, names, rows[:1])

    patch.object(pytest.Metafunc, "parametrize", listed).start()
    patch(
        "gpuconform.device.discovery.find_device_refs", lambda *_: [DeviceRef(card.index, card.uuid) for card in CARDS]
    ).start()
    patch("gpuconform.device.discovery.find_devices", lambda *_: CARDS).start()
    patch("gpuconform.device.cuda.require_toolchain").start()


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line("\n".join(LISTED))
