"""fleet.json: what a merge found, and what follows from it."""

from dataclasses import dataclass
from typing import Literal

from gpuconform.core.outcomes import ExitCode

FORMAT_VERSION = 1
MAX_AGE_DAYS = 7
"""How much older than the newest results a card's latest may be, by default."""

Topic = Literal["missing", "software", "run", "health", "bits", "speed", "gpus", "stack", "peers"]


@dataclass(frozen=True)
class FleetFinding:
    """One finding of a merge, about a node or, with none, about several.

    `exit_code` is the code that the merge would end with on this finding alone, so one with 0 is only a note.
    """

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
    """A group of comparable devices, with the number of `outputs` and `times` that at least two of them have."""

    description: str
    devices: int
    outputs: int
    times: int


@dataclass(frozen=True)
class FleetReport:
    """The outcome of a merge, as fleet.json holds it.

    `nodes` are those with results. `missing` counts the expected nodes with none, and unreadable files of other nodes.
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
