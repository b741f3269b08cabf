"""Matrix products, convolutions and their gradients, each as a sum of products of two factors."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpuconform.numerics.dependence import SummedAxis
from gpuconform.numerics.formula.steps import per_axis

MAX_LOOPED_TAPS = 256
SAMPLES_PER_TAP = 8
MAX_WINDOW_ELEMENTS = 2**23


@dataclass(frozen=True)
class Product:
    """`contract(first, second)` plus `bias` is the step's result. `positions` are the factors' among its arguments."""

    first: Tensor
    second: Tensor
    positions: tuple[int, int]
    contract: Callable[[Tensor, Tensor], Tensor]
    summed: Sequence[SummedAxis]
    bias: Tensor | None = None

    @property
    def value(self) -> Tensor:
        value = self.contract(self.first, self.second)
        return value if self.bias is None else value.add_(self.bias)


@dataclass(frozen=True)
class Convolution:
    """A convolution along any number of axes. It never calls cuDNN: on a GPU it is a matrix product for each tap."""

    x_shape: Sequence[int]
    weight_shape: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @functools.cached_property
    def out_size(self) -> tuple[int, ...]:
        axes = zip(self.x_shape[2:], self.weight_shape[2:], self.stride, self.padding, self.dilation, strict=True)
        return tuple((side + 2 * p - d * (taps - 1) - 1) // s + 1 for side, taps, s, p, d in axes)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        if self._suits_torch(x):
            return torch.convolution(x, weight, None, *self._geometry)
        filters = weight.unflatten(0, (self.groups, -1))
        y = x.new_zeros(len(x), *filters.shape[:2], math.prod(self.out_size))
        for tap, window in self.windows(self.padded(x)):
            factors = filters[..., *tap], window.flatten(3)
            y = y.addcmul_(*factors) if weight.shape[1] == 1 else y.add_(torch.matmul(*factors))
        return y.view(len(x), -1, *self.out_size)

    def x_gradient(self, upstream: Tensor, weight: Tensor) -> Tensor:
        if self._suits_torch(weight):
            return self._torchs_gradient(0, upstream, upstream.new_zeros(self.x_shape), weight)
        filters, padded = weight.unflatten(0, (self.groups, -1)), self.padded(upstream.new_zeros(self.x_shape))
        for tap, window in self.windows(padded):
            window += (filters[..., *tap].mT @ self._by_group(upstream)).view(window.shape)
        inside: list[Any] = [slice(p, p + side) for p, side in zip(self.padding, self.x_shape[2:], strict=True)]
        return padded[..., *inside]

    def weight_gradient(self, upstream: Tensor, x: Tensor) -> Tensor:
        if self._suits_torch(x):
            return self._torchs_gradient(1, upstream, x, x.new_zeros(self.weight_shape))
        taps = [(self._by_group(upstream) @ window.flatten(3).mT).sum(0) for _, window in self.windows(self.padded(x))]
        return torch.stack(taps, -1).view(*self.weight_shape)

    def padded(self, x: Tensor, extra: int = 0) -> Tensor:
        return functional.pad(x, [padding + extra for padding in reversed(self.padding) for _ in range(2)])

    def windows(self, padded: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Yield each tap, and the view [batch, groups, group channels, *outputs] of the padded input that it meets."""
        grouped = padded.unflatten(1, (self.groups, -1))
        for tap in itertools.product(*map(range, self.weight_shape[2:])):
            axes = zip(tap, self.dilation, self.stride, self.out_size, strict=True)
            yield tap, grouped[..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)]

    def _suits_torch(self, operand: Tensor) -> bool:
        """On the host, torch's own float64 convolution loops over samples and groups, and holds all windows at once."""
        taps, batch = math.prod(self.weight_shape[2:]), self.x_shape[0]
        windows = batch * self.x_shape[1] * taps * math.prod(self.out_size)
        small = batch * self.groups <= SAMPLES_PER_TAP * taps and windows <= MAX_WINDOW_ELEMENTS
        return operand.is_cpu and (small or taps > MAX_LOOPED_TAPS)

    @property
    def _geometry(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups

    def _torchs_gradient(self, position: int, *tensors: Tensor) -> Tensor:
        wanted = [position == i for i in range(3)]
        gradient: Tensor = torch.ops.aten.convolution_backward(*tensors, None, *self._geometry, wanted)[position]
        return gradient

    def _by_group(self, upstream: Tensor) -> Tensor:
        return upstream.flatten(2).unflatten(1, (self.groups, -1))  # type: ignore[no-any-return]


def product_of(name: str, args: Sequence[Any]) -> Product:
    if name in ("mm", "bmm"):
        last = args[0].dim() - 1
        return Product(args[0], args[1], (0, 1), torch.matmul, [SummedAxis(args[0].shape[last], last, last - 1)])
    conv = _convolution(name, args)
    taps = [SummedAxis(length, axis, axis) for axis, length in enumerate(conv.weight_shape[2:], 2)]
    if name == "convolution":
        bias = None if args[2] is None else args[2].view(-1, *[1] * len(taps))
        return Product(args[0], args[1], (0, 1), conv.forward, [SummedAxis(conv.weight_shape[1], 1, 1), *taps], bias)
    upstream, x, weight = args[:3]
    if args[-1][0]:
        filters = SummedAxis(len(weight) // conv.groups, 1, 0)
        return Product(upstream, weight, (0, 2), conv.x_gradient, [filters, *taps])
    pixels = [SummedAxis(length, axis, axis) for axis, length in enumerate(upstream.shape) if axis != 1]
    return Product(upstream, x, (0, 1), conv.weight_gradient, pixels)


def product_shape(name: str, args: Sequence[Any]) -> Sequence[int]:
    """Return the shape of the result, or raise as torch would if the factors do not fit together."""
    first, second = args[:2]
    if name == "convolution_backward":
        return args[1 if args[-1][0] else 2].shape  # type: ignore[no-any-return]
    if name == "convolution":
        conv = _convolution(name, args)
        fits = first.shape[1] == second.shape[1] * conv.groups and not len(second) % conv.groups
        shape, fits = (len(first), len(second), *conv.out_size), fits and min(conv.out_size) > 0
    else:
        shape = (*first.shape[:-1], second.shape[-1])
        fits = (*first.shape[:-2], first.shape[-1]) == second.shape[:-1]
    if not fits or first.dtype != second.dtype:
        found = " and ".join(f"{factor.dtype} {list(factor.shape)}" for factor in (first, second))
        raise RuntimeError(f"{name} cannot multiply {found}")
    return shape


def _convolution(name: str, args: Sequence[Any]) -> Convolution:
    x, weight, _, stride, padding, dilation, _, _, groups = args[:9] if name == "convolution" else args[1:10]
    return Convolution(x.shape, weight.shape, per_axis(stride, x), per_axis(padding, x), per_axis(dilation, x), groups)
