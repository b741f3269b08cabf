"""Makes CPU tensors take the paths through torch that CUDA tensors take.

The two differ above the kernels: in what autocast converts, and in the operations that choose others by device.
"""

import functools
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from gpuconform.workloads.vram.prediction.attention import attention
from gpuconform.workloads.vram.prediction.shape_only import Unpredictable, all_of
from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu

aten = torch.ops.aten
AUTOCAST_HEADER = Path(torch.__file__).with_name("include") / "ATen" / "autocast_mode.h"
LOWER, FP32, FP32_RESULT, WIDEST = "LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"
NO_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


@contextmanager
def dispatched_as_on(gpu: TargetGpu) -> Iterator[None]:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    on_the_cpu = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    kernels: dict[str, Callable[..., Any]] = dict.fromkeys(on_the_cpu, torch.library.fallthrough_kernel)
    for name, policy in autocast_policies().items():
        kernels[name] = functools.partial(_autocast, _overload(name), policy)
        # The CPU's own kernel does the same, and keeps its copies of the weights as CUDA's does.
        if policy == LOWER and name in on_the_cpu:
            del kernels[name]
    device_dependent = {
        "dropout": _dropout,
        "rms_norm": _rms_norm,
        "softmax.int": functools.partial(_softmax, aten._softmax),
        "log_softmax.int": functools.partial(_softmax, aten._log_softmax),
        "scaled_dot_product_attention": functools.partial(attention, gpu),
    }
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for key, table in (("AutocastCPU", kernels), ("AutogradCPU", device_dependent)):
                for name, kernel in table.items():
                    library.impl(name, kernel, key, allow_override=True)
        yield


@functools.cache
def autocast_policies() -> dict[str, str]:
    """Reads CUDA's autocast policy for each operation from the lists that the installed torch was built with."""
    try:
        header = AUTOCAST_HEADER.read_text().replace("\\\n", " ")
    except OSError as error:
        raise Unpredictable(f"this torch was installed without its headers, and {AUTOCAST_HEADER} is needed") from error
    policies: dict[str, str] = {}
    for policy in (LOWER, FP32, FP32_RESULT, WIDEST):
        if not (listed := re.search(rf"#define AT_FORALL_{policy}\(_\)(.*)", header)):
            raise Unpredictable(f"{AUTOCAST_HEADER} has no list of {policy}: this version of torch is not supported")
        policies |= {re.sub(r",\s*", ".", name): policy for name in re.findall(r"_\(([\w, ]+)\)", listed[1])}
    return policies


def _overload(name: str) -> OpOverload:
    packet, _, overload = name.partition(".")
    operation: OpOverload = getattr(getattr(aten, packet), overload or "default")
    return operation


def _autocast(operation: OpOverload, policy: str, *arguments: Any, **keywords: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(NO_AUTOCAST):
        if policy == FP32_RESULT:
            given = any(isinstance(value, torch.dtype) for value in (*arguments, *keywords.values()))
            wide = {} if given or not _is_eligible(arguments[0]) else {"dtype": torch.float32}
            return operation(*arguments, **keywords | wide)
        narrow = policy == LOWER or (
            policy == WIDEST and all(tensor.dtype != torch.float32 for tensor in all_of(Tensor, arguments))
        )
        dtype = torch.get_autocast_dtype("cpu") if narrow else torch.float32
        return operation(*_converted(dtype, arguments), **keywords)


def _converted(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_converted(dtype, item) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _is_eligible(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    """CUDA runs one kernel and keeps a mask of bytes, where the CPU keeps a mask as wide as the values."""
    if not train or p == 0:
        return x
    return aten.native_dropout(x, p, train)[0] if p < 1 else aten.dropout.default.decompose(x, p, train)


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    if weight is not None and weight.dtype != x.dtype:
        return aten.rms_norm.default.decompose(x, shape, weight, eps)
    return _FusedRmsNorm.apply(x, weight, len(shape))  # type: ignore[no-untyped-call]


class _FusedRmsNorm(torch.autograd.Function):
    """Allocates as CUDA's fused RMS norm does. torch would decompose that operation for a CPU tensor."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor | None, dimensions: int) -> Tensor:
        context.save_for_backward(x, weight, x.new_empty(x.shape[:-dimensions], dtype=torch.float32))
        return x.new_empty(x.shape)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (*(None if given is None else given.new_empty(given.shape) for given in context.saved_tensors[:2]), None)


def _softmax(kernel: Callable[..., Tensor], x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """The kernel itself widens fp16, but not bf16."""
    widens = (x.dtype, dtype) == (torch.float16, torch.float32)
    return kernel(x if widens or dtype is None else x.to(dtype), dim, widens)
