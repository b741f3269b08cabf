"""torch's global switches for fp32 products, set for one block and then put back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch


@contextmanager
def fp32_precision(precision: Literal["ieee", "tf32"]) -> Iterator[None]:
    """Make cuBLAS and cuDNN use strict fp32, or let them use TF32. cuDNN's default is TF32."""
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = precision
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value


def with_backward_precision(output: torch.Tensor, precision: Literal["ieee", "tf32"]) -> torch.Tensor:
    """Apply `fp32_precision` to the backward pass of the operation that made `output`, which runs much later."""
    if output.grad_fn is not None:
        stack = ExitStack()
        output.grad_fn.register_prehook(lambda gradients: stack.enter_context(fp32_precision(precision)))
        output.grad_fn.register_hook(lambda inputs, outputs: stack.close())
    return output


@contextmanager
def fp32_sums() -> Iterator[None]:
    """Keep cuBLAS from adding the parts of a split 16-bit product in 16 bits, which torch allows by default."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
    matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction = before
