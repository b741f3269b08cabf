"""One device in one run, and the figures of many as a table."""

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
class Member:
    """Every run of a GPU is judged, but only its latest `votes`, or one card could be a majority."""

    node: str
    path: Path
    run: RunRecord
    summary: DeviceSummary
    votes: bool = True

    @cached_property
    def card(self) -> tuple[str, ...]:
        """Equal for all runs of one device."""
        device = self.summary.device
        return (device.kind, device.uuid) if device.uuid else (self.node, device.id, "")

    @property
    def model(self) -> str:
        device = self.summary.device
        mig = f" MIG {device.hardware.mig_profile}" if device.hardware.mig_profile else ""
        return f"{device.hardware.model}{mig} ({device.kind})"

    @property
    def setup(self) -> dict[str, str]:
        """All that should be equal among the cards of a model, and must be for their figures to be compared."""
        run, watts = self.run, self.summary.device.hardware.power_limit_w
        power = {"power limit": f"{watts} W"} if watts else {}
        stack = run.stack if self.summary.device.kind == "vulkan" else self.stack_without_vulkan
        return power | {"gpuconform": run.suite_version, "level": run.level, "seed": str(run.seed)} | stack

    @property
    def stack_without_vulkan(self) -> dict[str, str]:
        """A node judges its card through Vulkan only where it can, which changes nothing that CUDA computes."""
        return {name: version for name, version in self.run.stack.items() if name not in ("vulkan", "wgpu")}

    def finding(self, topic: Topic, exit_code: ExitCode, message: str, drain: bool = False) -> FleetFinding:
        device = self.summary.device
        return FleetFinding(topic, exit_code, self.node, message, drain, device.id, device.uuid, str(self.path))


@dataclass(frozen=True)
class Table:
    """A row for each member and a column for each name that two voters have. `held` says which cells have a value."""

    names: list[str]
    values: NDArray[Any]
    held: NDArray[np.bool_]
    votes: NDArray[np.bool_]


def table_of(members: Sequence[Member], rows: Sequence[NamedValues], dtype: str) -> Table:
    voters: Counter[str] = Counter()
    for packed, count in Counter(row.names for member, row in zip(members, rows, strict=True) if member.votes).items():
        voters.update(dict.fromkeys(unpack_names(packed), count))
    columns = {name: place for place, name in enumerate(name for name, count in voters.items() if count > 1)}
    # The last column takes the names that are left out.
    shape = (len(rows), len(columns) + 1)
    values, held = np.zeros(shape, dtype), np.zeros(shape, np.bool_)
    places: dict[bytes, NDArray[np.intp]] = {}
    for number, row in enumerate(rows):
        if row.names not in places:
            places[row.names] = np.array([columns.get(name, -1) for name in unpack_names(row.names)], np.intp)
        values[number, places[row.names]] = np.frombuffer(row.values, dtype)
        held[number, places[row.names]] = True
    return Table(list(columns), values[:, :-1], held[:, :-1], np.array([member.votes for member in members]))
