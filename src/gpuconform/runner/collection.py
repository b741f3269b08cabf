"""Which tests there are: each test function, on each device, over the subjects and cases of the level."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from gpuconform.core.outcomes import Suspect, Verdict
from gpuconform.device.discovery import BACKENDS, Device
from gpuconform.device.stack import stack_of
from gpuconform.results.record import CheckRecord, function_of
from gpuconform.runner.settings import SETTINGS, Settings

DEFAULT_BACKENDS = ("cpu", "cuda")


@dataclass(frozen=True)
class Claim:
    """What one test is about."""

    device: Device
    workload: str
    parameters: dict[str, str]
    """The id of its subject and of each of its cases, by the name of the argument."""
    suspect: Suspect = "card"
    """What a failure would point to."""


def parametrize(metafunc: pytest.Metafunc, settings: Settings) -> None:
    """Expand the marker `over(*conditions, name=source, ...)` into one test for each device and combination of values.

    A source maps a device and a level to values that have an id. It also gets any of `Settings.inputs` that it names
    as a parameter. A condition gets each combination by name, and says whether that is a test.
    """
    marker = metafunc.definition.get_closest_marker("over")
    conditions, sources = (marker.args, marker.kwargs) if marker else ((), {})
    workload_marker = next(metafunc.definition.iter_markers("workload"))
    workload, suspect = workload_marker.args[0], workload_marker.kwargs.get("suspect", "card")
    # Subjects vary fastest, so that all of them meet a case while its reference is still cached.
    nesting = sorted(sources, key=lambda name: name == "subject")
    rows, backends = [], _backends(metafunc.definition)
    devices = [device for device in settings.devices if device.kind in backends]
    if uses_all_devices(metafunc.definition):
        devices = [device for device in devices if device.index == settings.all_devices[0].index][:1]
    for device in devices:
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


def _backends(test: pytest.Item) -> Sequence[str]:
    """Return the backends that a test runs on. A misspelt name is refused, as it would drop the test from all runs."""
    marker = test.get_closest_marker("backends")
    if marker and not (marker.args and set(marker.args) <= set(BACKENDS)):
        pytest.fail(f"{test.name}: backends{marker.args} must name some of {', '.join(BACKENDS)}", pytrace=False)
    return marker.args if marker else DEFAULT_BACKENDS


def _values(source: Callable[..., Sequence[Any]], device: Device, settings: Settings) -> Sequence[Any]:
    wanted = inspect.signature(source).parameters
    return source(device, settings.level, **{name: value for name, value in settings.inputs.items() if name in wanted})


def claim_of(item: pytest.Item) -> Claim | None:
    marker = item.get_closest_marker("claim")
    return marker.args[0] if marker else None


def uses_all_devices(item: pytest.Item) -> bool:
    """Whether the test needs every device of the run to itself. It then comes last, and counts as the first one's."""
    return item.get_closest_marker("all_devices") is not None


def is_measurement(item: pytest.Item) -> bool:
    return "gate" in getattr(item, "fixturenames", ())


def is_latency(item: pytest.Item) -> bool:
    return is_measurement(item) and "latency" in function_of(item.name)


def arguments_of(item: pytest.Item) -> dict[str, Any]:
    """Return a test's device, subject and cases, by the name of the argument."""
    return item.callspec.params if isinstance(item, pytest.Function) else {}


def input_options(item: pytest.Item) -> list[str]:
    """List the options that a replay of this test needs: those of workloads, and the GPUs if it uses several."""
    options = list(item.config.hook.pytest_gpuconform_replay_option(item=item))
    if uses_all_devices(item) and len(gpus := [ref for ref in item.config.stash[SETTINGS].all_devices if ref.uuid]) > 1:
        options.append(f"--gpus={','.join(str(gpu.index) for gpu in gpus)}")
    return options


def for_keyword(text: str) -> str:
    """Replace "=", which `-k` cannot express. An id and the expression that should match it both go through this."""
    return text.replace("=", ":")


def for_recording(everything: Sequence[pytest.Item], selected: Sequence[pytest.Item], mode: str) -> list[pytest.Item]:
    """Keep the selected measurements and, for "all", the numerics of whatever they measure, selected or not."""
    kept = set(filter(is_measurement, selected))
    if mode != "all":
        kept = {item for item in kept if not item.get_closest_marker("repeats")} or kept
    # The probes take minutes, and say nothing more about the cases that are measured.
    measured = {(item.path, _implementation(item)) for item in kept} if mode == "all" else set()
    return [i for i in everything if i in kept or (not is_measurement(i) and (i.path, _implementation(i)) in measured)]


def _implementation(item: pytest.Item) -> object:
    claim = claim_of(item)
    return claim and (claim.device, claim.workload, claim.parameters.get("subject"))


@dataclass(frozen=True)
class CollectedTests:
    """What a process tells the recorder about its tests, before it runs any."""

    devices: tuple[Device, ...] = ()
    stack: dict[str, str] = field(default_factory=dict)
    tests: tuple[CheckRecord, ...] = ()
    """The record that each test has until it has run."""
    alone: frozenset[str] = frozenset()
    """The tests that must not share their device."""
    left_out: tuple[str, ...] = ()
    input_options: dict[str, list[str]] = field(default_factory=dict)
    """What a replay of each test needs, in case its worker crashes."""
    refresh_options: tuple[str, ...] = ()
    """What a refresh needs to find the tests that measure."""
    kernel_files: tuple[str, ...] = ()


def _needs_its_device_alone(item: pytest.Item) -> bool:
    return is_measurement(item) or uses_all_devices(item) or item.get_closest_marker("alone") is not None


def collected_tests(session: pytest.Session) -> CollectedTests:
    settings, tests = session.config.stash[SETTINGS], []
    for item in session.items:
        if claim := claim_of(item):
            about = (claim.device.id, claim.workload, claim.parameters)
            # A worker that crashes sends no record, so its suspect comes from this one.
            reason = "collected, but never run"
            tests.append(CheckRecord(item.nodeid, Verdict.NOT_RUN, *about, reason, suspect=claim.suspect))
    alone = frozenset(item.nodeid for item in session.items if _needs_its_device_alone(item))
    # The verdict must not name a backend on which no test was selected.
    kinds = {claim.device.kind for claim in map(claim_of, session.items) if claim} or {settings.devices[0].kind}
    devices = tuple(device for device in settings.devices if device.kind in kinds)
    inputs = {item.nodeid: options for item in session.items if (options := input_options(item))}
    refresh = tuple({option for item in filter(is_measurement, session.items) for option in input_options(item)})
    return CollectedTests(
        devices, stack_of(devices), tuple(tests), alone, settings.left_out, inputs, refresh, settings.kernel_files
    )
