"""Giving back the GPU memory that earlier tests of this process left behind."""

import functools
import gc
import sys

MAX_KEPT_BYTES, MAX_IDLE_BYTES = 2**28, 2**30


def clear_operand_caches() -> None:
    """Tests keep their last operands and references for the next subject, in caches of a limited size."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("gpuconform.")]
    for value in (value for module in modules for value in vars(module).values()):
        if isinstance(value, functools._lru_cache_wrapper) and value.cache_parameters()["maxsize"] is not None:
            value.cache_clear()
    gc.collect()


def make_room(keep_operands: bool) -> None:
    """Leave the other workers of this GPU what the next test will not use. Small amounts are not worth the time."""
    import torch

    if not keep_operands and torch.cuda.memory_allocated() > MAX_KEPT_BYTES:
        clear_operand_caches()
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > MAX_IDLE_BYTES:
        torch.cuda.empty_cache()
