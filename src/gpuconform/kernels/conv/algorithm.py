"""Gives one of our convolution algorithms the signature of torch's `conv2d`, and caps its workspace."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from gpuconform.device.precision import fp32_precision
from gpuconform.kernels.conv.stages import overhead
from gpuconform.kernels.conv.workspace import CAP_BYTES, in_pieces, split
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs


class Implementation(Protocol):
    """What an algorithm's module defines. `on_cuda` and `on_cpu` both mark their steps, as stages.py describes."""

    def on_cuda(self, inputs: ConvInputs, /) -> torch.Tensor: ...

    def on_cpu(self, inputs: ConvInputs, /) -> torch.Tensor: ...

    def workspace_bytes(self, case: ConvCase, /) -> int:
        """Returns the most memory that `on_cuda` holds at once, beside the operands and the output."""


@dataclass(frozen=True)
class ConvAlgorithm:
    """A convolution. Its implementation gets contiguous operands, unless it takes `any_layout`.

    A case that would need more than `cap_bytes` is computed in pieces, with fewer samples, filters, rows or columns.
    """

    implementation: Implementation
    any_layout: bool = False
    cap_bytes: int = CAP_BYTES

    def __call__(self, *arguments: Any) -> torch.Tensor:
        inputs = ConvInputs(*arguments)
        case, copied = inputs.case, not (self.any_layout or inputs.is_contiguous)
        extents = split(
            self.implementation.workspace_bytes, case, inputs.x.element_size(), copied, self.cap_bytes
        ).extents
        with fp32_precision("ieee"):
            return self._convolve(inputs) if extents == case.out_shape else in_pieces(self._convolve, inputs, extents)

    def workspace_bytes(self, case: ConvCase, dtype: torch.dtype) -> int:
        """Returns the most memory that a call on a GPU holds, beside contiguous operands and the output."""
        return split(self.implementation.workspace_bytes, case, dtype.itemsize, False, self.cap_bytes).workspace_bytes

    def _convolve(self, inputs: ConvInputs) -> torch.Tensor:
        if not (self.any_layout or inputs.is_contiguous):
            inputs = overhead(inputs.contiguous)
        return self.implementation.on_cuda(inputs) if inputs.x.is_cuda else self.implementation.on_cpu(inputs)
