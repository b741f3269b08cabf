"""Which tests there are: each claim, on each device, over the subjects and cases that the level takes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from gpuconform.core.outcomes import Suspect
from gpuconform.device.discovery import BACKENDS, Device
from gpuconform.runner.settings import CHECKPOINT_TESTS, NETWORK_TESTS, SOAK_TESTS, Settings

DEFAULT_BACKENDS = ("cpu", "cuda")


@dataclass(frozen=True)
class Claim:
    """What a test is about. `parameters` holds the id of each of its subjects and cases.

    `suspect` is what a failure would point to.
    """

    device: Device
    workload: str
    parameters: dict[str, str]
    suspect: Suspect = "card"


@dataclass(frozen=True)
class OfCheckpoint:
    """A source that takes the run's checkpoint before the device and the level. Without one it has no values."""

    source: Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class OfWeights:
    """A source that takes the files of `--weights`, which may be none, before the device and the level."""

    source: Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class OfSoak:
    """A source that has values only in a run with `--soak`."""

    source: Callable[..., Sequence[Any]]


Source = Callable[..., Sequence[Any]] | OfCheckpoint | OfWeights | OfSoak


def parametrize(metafunc: pytest.Metafunc, settings: Settings) -> None:
    """Expand `over(name=source, ...)`, where a source maps a device and a level to values that have an id.

    A function before the sources gets each combination by those names, and says whether it is a test.
    """
    marker = metafunc.definition.get_closest_marker("over")
    conditions, sources = (marker.args, marker.kwargs) if marker else ((), {})
    counted_under = next(metafunc.definition.iter_markers("workload"))
    workload, suspect = counted_under.args[0], counted_under.kwargs.get("suspect", "card")
    # Subjects vary fastest, so that all of them meet a case while its reference is still cached.
    nesting = sorted(sources, key=lambda name: name == "subject")
    rows, back_ends = [], _back_ends(metafunc.definition)
    for device in (device for device in settings.devices if device.kind in back_ends):
        for values in itertools.product(*(_values(sources[name], device, settings) for name in nesting)):
            chosen = dict(zip(nesting, values, strict=True))
            if not all(condition(**chosen) for condition in conditions):
                continue
            ids = {name: getattr(chosen[name], "id", chosen[name]) for name in sources}
            # A test that cannot find a sick card says so in its marker, which then holds for our own kernels too.
            own = getattr(chosen.get("subject"), "suspect", suspect)
            # A test that spans the operators counts under its subject's, and names it in its id.
            claim = Claim(device, workload or chosen["subject"].operator, ids, suspect if own == "card" else own)
            words = [device.id, *([] if workload else [claim.workload]), *ids.values()]
            marks = [pytest.mark.claim(claim), *([pytest.mark.gpu] if device.is_gpu else [])]
            rows.append(pytest.param(device, *values, id="-".join(words), marks=marks))
    metafunc.parametrize(["device", *nesting], rows)


def _back_ends(test: pytest.Item) -> Sequence[str]:
    """A misspelt name would drop the test from every run."""
    marker = test.get_closest_marker("backends")
    if marker and not (marker.args and set(marker.args) <= set(BACKENDS)):
        pytest.fail(f"{test.name}: backends{marker.args} must name some of {', '.join(BACKENDS)}", pytrace=False)
    return marker.args if marker else DEFAULT_BACKENDS


def _values(source: Source, device: Device, settings: Settings) -> Sequence[Any]:
    if isinstance(source, OfCheckpoint):
        return source.source(settings.checkpoint, device, settings.level) if settings.checkpoint else []
    if isinstance(source, OfWeights):
        return source.source(settings.weights, device, settings.level)
    if isinstance(source, OfSoak):
        return source.source(device, settings.level) if settings.soak_s else []
    return source(device, settings.level)


def claim_of(item: pytest.Item) -> Claim | None:
    marker = item.get_closest_marker("claim")
    return marker.args[0] if marker else None


def measures(item: pytest.Item) -> bool:
    return "gate" in getattr(item, "fixturenames", ())


def times(item: pytest.Item) -> bool:
    return measures(item) and "latency" in item.name.partition("[")[0]


def soaks(item: pytest.Item) -> bool:
    return item.nodeid.startswith(SOAK_TESTS)


def spikes_on_a_gpu(item: pytest.Item) -> bool:
    claim = claim_of(item)
    return bool(claim and claim.workload == "spiking" and claim.device.is_gpu)


def judges_a_layer(item: pytest.Item) -> bool:
    """Whether it brings a layer of the checkpoint to a subject that takes it."""
    from gpuconform.workloads.checkpoint.cases import why_declined

    chosen = vars(item)["callspec"].params if item.nodeid.startswith(CHECKPOINT_TESTS) else {}
    return "subject" in chosen and why_declined(chosen["subject"], chosen["case"]) is None


def judged_weights(item: pytest.Item) -> object:
    """The file of `--weights` that it brings to a subject that takes a layer, if any."""
    from gpuconform.workloads.networks.judgement import supports_any_layer

    chosen = vars(item)["callspec"].params if item.nodeid.startswith(NETWORK_TESTS) else {}
    return chosen["case"].file if chosen and supports_any_layer(chosen["subject"], chosen["case"]) else None


def spellable(text: str) -> str:
    """`-k` has no way to write the "=" in an id, so both sides are matched with a stand-in."""
    return text.replace("=", ":")


def for_recording(everything: Sequence[pytest.Item], selected: Sequence[pytest.Item], mode: str) -> list[pytest.Item]:
    """The selected measurements and, for "all", the numerics of whatever they measure, selected or not."""
    kept = set(filter(measures, selected))
    if mode != "all":
        kept = {item for item in kept if not item.get_closest_marker("repeats")} or kept
    # The probes take minutes, and say nothing more about the cases that are measured.
    measured = {(item.path, _implementation(item)) for item in kept} if mode == "all" else set()
    return [i for i in everything if i in kept or (not measures(i) and (i.path, _implementation(i)) in measured)]


def _implementation(item: pytest.Item) -> object:
    claim = claim_of(item)
    return claim and (claim.device, claim.workload, claim.parameters.get("subject"))
