"""A stand-in for libnvidia-ml that replays the readings of `gpuconform doctor --json`.

It sits below pynvml, so the names, signatures, constants, structures and exceptions in use are the real ones. It has
no function that changes a setting.
"""

import ctypes
import json
import threading
from pathlib import Path

import pynvml as nv

READINGS = Path(__file__).with_name("readings")
HEALTHY = json.loads((READINGS / "constructed-healthy-h100.json").read_text())["gpus"]["cuda0"]
BUS_ID = b"00000000:1B:00.0"

# The sensors that a function returns through its pointers, by its name and its leading arguments.
PLAIN = {
    ("CurrentClocksEventReasons",): ["clock_events"],
    ("Temperature", nv.NVML_TEMPERATURE_GPU): ["temperature_c"],
    ("TemperatureThreshold", nv.NVML_TEMPERATURE_THRESHOLD_GPU_MAX): ["operating_limit_c"],
    ("TemperatureThreshold", nv.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN): ["slowdown_limit_c"],
    ("EnforcedPowerLimit",): ["power_limit_mw"],
    ("PowerManagementDefaultLimit",): ["default_power_limit_mw"],
    ("CurrPcieLinkGeneration",): ["pcie_generation"],
    ("CurrPcieLinkWidth",): ["pcie_width"],
    ("MaxPcieLinkGeneration",): ["pcie_max_generation"],
    ("MaxPcieLinkWidth",): ["pcie_max_width"],
    ("EccMode",): ["ecc_enabled"],
    ("MigMode",): ["mig_enabled"],
    ("DisplayActive",): ["display_active"],
    ("TotalEccErrors", nv.NVML_MEMORY_ERROR_TYPE_CORRECTED, nv.NVML_VOLATILE_ECC): ["ecc_corrected"],
    ("TotalEccErrors", nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nv.NVML_VOLATILE_ECC): ["ecc_uncorrected"],
    ("RemappedRows",): ["rows_corrected", "rows_uncorrected", "rows_pending", "rows_failed"],
    ("RetiredPagesPendingStatus",): ["pages_pending"],
}
MEMBERS = {
    ("UtilizationRates",): ("busy_percent", "gpu"),
    ("MemoryInfo_v2",): ("used_bytes", "used"),
    ("ViolationStatus", nv.NVML_PERF_POLICY_THERMAL): ("thermal_violation", "violationTime"),
}
COUNTERS = ("software_thermal", "hardware_thermal", "power_brake")
# The first counter's id, as the nvidia-ml-py of each driver's number has it.
FIRST_COUNTER = {"570.172.08": None, "575.51.03": 251, "580.65.06": 251, "580.82.07": 269, "580.178.04": 269}
# By nvmlNvLinkErrorCounter_t, and by field id.
LINK_COUNTERS = ["nvlink_replays", "nvlink_recoveries", "nvlink_flit_crc", "nvlink_data_crc"]
LINK_FIELDS = {
    nv.NVML_FI_DEV_NVLINK_GET_STATE: "nvlink_states",
    nv.NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS: "nvlink_receive_errors",
    nv.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS: "nvlink_recovery_events",
    nv.NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS: "nvlink_symbol_errors",
}
PAGES = ["pages_corrected", "pages_uncorrected"]


def error(name):
    return getattr(nv, f"NVMLError_{name}")()


def card(*changes, **about):
    """The healthy card, with a sample for each of `changes`. A change lasts until the next one of its sensor."""
    samples, state = [], HEALTHY["samples"][0]
    for change in changes or ({}, {}):
        state = state | {"xids": []} | change
        samples.append(state)
    return HEALTHY | about | {"samples": samples}


class Gpu:
    """Moves on by a sample whenever the clock events are read, and stays at the last."""

    def __init__(self, recording):
        self.recording, self.at, self.events = recording, -1, None
        self.driver = recording.get("driver", "580.178.04")
        first = FIRST_COUNTER[self.driver]
        self.fields = {230: "recovery_action"} | (dict(enumerate(COUNTERS, first)) if first else {})

    def advance(self):
        if self.at + 1 < len(self.recording["samples"]):
            self.at += 1
            if self.events is not None:
                self.events += self.recording["samples"][self.at].get("xids", [])

    def read(self, sensor):
        known = [sample[sensor] for sample in self.recording["samples"][: max(self.at, 0) + 1] if sensor in sample]
        if not known:
            raise error("NotSupported")
        if known[-1] == "NoValue":
            return 2**64 - 1
        if isinstance(known[-1], str):
            raise error(known[-1])
        return known[-1]

    def read_link(self, sensor, link):
        if link >= len(values := self.read(sensor)):
            raise error("InvalidArgument")
        if values[link] < 0:
            raise error("NotSupported")
        return values[link]


class Library:
    """`refusals` has an error's name for a function. One of `blocked` waits for `released`."""

    def __init__(self, recordings):
        self.gpus, self.sets = [Gpu(recording) for recording in recordings], {}
        self.refusals, self.blocked, self.released = {}, set(), threading.Event()
        self._lock = threading.Lock()

    def install(self, patch):
        patch(nv, "nvmlLib", self)
        patch(nv, "_nvmlGetFunctionPointer_cache", {})
        return self

    def __getattr__(self, name):
        if not name.startswith("nvml"):
            raise AttributeError(name)

        def call(*arguments):
            if name in self.blocked:
                self.released.wait(30)
            try:
                if name in self.refusals:
                    raise error(self.refusals[name])
                with self._lock:
                    self._call(name.removeprefix("nvml"), *[getattr(one, "_obj", one) for one in arguments])
            except nv.NVMLError as refusal:
                return refusal.value
            return nv.NVML_SUCCESS

        return call

    def _call(self, name, *arguments):
        match name, *arguments:
            case "InitWithFlags", _:
                pass
            case "SystemGetDriverVersion", text, _:
                text.value = self.gpus[0].driver.encode()
            case "DeviceGetMaxMigDeviceCount", _, count:
                count.value = 7
            case "DeviceGetMigDeviceHandleByIndex", board, slot, handle:
                if (place := self.gpus[_number(board) - 1].recording["instances"].get(slot.value)) is None:
                    raise error("NotFound")
                _point(handle, place + 1)
            case "DeviceGetCount_v2", count:
                count.value = sum("of_board" not in gpu.recording for gpu in self.gpus)
            case "DeviceGetHandleByIndex_v2", index, handle:
                _point(handle, index.value + 1)
            case "DeviceGetHandleByUUID", uuid, handle:
                uuids = [gpu.recording["uuid"].encode() for gpu in self.gpus]
                if uuid.value not in uuids:
                    raise error("NotFound")
                _point(handle, uuids.index(uuid.value) + 1)
            case "DeviceGetDeviceHandleFromMigDeviceHandle", instance, board:
                _point(board, _number(instance))
            case "EventSetCreate", events:
                _point(events, number := max(self.sets, default=0) + 1)
                self.sets[number] = None
            case "EventSetFree", events:
                del self.sets[_number(events)]
            case "DeviceRegisterEvents", handle, kinds, events if kinds.value == nv.nvmlEventTypeXidCriticalError:
                gpu = self.gpus[_number(handle) - 1]
                if refusal := gpu.recording["samples"][0].get("events"):
                    raise error(refusal)
                self.sets[_number(events)], gpu.events = gpu, []
            case "EventSetWait_v2", events, event, _:
                if not (waiting := self.sets[_number(events)].events):
                    raise error("Timeout")
                event.eventType, event.eventData = nv.nvmlEventTypeXidCriticalError, waiting.pop(0)
            case _, handle, *rest if name.startswith("DeviceGet"):
                _get(self.gpus[_number(handle) - 1], name.removeprefix("DeviceGet"), *rest)
            case _:
                raise AssertionError(f"nvml{name} is not a reading")


def _get(gpu, name, *arguments):
    if name == "CurrentClocksEventReasons":
        gpu.advance()
    for (function, *leading), sensors in (PLAIN | MEMBERS).items():
        if function == name and [one.value for one in arguments[: len(leading)]] == leading:
            outputs = arguments[len(leading) :]
            if isinstance(sensors, tuple):
                setattr(outputs[0], sensors[1], gpu.read(sensors[0]))
            else:
                for output, sensor in zip(outputs, sensors, strict=False):
                    output.value = gpu.read(sensor)
            return
    match name, *arguments:
        case (("Name" | "UUID"), text, _):
            text.value = gpu.recording[name.lower()].encode()
        case "PciInfo_v3", info:
            info.busId = BUS_ID
        case "NvLinkState", link, active:
            active.value = gpu.read_link("nvlink_states", link) == nv.NVML_NVLINK_STATE_ACTIVE
        case "NvLinkErrorCounter", link, counter, count:
            count.value = gpu.read_link(LINK_COUNTERS[counter], link)
        case "FieldValues", _, fields if fields[0].fieldId in LINK_FIELDS:
            try:
                fields[0].value.ullVal = gpu.read_link(LINK_FIELDS[fields[0].fieldId], fields[0].scopeId)
            except nv.NVMLError as refusal:
                fields[0].nvmlReturn = refusal.value
        case "FieldValues", _, fields:
            try:
                # Any other field is one of power smoothing's, whose values change too.
                sensor = gpu.fields.get(fields[0].fieldId)
                fields[0].value.ullVal = gpu.read(sensor) if sensor else 1000 + gpu.at
            except nv.NVMLError as refusal:
                fields[0].nvmlReturn = refusal.value
        case "RetiredPages", cause, count, _:
            count.value = gpu.read(PAGES[cause.value])
        case "ComputeRunningProcesses_v3", count, processes:
            count.value = len(pids := gpu.read("pids"))
            if pids and processes is None:
                raise error("InsufficientSize")
            for process, pid in zip(processes or (), pids, strict=False):
                process.pid = pid
        case _:
            raise AssertionError(f"nvmlDeviceGet{name} is not replayed")


def _point(pointer, number):
    ctypes.c_void_p.from_buffer(pointer).value = number


def _number(pointer):
    return ctypes.c_void_p.from_buffer(pointer).value
