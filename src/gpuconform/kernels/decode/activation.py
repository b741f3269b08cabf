"""The MLP's activation, in fp32 with one rounding."""

import torch
from torch.nn import functional

from gpuconform.device.cuda import blocks_for
from gpuconform.kernels.decode.sources import source

KINDS = ("gated_silu", "gelu", "gelu_tanh")
"""They are in the order of the enum in activation.cu."""

THREADS = 128


def activate(kind: str, x: torch.Tensor, factor: torch.Tensor | None = None) -> torch.Tensor:
    """Returns the activation of `x`, times `factor`. Both have the same strides, as two halves of one product do."""
    return (on_cuda if x.is_cuda else on_cpu)(kind, x, factor)


def on_cuda(kind: str, x: torch.Tensor, factor: torch.Tensor | None) -> torch.Tensor:
    y = x.new_empty(x.shape)
    arguments = (x, factor, y, *x.shape, x.stride(0), KINDS.index(kind))
    source("activation").launch("activate", blocks_for(y.numel(), 8 * THREADS), THREADS, *arguments, overlap=True)
    return y


def on_cpu(kind: str, x: torch.Tensor, factor: torch.Tensor | None) -> torch.Tensor:
    if kind == "gated_silu":
        y = functional.silu(x.float())
    else:
        y = functional.gelu(x.float(), approximate="tanh" if kind == "gelu_tanh" else "none")
    return (y if factor is None else y * factor).half()
