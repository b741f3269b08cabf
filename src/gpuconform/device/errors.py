"""What an error says about the device."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """On the device or the host, as torch, CuPy or a CUDA library words it."""
    words = ("allocate memory", "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


def bytes_held_by_others() -> int:
    """What is in use on the current GPU beside this process's allocator, if that is more than a quarter of it."""
    free, total = torch.cuda.mem_get_info()
    others = total - free - torch.cuda.memory_reserved()
    return others if others > total / 4 else 0


def context_is_lost() -> bool:
    """After an illegal address or a device-side assert, every CUDA call of this process fails."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
