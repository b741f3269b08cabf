"""Each back end of torch's `scaled_dot_product_attention`, and the one that torch picks."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.precision import fp32_precision
from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.subjects import Subject, register

NARROW = (torch.float16, torch.bfloat16)
NO_KERNEL = ("No available kernel", "No viable backend", "same num_heads")


def _forced(name: str, backend: SDPBackend | None) -> Callable[..., torch.Tensor]:
    def attend(*arguments: Any, **keywords: Any) -> torch.Tensor:
        try:
            with fp32_precision("ieee"), contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(*arguments, **keywords)
        except RuntimeError as error:
            if any(words in str(error) for words in NO_KERNEL):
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
        # cuDNN compiles for up to a second on meeting a new shape, and torch prefers it on Hopper.
        case_stride = 8 if backend in (SDPBackend.CUDNN_ATTENTION, None) else 1
        described = (f"sdpa.{name}", _forced(name, backend), dtype, devices, arithmetic)
        level = Level.DEEP if dtype == torch.float16 else Level.STANDARD
        fewer: dict[str, Any] = {
            "case_stride": case_stride,
            "strength": 3 if backend == SDPBackend.EFFICIENT_ATTENTION else 2,
        }
        register(Subject("attention", *described, differentiable=True, level=level, vendor=True, **fewer))


_register("math", SDPBackend.MATH, (torch.float32,), ("cpu", "cuda"))
_register("math", SDPBackend.MATH, (torch.bfloat16,))
_register("flash", SDPBackend.FLASH_ATTENTION, NARROW)
_register("efficient", SDPBackend.EFFICIENT_ATTENTION, (torch.float32, *NARROW))
_register("cudnn", SDPBackend.CUDNN_ATTENTION, NARROW)
_register("default", None, (torch.bfloat16,))
