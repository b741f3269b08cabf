"""Matching the devices and the tests of two runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import Device
from gpuconform.results.record import CheckRecord, RunRecord, short_id

# The best match comes first.
# A card's index changes with CUDA_VISIBLE_DEVICES, so it counts only where the UUID and the hardware leave a choice.
DEVICE_MATCHES: tuple[Callable[[Device, Device], bool], ...] = (
    lambda a, b: a.uuid is not None and a.uuid == b.uuid,
    lambda a, b: a.hardware == b.hardware and a.index == b.index,
    lambda a, b: a.hardware == b.hardware,
    lambda a, b: a.index == b.index,
    lambda a, b: True,
)


class RecordPair(NamedTuple):
    """One test's records in the two runs, of which one may lack it."""

    name: str
    old: CheckRecord | None
    new: CheckRecord | None


def pair_devices(old: Sequence[Device], new: Sequence[Device]) -> list[tuple[Device | None, Device | None]]:
    """Match devices of one backend. A CPU never matches a GPU, since their cases differ in size."""
    partners: dict[Device, Device] = {}
    for alike in DEVICE_MATCHES:
        for after in new:
            for before in old:
                free = after not in partners and before not in partners.values()
                if free and (before.kind, before.is_gpu) == (after.kind, after.is_gpu) and alike(before, after):
                    partners[after] = before
    gone = [before for before in old if before not in partners.values()]
    return [*((partners.get(after), after) for after in new), *((before, None) for before in gone)]


def pair_tests(old: RunRecord, new: RunRecord) -> list[RecordPair]:
    """Match tests, in the order of the new run and then those that it lacks."""
    devices = list(enumerate(pair_devices(old.devices, new.devices)))
    before = _by_key("OLD", old, {device.id: slot for slot, (device, _) in devices if device})
    after = _by_key("NEW", new, {device.id: slot for slot, (_, device) in devices if device})
    return [
        RecordPair(short_id((after.get(key) or before[key]).id), before.get(key), after.get(key))
        for key in after | before
    ]


def _by_key(which: str, run: RunRecord, slots: dict[str, int]) -> dict[tuple[int | None, str], CheckRecord]:
    tests = {}
    for test in run.tests:
        key = _key(test, slots)
        if key in tests:
            raise FatalError(f"{which}: field tests: {test.id!r} appears twice")
        tests[key] = test
    return tests


def _key(test: CheckRecord, slots: dict[str, int]) -> tuple[int | None, str]:
    """Identify a test across runs. Its id names its device, even if it crashed or never ran."""
    function, _, parameters = test.id.partition("[")
    for device, slot in slots.items():
        if parameters.startswith((f"{device}-", f"{device}]")):
            return slot, f"{function}[{parameters.removeprefix(device)}"
    return slots.get(test.device), test.id
