"""Which tests there are: each claim, on each device, over the subjects and cases that the level takes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import pytest

from gpuconform.device.discovery import Device
from gpuconform.runner.settings import Settings


@dataclass(frozen=True)
class Claim:
    """What a test is about. `parameters` holds the id of each of its subjects and cases."""

    device: Device
    workload: str
    parameters: dict[str, str]


def parametrize(metafunc: pytest.Metafunc, settings: Settings) -> None:
    """Expand `over(name=source, ...)`, where a source maps a device and a level to values that have an id."""
    marker = metafunc.definition.get_closest_marker("over")
    sources = marker.kwargs if marker else {}
    workload = next(metafunc.definition.iter_markers("workload")).args[0]
    # Subjects vary fastest, so that all of them meet a case while its reference is still cached.
    nesting = sorted(sources, key=lambda name: name == "subject")
    rows = []
    for device in settings.devices:
        for values in itertools.product(*(sources[name](device, settings.level) for name in nesting)):
            chosen = dict(zip(nesting, values, strict=True))
            ids = {name: getattr(chosen[name], "id", chosen[name]) for name in sources}
            # A test that spans the operators counts under its subject's, and names it in its id.
            claim = Claim(device, workload or chosen["subject"].operator, ids)
            words = [device.id, *([] if workload else [claim.workload]), *ids.values()]
            marks = [pytest.mark.claim(claim), *([pytest.mark.gpu] if device.is_gpu else [])]
            rows.append(pytest.param(device, *values, id="-".join(words), marks=marks))
    metafunc.parametrize(["device", *nesting], rows)


def claim_of(item: pytest.Item) -> Claim | None:
    marker = item.get_closest_marker("claim")
    return marker.args[0] if marker else None


def measures(item: pytest.Item) -> bool:
    return "gate" in getattr(item, "fixturenames", ())


def times(item: pytest.Item) -> bool:
    return measures(item) and "latency" in item.name.partition("[")[0]


def spellable(text: str) -> str:
    """`-k` has no way to write the "=" in an id, so both sides are matched with a stand-in."""
    return text.replace("=", ":")


def for_recording(everything: Sequence[pytest.Item], selected: Sequence[pytest.Item], mode: str) -> list[pytest.Item]:
    """The selected measurements and, for "all", the numerics of whatever they measure, selected or not."""
    kept = set(filter(measures, selected))
    # The probes take minutes, and say nothing more about the cases that are measured.
    measured = {(item.path, _implementation(item)) for item in kept} if mode == "all" else set()
    return [i for i in everything if i in kept or (not measures(i) and (i.path, _implementation(i)) in measured)]


def _implementation(item: pytest.Item) -> object:
    claim = claim_of(item)
    return claim and (claim.device, claim.workload, claim.parameters.get("subject"))
