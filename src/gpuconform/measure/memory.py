"""Memory meters: torch's allocator and NVML on a GPU, live tensor bytes on the CPU."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpuconform.core.outcomes import BusyOrThrottled
from gpuconform.device.discovery import Device
from gpuconform.measure.driver_memory import DriverMemory
from gpuconform.measure.readings import ALLOCATOR, NVML, MemoryReading


class Meter(Protocol):
    def settled(self) -> MemoryReading:
        """Return what is held now, once the allocator has given back all that it can."""

    def peak(self) -> MemoryReading:
        """Return the most that was held since the last call of either method."""


@contextmanager
def metered(device: Device) -> Iterator[Meter]:
    """Give a device's meter. On a GPU, enter it before the process has a CUDA context, to count that too."""
    if device.is_cuda:
        meter = CudaMeter(device)
        with torch.cuda.device(device.torch):
            yield meter
    else:
        with LiveTensors() as tensors:
            yield tensors


class CudaMeter:
    """Reads the bytes requested from torch's allocator, which repeat exactly, and those that NVML shows as taken."""

    def __init__(self, device: Device) -> None:
        self._driver = DriverMemory(device)

    def settled(self) -> MemoryReading:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return self._read("current")

    def peak(self) -> MemoryReading:
        # NVML keeps no peak, but the allocator returns nothing to the driver until `settled` makes it.
        torch.cuda.synchronize()
        return self._read("peak")

    def _read(self, statistic: str) -> MemoryReading:
        statistics = torch.cuda.memory_stats()
        torch.cuda.reset_peak_memory_stats()
        reading = {ALLOCATOR: statistics[f"requested_bytes.all.{statistic}"]}
        if (taken := self._driver.taken_bytes()) is not None:
            reading[NVML] = taken
            if reading[NVML] < statistics["reserved_bytes.all.current"]:
                raise BusyOrThrottled(
                    "NVML shows less memory in use than torch holds: another process freed some meanwhile"
                )
        return reading


class LiveTensors(TorchDispatchMode):
    """Counts the storage of every tensor that an operation returns, until that storage is freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sizes: dict[int, int] = {}
        self._live_bytes = self._peak_bytes = 0

    def settled(self) -> MemoryReading:
        self._peak_bytes = self._live_bytes
        return {ALLOCATOR: self._live_bytes}

    def peak(self) -> MemoryReading:
        reading = {ALLOCATOR: self._peak_bytes}
        self._peak_bytes = self._live_bytes
        return reading

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self._sizes:
                self._allocated(id(storage), tensor, func)
                weakref.finalize(storage, self._freed, id(storage))
        self._peak_bytes = max(self._peak_bytes, self._live_bytes)
        return result

    def _allocated(self, key: int, tensor: torch.Tensor, operation: Any) -> None:
        self._sizes[key] = tensor.untyped_storage().nbytes()
        self._live_bytes += self._sizes[key]

    def _freed(self, key: int) -> None:
        self._live_bytes -= self._sizes.pop(key)
