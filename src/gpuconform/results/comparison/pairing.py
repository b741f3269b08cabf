"""Which device and which test of one run stands for which of another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import Device
from gpuconform.results.record import CheckRecord, RunRecord

# A card's index changes with CUDA_VISIBLE_DEVICES, so it counts only where the UUID and the hardware leave a choice.
LIKENESSES: tuple[Callable[[Device, Device], bool], ...] = (
    lambda a, b: a.uuid is not None and a.uuid == b.uuid,
    lambda a, b: a.hardware == b.hardware and a.index == b.index,
    lambda a, b: a.hardware == b.hardware,
    lambda a, b: a.index == b.index,
    lambda a, b: True,
)


@dataclass(frozen=True)
class Pair:
    """One test in both runs, or in only one."""

    old: CheckRecord | None
    new: CheckRecord | None

    @property
    def name(self) -> str:
        """As `-k` takes it."""
        test = self.new or self.old
        assert test is not None
        return test.id.split("::", 1)[-1]


def pair_devices(old: Sequence[Device], new: Sequence[Device]) -> list[tuple[Device | None, Device | None]]:
    """A CPU never stands for a GPU: their cases differ in size. Nor does one back end stand for another."""
    partners: dict[Device, Device] = {}
    for alike in LIKENESSES:
        for after in new:
            for before in old:
                free = after not in partners and before not in partners.values()
                if free and (before.kind, before.is_gpu) == (after.kind, after.is_gpu) and alike(before, after):
                    partners[after] = before
    gone = [before for before in old if before not in partners.values()]
    return [*((partners.get(after), after) for after in new), *((before, None) for before in gone)]


def pair_tests(old: RunRecord, new: RunRecord) -> list[Pair]:
    """In the order of NEW, and then those that it lacks."""
    devices = list(enumerate(pair_devices(old.devices, new.devices)))
    before = _by_key("OLD", old, {device.id: place for place, (device, _) in devices if device})
    after = _by_key("NEW", new, {device.id: place for place, (_, device) in devices if device})
    return [Pair(before.get(key), after.get(key)) for key in after | before]


def _by_key(which: str, run: RunRecord, places: dict[str, int]) -> dict[tuple[int | None, str], CheckRecord]:
    tests = {}
    for test in run.tests:
        key = _key(test, places)
        if key in tests:
            raise FatalError(f"{which}: field tests: {test.id!r} appears twice")
        tests[key] = test
    return tests


def _key(test: CheckRecord, places: dict[str, int]) -> tuple[int | None, str]:
    """The id says which device, even in the record of a test that crashed or never ran."""
    function, _, parameters = test.id.partition("[")
    for device, place in places.items():
        if parameters.startswith((f"{device}-", f"{device}]")):
            return place, f"{function}[{parameters.removeprefix(device)}"
    return places.get(test.device), test.id
