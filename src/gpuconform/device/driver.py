"""The GPUs that CUDA sees, asked of the driver itself, which needs neither a context nor torch."""

import ctypes
import uuid


def visible_uuids() -> list[str]:
    """In CUDA's order, within CUDA_VISIBLE_DEVICES, and spelled as that variable takes them. Empty on any error."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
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
