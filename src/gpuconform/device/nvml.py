"""Readings from NVML, by UUID, since NVML's indexes ignore CUDA_VISIBLE_DEVICES. None means unknown."""

import functools
import importlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypeVar

T = TypeVar("T")


class _LazyPynvml:
    """Imports pynvml when it is first used, since `gpuconform doctor` must start where pynvml is broken."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("pynvml"), name)


pynvml = _LazyPynvml()

# Bits of nvmlClocksEventReasons. The software power cap is left out: any large GEMM on a healthy card meets it.
SLOWDOWNS = {0x08: "hardware slowdown", 0x20: "thermal slowdown", 0x40: "thermal slowdown", 0x80: "power brake"}

MAX_NVLINKS = 36
NVLINK_ABSENT, NVLINK_INACTIVE = -1, 0
"""The states of a link that is not up. NVML has three more: active, asleep, and active with its traffic stopped."""

NVLINK_STATE_FIELD, NVLINK_TO_SWITCH = 165, 2
"""These are NVML_FI_DEV_NVLINK_GET_STATE and NVML_NVLINK_DEVICE_TYPE_SWITCH."""


def gpu_count() -> int:
    return _read(pynvml.nvmlDeviceGetCount) or 0


def gpu_names() -> list[str]:
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(gpu_count()))
    return _read(lambda: list(map(pynvml.nvmlDeviceGetName, handles))) or []


def compute_uuids() -> list[str]:
    """List every GPU that CUDA could be pinned to. A card with MIG on stands for its instances."""
    uuids = []
    for index in range(gpu_count()):
        if (board := _read(functools.partial(pynvml.nvmlDeviceGetHandleByIndex, index))) is not None:
            uuids += [_read(functools.partial(pynvml.nvmlDeviceGetUUID, gpu)) for gpu in _instances_or_whole(board)]
    return list(filter(None, uuids))


def driver_version() -> str | None:
    return _read(pynvml.nvmlSystemGetDriverVersion)


def power_limit_w(uuid: str) -> int | None:
    return _read(lambda: round(pynvml.nvmlDeviceGetEnforcedPowerLimit(_board(uuid)) / 1000))


def power_w(uuid: str) -> float | None:
    return _read(lambda: pynvml.nvmlDeviceGetPowerUsage(_board(uuid)) / 1000)


def temperature_c(uuid: str) -> int | None:
    return _read(lambda: pynvml.nvmlDeviceGetTemperature(_board(uuid), pynvml.NVML_TEMPERATURE_GPU))


def bus_width_bits(uuid: str) -> int | None:
    """Return the width of the whole board's memory bus, of which a MIG instance has only a part."""
    return _read(lambda: pynvml.nvmlDeviceGetMemoryBusWidth(_board(uuid))) or None


def max_memory_clock_mhz(uuid: str) -> int | None:
    return _read(lambda: pynvml.nvmlDeviceGetMaxClockInfo(_board(uuid), pynvml.NVML_CLOCK_MEM)) or None


def board_value(name: str, uuid: str, *arguments: int) -> int | None:
    """Return what the function nvmlDeviceGet`name` gives for the whole board."""
    return _read(lambda: int(getattr(pynvml, f"nvmlDeviceGet{name}")(_board(uuid), *arguments)))


def c2c_links(uuid: str) -> tuple[int, int] | None:
    """Return the number of NVLink-C2C links to the host and the MB/s of each, if the first is active."""
    fields = [getattr(pynvml, f"NVML_FI_DEV_C2C_LINK_{name}") for name in ("COUNT", "GET_MAX_BW", "GET_STATUS")]
    answers = _read(lambda: pynvml.nvmlDeviceGetFieldValues(_board(uuid), fields)) or ()
    numbers = [answer.value.uiVal for answer in answers if not answer.nvmlReturn and answer.value.uiVal]
    return (numbers[0], numbers[1]) if len(numbers) == len(fields) else None


def nvlink_states(board: Any) -> list[int]:
    """List the state of each NVLink of a board's handle, up to the last that it has. NVML's errors are raised."""
    states = []
    for link in range(MAX_NVLINKS):
        try:
            states.append(pynvml.nvmlDeviceGetNvLinkState(board, link) or _idle_nvlink_state(board, link))
        except pynvml.NVMLError as error:
            if error.value not in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT):
                raise
            states.append(NVLINK_ABSENT)
    while states and states[-1] == NVLINK_ABSENT:
        states.pop()
    return states


def has_nvswitch(uuid: str) -> bool:
    """Whether a link that is up leads to an NVSwitch."""
    states = _read(lambda: nvlink_states(_board(uuid))) or []
    up = (link for link, state in enumerate(states) if state > NVLINK_INACTIVE)
    return any(board_value("NvLinkRemoteDeviceType", uuid, link) == NVLINK_TO_SWITCH for link in up)


def are_nvlinked(uuid: str, other: str) -> bool:
    status = _read(
        lambda: pynvml.nvmlDeviceGetP2PStatus(_board(uuid), _board(other), pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    )
    return bool(status == pynvml.NVML_P2P_STATUS_OK)


def common_ancestor(uuid: str, other: str) -> int | None:
    """Return how far up the PCIe tree the paths of two GPUs meet, as an nvmlGpuTopologyLevel_t."""
    return _read(lambda: pynvml.nvmlDeviceGetTopologyCommonAncestor(_board(uuid), _board(other)))


def pci_address(uuid: str) -> str | None:
    """Return the GPU's address as sysfs spells it."""
    info = _read(lambda: pynvml.nvmlDeviceGetPciInfo(_board(uuid)))
    return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0" if info else None


def model(uuid: str) -> str | None:
    return _read(lambda: pynvml.nvmlDeviceGetName(_board(uuid)))


def used_bytes(uuid: str) -> int | None:
    """Return the memory that all processes use."""
    return _read(lambda: _memory(uuid).used)


def process_bytes(uuid: str, kind: Literal["Compute", "Graphics"]) -> dict[int, int | None]:
    """Map each PID to the memory that it uses. Windows' driver model, which WSL has too, gives no sizes."""
    listing = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses")
    processes = _read(lambda: listing(pynvml.nvmlDeviceGetHandleByUUID(uuid))) or ()
    return {process.pid: process.usedGpuMemory for process in processes}


def drives_a_display(uuid: str) -> bool:
    return bool(_read(lambda: pynvml.nvmlDeviceGetDisplayActive(_board(uuid))))


def free_bytes(uuid: str) -> int | None:
    return _read(lambda: _memory(uuid).free)


def slowdown(uuid: str) -> str | None:
    """Name what is holding the clocks down at this moment, if NVML knows of anything."""
    mask = _read(lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(_board(uuid))) or 0
    return ", ".join(sorted({name for bit, name in SLOWDOWNS.items() if mask & bit})) or None


def _idle_nvlink_state(board: Any, link: int) -> int:
    """Tell a link that sleeps to save power from one that is down, which only this field can."""
    with suppress(pynvml.NVMLError):
        (answer,) = pynvml.nvmlDeviceGetFieldValues(board, [(NVLINK_STATE_FIELD, link)])
        if not answer.nvmlReturn:
            return int(answer.value.uiVal)
    return NVLINK_INACTIVE


def _instances_or_whole(board: Any) -> list[Any]:
    if not _read(lambda: pynvml.nvmlDeviceGetMigMode(board)[0]):
        return [board]
    # A slot with no instance answers NotFound.
    slots = range(_read(lambda: pynvml.nvmlDeviceGetMaxMigDeviceCount(board)) or 0)
    handles = (_read(functools.partial(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, board, slot)) for slot in slots)
    return [handle for handle in handles if handle is not None]


def _memory(uuid: str) -> Any:
    """Read the memory by version 2 of the call. Version 1 counts what the driver reserves for itself as used."""
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid), pynvml.nvmlMemory_v2)


@functools.cache
def _board(uuid: str) -> Any:
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if uuid.startswith("MIG-") else handle


@functools.cache
def _start() -> None:
    pynvml.nvmlInit()


def _read(reading: Callable[[], T]) -> T | None:
    try:
        _start()
        return reading()
    except pynvml.NVMLError:
        return None
