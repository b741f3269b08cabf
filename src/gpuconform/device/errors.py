"""Telling what an exception means for the device: no memory left, or a lost context."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the device or the host ran out of memory, as torch, CuPy or a CUDA library words it."""
    words = ("allocate memory", "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


def bytes_held_by_others() -> int:
    """Return the current GPU's memory in use outside our allocator, or 0 if that is at most a quarter of it."""
    free, total = torch.cuda.mem_get_info()
    others = total - free - torch.cuda.memory_reserved()
    return others if others > total / 4 else 0


def context_is_lost() -> bool:
    """Whether every CUDA call of this process now fails, as after an illegal address or a device-side assert."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
