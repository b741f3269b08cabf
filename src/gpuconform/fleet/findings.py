"""fleet.json: what a merge found, and what follows from it."""

from dataclasses import dataclass
from typing import Literal

from gpuconform.core.outcomes import ExitCode

FORMAT_VERSION = 1
MAX_AGE_DAYS = 7
"""By default, how much older than the newest a card's latest results may be."""

Topic = Literal["missing", "software", "run", "health", "bits", "speed", "gpus", "stack", "peers"]


@dataclass(frozen=True)
class FleetFinding:
    """`exit_code` is what it would make of the merge by itself, so 0 is a note. Without a node, it is about several."""

    topic: Topic
    exit_code: ExitCode
    node: str | None
    message: str
    drain: bool = False
    device: str | None = None
    uuid: str | None = None
    path: str | None = None


@dataclass(frozen=True)
class Kind:
    """Devices that can be held against each other, and how many `outputs` and `times` at least two of them have."""

    description: str
    devices: int
    outputs: int
    times: int


@dataclass(frozen=True)
class Fleet:
    """`nodes` have results. `missing` also counts files that do not read and whose node is unknown.

    `selections` are the arguments that narrowed any of the runs.
    """

    exit_code: ExitCode
    nodes: tuple[str, ...]
    gpus: int
    missing: int
    drain: tuple[str, ...]
    kinds: tuple[Kind, ...]
    findings: tuple[FleetFinding, ...]
    format_version: int = FORMAT_VERSION
    selections: tuple[str, ...] = ()
