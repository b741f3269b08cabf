"""Which size of model a GPU gets, and whether it has enough free memory for one now. Importing this needs no torch."""

from gpuconform.core.outcomes import BusyOrThrottled, CheckSkipped, NotApplicable
from gpuconform.device.architectures import architecture_named
from gpuconform.device.discovery import Device
from gpuconform.device.releasing import clear_operand_caches

GIB = 2**30
CONTEXT_HEADROOM_BYTES = 2 * GIB
"""This is left free beside torch's memory, for the measuring process's context and kernels."""

OTHER_PROCESSES_BYTES = 5 * GIB // 2
"""A GPU that is not busy may have this much in use: 1 GiB for the worker's context, and the rest for a desktop."""

CUT_JOB_BYTES = 3 * GIB
"""A cut model reserves at most this. With the two above it makes 7.5 GiB, which CUDA can use of an 8 GB card."""

MIN_BYTES_FOR_FULL_SIZE = 36 * GIB
"""On a card of this size, the full phi-1.5 and the full model of the leak checks fit beside other processes."""


def runs_full_size_models(device: Device) -> bool:
    """The card's size decides, and not what is free, so that a card's tests are the same in every run."""
    return device.memory_bytes is None or device.memory_bytes >= MIN_BYTES_FOR_FULL_SIZE


def has_bf16(device: Device) -> bool:
    return device.architecture is None or architecture_named(device.architecture).has_bf16


def memory_shortage(name: str, needed_bytes: int, device: Device) -> CheckSkipped | None:
    """Returns NotApplicable for a GPU that is too small and BusyOrThrottled for a busy one, or None if all fits."""
    free, total = _free_and_total_bytes(device)
    if needed_bytes > free:
        clear_operand_caches()
        free, total = _free_and_total_bytes(device)
    if needed_bytes <= free:
        return None
    figures = f"{name} needs {needed_bytes / GIB:.1f} GiB, and {free / GIB:.1f} of {total / GIB:.1f} are free"
    return (
        NotApplicable(figures)
        if needed_bytes + OTHER_PROCESSES_BYTES > total
        else BusyOrThrottled(f"{figures}: the GPU is busy")
    )


def require_free_memory(name: str, needed_bytes: int, device: Device) -> None:
    if problem := memory_shortage(name, needed_bytes, device):
        raise problem


def _free_and_total_bytes(device: Device) -> tuple[int, int]:
    import torch

    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device.torch)
