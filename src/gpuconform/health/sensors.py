"""Reading one GPU's sensors. Any call here may block for as long as the driver does."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pynvml as nv

from gpuconform.device import nvml
from gpuconform.device.discovery import PCI_DEVICES
from gpuconform.health import processes
from gpuconform.health.recording import Reading, Recording, Sample

Sensors = dict[str, Callable[[Any], Any]]

MAX_EVENTS = 1000
"""The most Xid events in one sample; the rest wait for the next. A kernel that faults on every SM raises hundreds."""

NO_VALUE = (2**32 - 1, 2**64 - 1)

RECOVERY_ACTION_FIELD = 230
"""This is NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which the oldest nvidia-ml-py that is allowed may lack."""

CHEAP_SENSORS: Sensors = {
    "clock_events": lambda gpu: nv.nvmlDeviceGetCurrentClocksEventReasons(gpu),
    "temperature_c": lambda gpu: nv.nvmlDeviceGetTemperature(gpu, nv.NVML_TEMPERATURE_GPU),
    "power_limit_mw": lambda gpu: nv.nvmlDeviceGetEnforcedPowerLimit(gpu),
    "busy_percent": lambda gpu: nv.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "pcie_generation": lambda gpu: nv.nvmlDeviceGetCurrPcieLinkGeneration(gpu),
    "pcie_width": lambda gpu: nv.nvmlDeviceGetCurrPcieLinkWidth(gpu),
}
OTHER_SENSORS: Sensors = {
    "ecc_enabled": lambda gpu: nv.nvmlDeviceGetEccMode(gpu)[0],
    "ecc_corrected": lambda gpu: _ecc_errors(gpu, nv.NVML_MEMORY_ERROR_TYPE_CORRECTED),
    "ecc_uncorrected": lambda gpu: _ecc_errors(gpu, nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
    "rows_corrected": lambda gpu: nv.nvmlDeviceGetRemappedRows(gpu)[0],
    "rows_uncorrected": lambda gpu: nv.nvmlDeviceGetRemappedRows(gpu)[1],
    "rows_pending": lambda gpu: nv.nvmlDeviceGetRemappedRows(gpu)[2],
    "rows_failed": lambda gpu: nv.nvmlDeviceGetRemappedRows(gpu)[3],
    "pages_corrected": lambda gpu: _pages(gpu, nv.NVML_PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS),
    "pages_uncorrected": lambda gpu: _pages(gpu, nv.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR),
    "pages_pending": lambda gpu: nv.nvmlDeviceGetRetiredPagesPendingStatus(gpu),
    "thermal_violation": lambda gpu: nv.nvmlDeviceGetViolationStatus(gpu, nv.NVML_PERF_POLICY_THERMAL).violationTime,
    "software_thermal": lambda gpu: _slowdown_counter(gpu, 0),
    "hardware_thermal": lambda gpu: _slowdown_counter(gpu, 1),
    "power_brake": lambda gpu: _slowdown_counter(gpu, 2),
    "operating_limit_c": lambda gpu: nv.nvmlDeviceGetTemperatureThreshold(gpu, nv.NVML_TEMPERATURE_THRESHOLD_GPU_MAX),
    "slowdown_limit_c": lambda gpu: nv.nvmlDeviceGetTemperatureThreshold(gpu, nv.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN),
    "default_power_limit_mw": lambda gpu: nv.nvmlDeviceGetPowerManagementDefaultLimit(gpu),
    "pcie_max_generation": lambda gpu: nv.nvmlDeviceGetMaxPcieLinkGeneration(gpu),
    "pcie_max_width": lambda gpu: nv.nvmlDeviceGetMaxPcieLinkWidth(gpu),
    "slot_width": lambda gpu: _slot_width(nv.nvmlDeviceGetPciInfo(gpu).busId),
    "mig_enabled": lambda gpu: nv.nvmlDeviceGetMigMode(gpu)[0],
    "display_active": lambda gpu: nv.nvmlDeviceGetDisplayActive(gpu),
    "recovery_action": lambda gpu: _field(gpu, RECOVERY_ACTION_FIELD).uiVal,
}
# Each takes a link's number too. The last three are fields of NVLink 5, which has none of the counters before them.
NVLINK_COUNTERS: dict[str, Callable[[Any, int], Any]] = {
    "nvlink_replays": lambda gpu, link: _link_errors(gpu, link, nv.NVML_NVLINK_ERROR_DL_REPLAY),
    "nvlink_recoveries": lambda gpu, link: _link_errors(gpu, link, nv.NVML_NVLINK_ERROR_DL_RECOVERY),
    "nvlink_flit_crc": lambda gpu, link: _link_errors(gpu, link, nv.NVML_NVLINK_ERROR_DL_CRC_FLIT),
    "nvlink_data_crc": lambda gpu, link: _link_errors(gpu, link, nv.NVML_NVLINK_ERROR_DL_CRC_DATA),
    "nvlink_receive_errors": lambda gpu, link: _field(gpu, (208, link)).ullVal,
    "nvlink_recovery_events": lambda gpu, link: _field(gpu, (215, link)).ullVal,
    "nvlink_symbol_errors": lambda gpu, link: _field(gpu, (221, link)).ullVal,
}


class Recorder:
    """Fills `recording` from the GPU with this UUID, this index of NVML's, or this name if no other has it."""

    def __init__(self, key: str | int, recording: Recording) -> None:
        nv.nvmlInit()
        self._recording, self._gpu = recording, _find(key)
        self._events, self._events_error = None, None
        recording.uuid = key if isinstance(key, str) and _is_uuid(key) else _text(nv.nvmlDeviceGetUUID, self._gpu)
        self._board = nv.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._gpu) if recording.is_instance else self._gpu
        # The driver keeps only the events that come after this.
        try:
            self._events = nv.nvmlEventSetCreate()
            nv.nvmlDeviceRegisterEvents(self._board, nv.nvmlEventTypeXidCriticalError, self._events)
        except Exception as error:
            self._events_error = error_name(error)
        recording.name = _text(nv.nvmlDeviceGetName, self._gpu)

    def sample(self, everything: bool = False) -> None:
        sensors = CHEAP_SENSORS | OTHER_SENSORS if everything else CHEAP_SENSORS
        sample: Sample = {name: _read(sensor, self._board) for name, sensor in sensors.items()}
        if everything:
            sample["used_bytes"] = _read(lambda gpu: nv.nvmlDeviceGetMemoryInfo(gpu, nv.nvmlMemory_v2).used, self._gpu)
            sample |= self._nvlinks()
        pids = _read(lambda gpu: [one.pid for one in nv.nvmlDeviceGetComputeRunningProcesses(gpu)], self._gpu)
        others = partial(processes.others_among, at_the_start=not self._recording.samples)
        sample |= {"pids": pids, "other_pids": _read(others, pids) if isinstance(pids, list) else pids}
        self._recording.samples.append(sample | self._xids())

    def close(self) -> None:
        if self._events is not None:
            with suppress(nv.NVMLError):
                nv.nvmlEventSetFree(self._events)

    def _nvlinks(self) -> Sample:
        states = _read(nvml.nvlink_states, self._board)
        if not isinstance(states, list) or max(states, default=0) <= nvml.NVLINK_INACTIVE:
            return {"nvlink_states": states}
        counts = {name: _read(partial(_per_link, one, states), self._board) for name, one in NVLINK_COUNTERS.items()}
        return {"nvlink_states": states, **counts}

    def _xids(self) -> Sample:
        if self._events_error:
            return {"events": self._events_error}
        xids: list[int] = []
        try:
            for _ in range(MAX_EVENTS):
                event = nv.nvmlEventSetWait_v2(self._events, 0)
                xids += [event.eventData] if event.eventType == nv.nvmlEventTypeXidCriticalError else []
        except nv.NVMLError as error:
            if error.value != nv.NVML_ERROR_TIMEOUT:
                return {"xids": xids, "events": error_name(error)}
        return {"xids": xids}


def error_name(error: Exception) -> str:
    """Name an error as NVML does, such as NotSupported or GpuIsLost."""
    kind = type(error).__name__
    return kind.removeprefix("NVMLError_") if kind.startswith("NVMLError_") else f"{kind}: {error}"


def _read(sensor: Callable[[Any], Any], gpu: Any) -> Reading:
    """Read a sensor, or name any error. An older pynvml lacks some functions, which must not stop other sensors."""
    try:
        value = sensor(gpu)
        return value if isinstance(value, list | str) else "NoValue" if value in NO_VALUE else int(value)
    except Exception as error:
        return error_name(error)


def _text(call: Callable[[Any], str], gpu: Any) -> str | None:
    try:
        return call(gpu)
    except nv.NVMLError:
        return None


def _is_uuid(key: str) -> bool:
    return key.startswith(("GPU-", "MIG-"))


def _find(key: str | int) -> Any:
    if isinstance(key, int):
        return nv.nvmlDeviceGetHandleByIndex(key)
    if _is_uuid(key):
        return nv.nvmlDeviceGetHandleByUUID(key)
    gpus = map(nv.nvmlDeviceGetHandleByIndex, range(nv.nvmlDeviceGetCount()))
    named = [gpu for gpu in gpus if nv.nvmlDeviceGetName(gpu) == key]
    if len(named) != 1:
        raise LookupError(f"Vulkan gives only a name, and NVML lists {len(named)} of {key}")
    return named[0]


def _ecc_errors(gpu: Any, kind: int) -> Any:
    return nv.nvmlDeviceGetTotalEccErrors(gpu, kind, nv.NVML_VOLATILE_ECC)


def _link_errors(gpu: Any, link: int, counter: int) -> Any:
    return nv.nvmlDeviceGetNvLinkErrorCounter(gpu, link, counter)


def _per_link(counter: Callable[[Any, int], Any], states: list[int], gpu: Any) -> list[int]:
    """Read a counter of each link. One that is not up, or has no value, gets -1."""
    counts = (counter(gpu, link) if state > nvml.NVLINK_INACTIVE else -1 for link, state in enumerate(states))
    return [-1 if count in NO_VALUE else count for count in counts]


def _pages(gpu: Any, cause: int) -> int:
    return len(nv.nvmlDeviceGetRetiredPages(gpu, cause))


def _slowdown_counter(gpu: Any, offset: int) -> Any:
    """Read a counter of slowdowns, whose field id depends on the driver's version and not on nvidia-ml-py's.

    The ids moved between the bindings of drivers 580.65 and 580.82, and each numbering has the fields of power
    smoothing where the other has these counters.
    """
    version = tuple(map(int, nv.nvmlSystemGetDriverVersion().split(".")[:2]))
    first = 269 if version >= (580, 82) else 251 if (575, 0) <= version <= (580, 65) else None
    return "NotSupported" if first is None else _field(gpu, first + offset).ullVal


def _field(gpu: Any, field: int | tuple[int, int]) -> Any:
    (answer,) = nv.nvmlDeviceGetFieldValues(gpu, [field])
    if answer.nvmlReturn:
        raise nv.NVMLError(answer.nvmlReturn)
    return answer.value


def _slot_width(bus_id: str) -> int | str:
    """Read the lanes of the port above the card. NVML spells the domain with eight digits, and sysfs with four."""
    domain, _, rest = bus_id.lower().partition(":")
    try:
        card = (PCI_DEVICES / f"{int(domain, 16):04x}:{rest}").resolve(strict=True)
        lanes = int((card.parent / "max_link_width").read_text())
    except (OSError, ValueError):
        return "NotInSysfs"
    return lanes if 1 <= lanes <= 32 else "NotInSysfs"
