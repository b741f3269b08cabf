"""Which stored entries apply to a device, and what it means that a test has none."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from gpuconform.core.outcomes import FatalError, Verdict, escaped
from gpuconform.device.discovery import Device
from gpuconform.results.baselines.storage import Baseline, Expected, expected_entries, read_baseline
from gpuconform.results.record import CheckRecord, RunRecord

KERNEL_LIBRARIES = ("torch", "cudnn", "cublas", "cufft", "nvrtc")
"""The libraries whose versions decide which kernels run."""

MAX_HARDWARE_NAMED = 3


@dataclass(frozen=True)
class MissingBaseline:
    """Why a test has no entry. If one is `required`, the test counts as not judged."""

    reason: str
    required: bool = False


class DeviceBaselines:
    """The entries that apply to one device.

    Shipped entries apply only on the stack that they were measured on, unless the user asked for them: by having
    `named` their folder, or `required` an entry for every test.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        device: Device,
        stack: Mapping[str, str],
        named: bool = False,
        required: bool = False,
    ) -> None:
        self._folders, self._device, self._named, self._required = folders, device, named, required
        self.expected: dict[str, Expected] = {}
        self._outdated: dict[str, str] = {}
        for key, found in expected_entries(folders, device).items():
            if named or required:
                self.expected[key] = replace(found, source=replace(found.source, shipped=False))
            elif found.source.shipped and (others := _outdated_versions(key, found.source.stack, stack)):
                self._outdated |= others
            else:
                self.expected[key] = found

    def why_missing(self, key: str) -> MissingBaseline:
        reason = f"no baseline for {self._device.hardware}"
        # Another power limit or thread count must not switch the user's gates off in silence.
        if elsewhere := [name for name, keys in self._recorded_elsewhere.items() if key in keys or not self.expected]:
            more = ["others"] if len(elsewhere) > MAX_HARDWARE_NAMED else []
            names = " and ".join(elsewhere[:MAX_HARDWARE_NAMED] + more)
            return MissingBaseline(escaped(f"{reason}: yours are for {names}"), required=True)
        if self._named and not self.expected:
            return MissingBaseline(escaped(f"{reason} in {self._folders[-1]}"), required=True)
        if self._outdated:
            versions = ", ".join(f"{name} {version}" for name, version in self._outdated.items())
            reason += f" on this stack: the shipped one is of {versions}"
        return MissingBaseline(reason, self._required)

    @cached_property
    def _recorded_elsewhere(self) -> dict[str, set[str]]:
        """The keys that the user recorded, by hardware: of GPUs if this device is one, and otherwise of CPUs."""
        recorded: dict[str, set[str]] = {}
        for stored in _readable_baselines(self._folders):
            name = str(stored.hardware) + (f" (pinned to {stored.card})" if stored.card else "")
            for key, entry in stored.entries.items():
                source = stored.provenance[entry.provenance]
                if not source.shipped and bool(source.cards) == self._device.is_gpu:
                    recorded.setdefault(name, set()).add(key)
        return recorded


def without_baseline(run: RunRecord) -> list[CheckRecord]:
    """List the tests that measured a GPU and needed no verdict, since it has no baseline."""
    gpus = {device.id for device in run.devices if device.is_gpu}
    return [t for t in run.tests if t.verdict is Verdict.NOT_APPLICABLE and t.measurement and t.device in gpus]


def _outdated_versions(key: str, then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """Return the versions that an entry was measured on, where they affect it and have since changed."""

    def release(name: str, stack: Mapping[str, str]) -> str:
        version = stack.get(name, "unknown")
        return version.partition(".")[0] if name == "driver" else version

    # A model's tensors are up to transformers, and the size of a context is up to the driver's branch.
    names = (*KERNEL_LIBRARIES, *(("transformers", "driver") if key.startswith("vram/") else ()))
    return {name: release(name, then) for name in names if release(name, then) != release(name, now)}


def _readable_baselines(folders: Sequence[Path]) -> Iterator[Baseline]:
    """Skip files that are not baselines. An error in this device's own file has been reported by now."""
    for path in (path for folder in folders for path in sorted(folder.glob("*.json")) if path.is_file()):
        with suppress(FatalError):
            yield read_baseline(path)
