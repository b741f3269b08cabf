"""What a process that has collected tests tells the controller before it runs any."""

from dataclasses import dataclass, field

import pytest

from gpuconform.core.outcomes import Verdict
from gpuconform.device.discovery import Device
from gpuconform.device.stack import stack_of
from gpuconform.results.record import CheckRecord
from gpuconform.runner.collection import claim_of, measures
from gpuconform.runner.settings import SETTINGS


@dataclass(frozen=True)
class CollectedTests:
    """`tests` holds each one's record for as long as it has not run. Those in `alone` must not share a device."""

    devices: tuple[Device, ...] = ()
    stack: dict[str, str] = field(default_factory=dict)
    tests: tuple[CheckRecord, ...] = ()
    alone: frozenset[str] = frozenset()
    left_out: tuple[str, ...] = ()


def roster_of(session: pytest.Session) -> CollectedTests:
    settings, tests = session.config.stash[SETTINGS], []
    for item in session.items:
        if claim := claim_of(item):
            about = (claim.device.id, claim.workload, claim.parameters)
            # A worker that crashes sends no record, so its suspect comes from this one.
            reason = "collected, but never run"
            tests.append(CheckRecord(item.nodeid, Verdict.NOT_RUN, *about, reason, suspect=claim.suspect))
    alone = frozenset(item.nodeid for item in session.items if measures(item) or item.get_closest_marker("alone"))
    # The verdict must not name a back end on which no test was selected.
    kinds = {claim.device.kind for claim in map(claim_of, session.items) if claim} or {settings.devices[0].kind}
    devices = tuple(device for device in settings.devices if device.kind in kinds)
    return CollectedTests(devices, stack_of(devices), tuple(tests), alone, settings.left_out)
