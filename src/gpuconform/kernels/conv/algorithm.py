"""One of our own convolution algorithms, as the function of a subject."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from gpuconform.device.precision import fp32_precision
from gpuconform.kernels.conv.stages import overhead
from gpuconform.kernels.conv.workspace import CAP_BYTES, in_pieces, split
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs


class Forms(Protocol):
    """A module or an object. Both forms mark their steps as stages.py says."""

    def on_cuda(self, inputs: ConvInputs, /) -> torch.Tensor: ...

    def on_cpu(self, inputs: ConvInputs, /) -> torch.Tensor: ...

    def workspace_bytes(self, case: ConvCase, /) -> int:
        """The most that `on_cuda` holds at once beside operands and output."""


@dataclass(frozen=True)
class Algorithm:
    """The forms get contiguous operands, unless they take `any_layout`.

    A case that would need more than `cap_bytes` reaches them in pieces, with fewer samples, filters, rows or columns.
    """

    forms: Forms
    any_layout: bool = False
    cap_bytes: int = CAP_BYTES

    def __call__(self, *arguments: Any) -> torch.Tensor:
        inputs = ConvInputs(*arguments)
        case, copied = inputs.case, not (self.any_layout or inputs.is_contiguous)
        extents = split(self.forms.workspace_bytes, case, inputs.x.element_size(), copied, self.cap_bytes).extents
        with fp32_precision("ieee"):
            return self._convolve(inputs) if extents == case.out_shape else in_pieces(self._convolve, inputs, extents)

    def workspace_bytes(self, case: ConvCase, dtype: torch.dtype) -> int:
        """The most that a call on a GPU holds beside contiguous operands and the output."""
        return split(self.forms.workspace_bytes, case, dtype.itemsize, False, self.cap_bytes).workspace_bytes

    def _convolve(self, inputs: ConvInputs) -> torch.Tensor:
        if not (self.any_layout or inputs.is_contiguous):
            inputs = overhead(inputs.contiguous)
        return self.forms.on_cuda(inputs) if inputs.x.is_cuda else self.forms.on_cpu(inputs)
