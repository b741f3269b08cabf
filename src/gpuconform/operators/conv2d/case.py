"""The shape of one convolution, and its operands."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuconform.device.cuda import by_value
from gpuconform.numerics.draws import RandomSource

Pair = tuple[int, int]


@dataclass(frozen=True)
class ConvCase:
    """Pairs are (height, width). A subject's `supports` function receives one of these."""

    batch: int
    in_channels: int
    out_channels: int
    size: Pair
    filter_size: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    bias: bool = True
    name: str = field(default="", repr=False, compare=False)

    @property
    def id(self) -> str:
        return f"{self.name}-batch={self.batch}"

    @property
    def group_channels(self) -> int:
        return self.in_channels // self.groups

    @property
    def terms(self) -> int:
        return self.group_channels * math.prod(self.filter_size)

    @property
    def window(self) -> Pair:
        """The span of the input that one output reads."""
        height, width = (d * (f - 1) + 1 for d, f in zip(self.dilation, self.filter_size, strict=True))
        return height, width

    @property
    def out_size(self) -> Pair:
        height, width = ((self.size[a] + 2 * self.padding[a] - self.window[a]) // self.stride[a] + 1 for a in (0, 1))
        return height, width

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.batch, self.in_channels, *self.size)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.out_channels, self.group_channels, *self.filter_size)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (self.batch, self.out_channels, *self.out_size)

    def as_struct(self) -> np.ndarray[Any, Any]:
        """The `Shape` of shape.cuh."""
        pairs = (*self.size, *self.filter_size, *self.stride, *self.padding, *self.dilation, *self.out_size)
        return by_value(np.array([self.batch, self.in_channels, self.out_channels, self.groups, *pairs], np.int32))


class ConvInputs(NamedTuple):
    """The arguments of a subject, in the order of `torch.nn.functional.conv2d`."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    @property
    def case(self) -> ConvCase:
        batch, channels, height, width = self.x.shape
        filters, _, filter_height, filter_width = self.weight.shape
        sizes = (height, width), (filter_height, filter_width)
        options = self.stride, self.padding, self.dilation
        return ConvCase(batch, channels, filters, *sizes, *options, groups=self.groups, bias=self.bias is not None)

    @property
    def is_contiguous(self) -> bool:
        return all(tensor.is_contiguous() for tensor in self.tensors)

    def contiguous(self) -> "ConvInputs":
        bias = None if self.bias is None else self.bias.contiguous()
        return self._replace(x=self.x.contiguous(), weight=self.weight.contiguous(), bias=bias)

    @property
    def named(self) -> dict[str, torch.Tensor]:
        return dict(zip(("x", "weight", "bias"), self.tensors, strict=False))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor in (self.x, self.weight, self.bias) if tensor is not None]

    def to(self, target: torch.device | torch.dtype) -> "ConvInputs":
        bias = None if self.bias is None else self.bias.to(target)
        return self._replace(x=self.x.to(target), weight=self.weight.to(target), bias=bias)

    def copy(self) -> "ConvInputs":
        bias = None if self.bias is None else self.bias.clone()
        return self._replace(x=self.x.clone(), weight=self.weight.clone(), bias=bias)

    def add_bias(self, y: torch.Tensor) -> torch.Tensor:
        return y if self.bias is None else y.add_(self.bias[:, None, None])


def random_inputs(case: ConvCase, dtype: torch.dtype, draws: RandomSource) -> ConvInputs:
    """Normal operands, scaled so that the outputs are about as large as the inputs."""
    x = draws.normal(case.x_shape, dtype)
    weight = draws.normal(case.weight_shape, dtype, deviation=case.terms**-0.5)
    bias = draws.normal([case.out_channels], dtype) if case.bias else None
    return ConvInputs(x, weight, bias, case.stride, case.padding, case.dilation, case.groups)


def integer_inputs(case: ConvCase, dtype: torch.dtype, draws: RandomSource, largest_product: int) -> ConvInputs:
    """Integers whose products stay within `largest_product`."""
    largest_weight = math.isqrt(largest_product)
    largest_x = largest_product // largest_weight
    x = draws.integers(case.x_shape, dtype, -largest_x, largest_x)
    weight = draws.integers(case.weight_shape, dtype, -largest_weight, largest_weight)
    bias = draws.integers([case.out_channels], dtype, -largest_x, largest_x) if case.bias else None
    return ConvInputs(x, weight, bias, case.stride, case.padding, case.dilation, case.groups)
