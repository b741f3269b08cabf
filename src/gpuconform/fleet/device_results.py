"""The result of one device in one run, and the values of many such results as a table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuconform.core.outcomes import ExitCode
from gpuconform.fleet.findings import FleetFinding, Topic
from gpuconform.fleet.summary import DeviceSummary, NamedValues, unpack_names
from gpuconform.results.record import RunRecord


@dataclass
class DeviceResult:
    """One device in one run. Every run is judged, but only a card's latest `votes`, or it could be its own majority."""

    node: str
    path: Path
    run: RunRecord
    summary: DeviceSummary
    votes: bool = True

    @cached_property
    def card(self) -> tuple[str, ...]:
        """The identity of the device, which is equal in all of its runs."""
        device = self.summary.device
        return (device.kind, device.uuid) if device.uuid else (self.node, device.id, "")

    @property
    def model(self) -> str:
        device = self.summary.device
        mig = f" MIG {device.hardware.mig_profile}" if device.hardware.mig_profile else ""
        return f"{device.hardware.model}{mig} ({device.kind})"

    @property
    def setup(self) -> dict[str, str]:
        """The settings and versions that must be equal for cards of one model to be compared."""
        run, watts = self.run, self.summary.device.hardware.power_limit_w
        power = {"power limit": f"{watts} W"} if watts else {}
        stack = run.stack if self.summary.device.kind == "vulkan" else self.stack_without_vulkan
        return power | {"gpuconform": run.suite_version, "level": run.level, "seed": str(run.seed)} | stack

    @property
    def stack_without_vulkan(self) -> dict[str, str]:
        """The stack that matters to CUDA, whose results do not depend on whether the node also has Vulkan."""
        return {name: version for name, version in self.run.stack.items() if name not in ("vulkan", "wgpu")}

    def finding(self, topic: Topic, exit_code: ExitCode, message: str, drain: bool = False) -> FleetFinding:
        device = self.summary.device
        return FleetFinding(topic, exit_code, self.node, message, drain, device.id, device.uuid, str(self.path))


@dataclass(frozen=True)
class ValueTable:
    """A row for each result, and a column for each name that two voters have. `present` marks cells with a value."""

    names: list[str]
    values: NDArray[Any]
    present: NDArray[np.bool_]
    votes: NDArray[np.bool_]


def value_table(results: Sequence[DeviceResult], rows: Sequence[NamedValues], dtype: str) -> ValueTable:
    voters: Counter[str] = Counter()
    for packed, count in Counter(row.names for result, row in zip(results, rows, strict=True) if result.votes).items():
        voters.update(dict.fromkeys(unpack_names(packed), count))
    columns = {name: index for index, name in enumerate(name for name, count in voters.items() if count > 1)}
    # The last column takes the names that are left out.
    shape = (len(rows), len(columns) + 1)
    values, present = np.zeros(shape, dtype), np.zeros(shape, np.bool_)
    indices: dict[bytes, NDArray[np.intp]] = {}
    for number, row in enumerate(rows):
        if row.names not in indices:
            indices[row.names] = np.array([columns.get(name, -1) for name in unpack_names(row.names)], np.intp)
        values[number, indices[row.names]] = np.frombuffer(row.values, dtype)
        present[number, indices[row.names]] = True
    return ValueTable(list(columns), values[:, :-1], present[:, :-1], np.array([result.votes for result in results]))
