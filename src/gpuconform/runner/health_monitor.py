"""Watching the health of a run's NVIDIA GPUs, from before its workers start until they have ended."""

from collections.abc import Sequence
from contextlib import suppress

from gpuconform.device import driver
from gpuconform.device.discovery import Device, find_device_refs
from gpuconform.health.judgement import REPORT_BUG, RUN_DOCTOR, SENSORS_TOPIC, findings_of
from gpuconform.health.sampler import Sampler
from gpuconform.results.record import HealthFinding, by_severity


class HealthMonitor:
    """Samples the GPUs' sensors during a run. An error in here becomes a finding, and never ends the run."""

    def __init__(self) -> None:
        self._sampler = Sampler()

    def start(self, choice: str, gpus: str | None) -> None:
        # `follow` takes up whatever is missed here.
        with suppress(Exception):
            if choice in ("auto", "cuda") and driver.visible_uuids():
                self._sampler.add(ref.uuid for ref in find_device_refs(choice, gpus) if ref.uuid)

    def follow(self, devices: Sequence[Device]) -> None:
        # `findings` names a GPU that is not watched.
        with suppress(Exception):
            self._sampler.add(_keys(devices).values(), workers_started=True)

    def end(self) -> None:
        self._sampler.end()

    def findings(self, devices: Sequence[Device]) -> tuple[HealthFinding, ...]:
        found = []
        for device, key in _keys(devices).items():
            try:
                recording = self._sampler.recordings().get(key)
                missed = HealthFinding(device, SENSORS_TOPIC, "unknown", "they were not watched", RUN_DOCTOR)
                found += findings_of(device, recording) if recording else [missed]
            except Exception as error:
                found.append(
                    HealthFinding(device, SENSORS_TOPIC, "unknown", f"could not be judged: {error!r}", REPORT_BUG)
                )
        return by_severity(found)


def _keys(devices: Sequence[Device]) -> dict[str, str]:
    """Map device ids to the UUID or name by which NVML finds each. A card under both backends counts as CUDA's."""
    keys = {device.id: device.uuid for device in devices if device.is_cuda and device.uuid}
    covered = {device.hardware.model for device in devices if device.is_cuda}
    for device in devices:
        name = device.hardware.model.removesuffix(", Vulkan")
        if device.kind == "vulkan" and name.startswith(("NVIDIA", "Tesla", "Quadro")) and name not in covered:
            keys[device.id] = name
    return keys
