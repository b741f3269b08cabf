"""Registers each backend of torch's `scaled_dot_product_attention`, and the one that torch picks."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.precision import fp32_precision
from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.subjects import Subject, register

HALF_DTYPES = (torch.float16, torch.bfloat16)
NO_KERNEL_MESSAGES = ("No available kernel", "No viable backend", "same num_heads")


def _forced(name: str, backend: SDPBackend | None) -> Callable[..., torch.Tensor]:
    def attend(*arguments: Any, **keywords: Any) -> torch.Tensor:
        try:
            with fp32_precision("ieee"), contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(*arguments, **keywords)
        except RuntimeError as error:
            if any(words in str(error) for words in NO_KERNEL_MESSAGES):
                raise NotApplicable(f"sdpa.{name}: torch has no such kernel for these operands") from error
            raise

    return attend


def _register(
    name: str, backend: SDPBackend | None, dtypes: tuple[torch.dtype, ...], devices: tuple[str, ...] = ("cuda",)
) -> None:
    for dtype in dtypes:
        # The memory-efficient kernel does fp32 on tensor cores.
        split = backend == SDPBackend.EFFICIENT_ATTENTION and dtype == torch.float32
        arithmetic = Arithmetic("3xtf32" if split else "exact")
        attend = _forced(name, backend)
        register(
            Subject("attention", f"sdpa.{name}", attend, dtype, devices, arithmetic, differentiable=True, vendor=True)
        )


_register("math", SDPBackend.MATH, (torch.float32,), ("cpu", "cuda"))
_register("math", SDPBackend.MATH, (torch.bfloat16,))
_register("flash", SDPBackend.FLASH_ATTENTION, HALF_DTYPES)
_register("efficient", SDPBackend.EFFICIENT_ATTENTION, (torch.float32, *HALF_DTYPES))
_register("cudnn", SDPBackend.CUDNN_ATTENTION, HALF_DTYPES)
_register("default", None, (torch.bfloat16,))
