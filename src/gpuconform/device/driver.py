"""Calls to the CUDA driver that need neither a context nor torch."""

import ctypes
import uuid
from typing import Any

LIBRARY = "libcuda.so.1"


def visible_uuids() -> list[str]:
    """List the GPUs that CUDA sees, in its order and as CUDA_VISIBLE_DEVICES spells them. Any error gives none."""
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError:
        return []
    count, handle = ctypes.c_int(), ctypes.c_int()
    raw, name = ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    uuids = []
    for index in range(count.value):
        if (
            driver.cuDeviceGet(ctypes.byref(handle), index)
            or driver.cuDeviceGetUuid_v2(raw, handle)
            or driver.cuDeviceGetName(name, len(name), handle)
        ):
            return []
        uuids.append(f"{'MIG' if b' MIG ' in name.value else 'GPU'}-{uuid.UUID(bytes=raw.raw)}")
    return uuids


def checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    """Raise if a call of `cuda.bindings.driver` failed, and otherwise return its results without the status."""
    if int(returned[0]):
        raise RuntimeError(repr(returned[0]))
    return returned[1:]
