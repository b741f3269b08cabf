"""Memory meters that also record each allocation and release, and that leave the allocator's cache alone."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from gpuconform.core.outcomes import Inconclusive
from gpuconform.device.discovery import Device
from gpuconform.measure.memory import LiveTensors
from gpuconform.measure.readings import ALLOCATOR

TORCH_FOLDER = f"{Path(torch.__file__).parent}/"


class AllocatorEvent(NamedTuple):
    """One allocation or, with a negative size, one release. Blocks that are live together differ in `key`."""

    key: int
    size_bytes: int
    origin: str = ""


class Segment(NamedTuple):
    """Memory that the allocator took from the driver."""

    address: int
    size_bytes: int


class Snapshot(NamedTuple):
    """What is held now, and the peak, changes and new segments since the previous snapshot.

    The CPU reserves what is requested, and has no segments.
    """

    requested_bytes: int
    peak_bytes: int
    reserved_bytes: int
    changes: list[AllocatorEvent]
    segments: tuple[Segment, ...] = ()


class AllocationTracker(Protocol):
    def snapshot(self) -> Snapshot: ...


@contextmanager
def track_allocations(device: Device) -> Iterator[AllocationTracker]:
    """Track a device's allocations. Make operands inside it: on the CPU, a view of an older one counts as new."""
    if not device.is_cuda:
        with CpuTracker() as tensors:
            yield tensors
        return
    # Garbage that was freed meanwhile would hide as much growth.
    gc.collect()
    with torch.cuda.device(device.torch):
        _require_statistics(device)
        try:
            yield CudaTracker()
        finally:
            torch.cuda.memory._record_memory_history(None)


def _require_statistics(device: Device) -> None:
    """Refuse an allocator whose settings leave its statistics at zero, since every limit would then pass."""
    probe = torch.empty(1, device=device.torch)
    if torch.cuda.memory_stats().get("requested_bytes.all.current", 0) < probe.nbytes:
        raise Inconclusive(
            "torch's allocator does not count what is requested: "
            "unset PYTORCH_NO_CUDA_MEMORY_CACHING, and any `backend` in PYTORCH_ALLOC_CONF or PYTORCH_CUDA_ALLOC_CONF"
        )
    # The probe's segment would be missing from the history.
    del probe
    torch.cuda.empty_cache()


def release_everything() -> bool:
    """Free all that torch caches on the current GPU, and return whether its allocator now holds nothing."""
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() == 0


class CudaTracker:
    """Reads the statistics of torch's CUDA allocator. The allocator's history only explains those figures."""

    def __init__(self) -> None:
        self._begin()

    def snapshot(self) -> Snapshot:
        torch.cuda.synchronize()
        statistics = torch.cuda.memory_stats()
        history = torch.cuda.memory._snapshot()
        self._begin()
        names = "requested_bytes.all.current", "requested_bytes.all.peak", "reserved_bytes.all.current"
        requested, peak, reserved = (statistics[name] for name in names)
        trace = history["device_traces"][torch.cuda.current_device()]
        return Snapshot(requested, peak, reserved, events_in(trace), segments_in(trace))

    def _begin(self) -> None:
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.memory._record_memory_history("all", context="alloc", stacks="python", clear_history=True)


def events_in(trace: list[dict[str, Any]]) -> list[AllocatorEvent]:
    """List the allocations and releases in one device's trace from the allocator's history."""
    return [
        AllocatorEvent(entry["addr"], entry["size"], _origin(entry.get("frames", [])))
        if entry["action"] == "alloc"
        else AllocatorEvent(entry["addr"], -entry["size"])
        for entry in trace
        if entry["action"] in ("alloc", "free_completed")
    ]


def segments_in(trace: list[dict[str, Any]]) -> tuple[Segment, ...]:
    return tuple(Segment(entry["addr"], entry["size"]) for entry in trace if entry["action"] == "segment_alloc")


def _origin(frames: list[dict[str, Any]]) -> str:
    """Name the innermost frame outside torch. An allocation without frames comes from autograd's own thread."""
    if not frames:
        return "the backward pass"
    frame = next((frame for frame in frames if not frame["filename"].startswith(TORCH_FOLDER)), frames[0])
    return f"{frame['name']} at {frame['filename'].rpartition('/')[2]}:{frame['line']}"


class CpuTracker(LiveTensors):
    """Records the storages that torch's operations create and free on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self._changes: list[AllocatorEvent] = []

    def snapshot(self) -> Snapshot:
        changes, self._changes = self._changes, []
        peak, requested = self.peak()[ALLOCATOR], self.settled()[ALLOCATOR]
        return Snapshot(requested, peak, requested, [change for change in changes if change.size_bytes])

    def _allocated(self, key: int, tensor: torch.Tensor, operation: Any) -> None:
        super()._allocated(key, tensor, operation)
        what = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        self._changes.append(AllocatorEvent(key, self._sizes[key], f"{what} from {operation.overloadpacket.__name__}"))

    def _freed(self, key: int) -> None:
        self._changes.append(AllocatorEvent(key, -self._sizes[key]))
        super()._freed(key)
