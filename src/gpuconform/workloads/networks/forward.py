"""The pieces of a forward pass that plain torch does, on any device and in any dtype."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional

from gpuconform.core.outcomes import Inconclusive
from gpuconform.device.precision import fp32_precision
from gpuconform.operators.conv2d.case import ConvInputs
from gpuconform.operators.conv2d.reference import convolve
from gpuconform.workloads.networks.architecture import Block
from gpuconform.workloads.networks.cases import HOST, NetworkCase


@dataclass(frozen=True)
class Model:
    """A case on a device. Its weights, its images and the output of every layer are rounded to `dtype`."""

    case: NetworkCase
    seed: int
    dtype: torch.dtype
    device: torch.device

    def images(self) -> torch.Tensor:
        return self.case.images(self.seed).to(self.device, self.dtype)

    def operands(self, block: Block, x: torch.Tensor) -> ConvInputs:
        case = block.case
        return ConvInputs(x, *self._parameters(block.key, x.dtype), case.stride, case.padding, case.dilation, 1)

    def classifier_outputs(self, x: torch.Tensor) -> Iterator[torch.Tensor]:
        """Of each layer before its ReLU, so that the last are the logits."""
        x, wide = x.flatten(1), _wide(x.dtype)
        for key in self.case.network.classifier:
            with fp32_precision("ieee"):
                y = functional.linear(x.to(wide), *self._parameters(key, wide)).to(x.dtype)
            yield y
            x = y.relu()

    def plain_outputs(self, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """Of every layer before its ReLU, computed in `dtype`."""
        x = self.images().to(dtype)
        for block in self.case.network.blocks:
            yield (y := plain_convolution(self.operands(block, x)))
            x = activated(block, y)
        yield from self.classifier_outputs(x)

    def _parameters(self, key: str, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        stored = self.case.parameters(self.seed)
        weight, bias = (stored[f"{key}.{part}"].to(self.device).to(self.dtype).to(dtype) for part in ("weight", "bias"))
        return weight, bias


def plain_convolution(inputs: ConvInputs) -> torch.Tensor:
    """Matrix products, rounded once. `conv2d` would leave the arithmetic to cuDNN's choice of algorithm."""
    wide = _wide(inputs.x.dtype)
    with fp32_precision("ieee"):
        y = convolve(inputs.case, inputs.x.to(wide), inputs.weight.to(wide))
    return inputs.add_bias(y).to(inputs.x.dtype)


def activated(block: Block, y: torch.Tensor) -> torch.Tensor:
    return functional.max_pool2d(y.relu(), block.pool, 2) if block.pool else y.relu()


@functools.lru_cache(maxsize=4)
def reference_logits(case: NetworkCase, seed: int, dtype: torch.dtype) -> torch.Tensor:
    """In float64 on the host, from operands rounded to `dtype`. Raises Inconclusive unless the network is alive."""
    names = [*(layer.name for layer in case.layers), *case.network.classifier]
    for name, y in zip(names, Model(case, seed, dtype, HOST).plain_outputs(torch.float64), strict=True):
        if why := _why_dead(y, y if name == names[-1] else y.relu(), dtype):
            raise Inconclusive(f"these weights cannot test a subject in {dtype}: the activations of {name} {why}")
    return y


def _why_dead(y: torch.Tensor, activations: torch.Tensor, dtype: torch.dtype) -> str | None:
    limits, largest = torch.finfo(dtype), activations.abs().flatten(1).amax(1)
    if not y.abs().max() < limits.max / 2:
        return "overflow, or come within a factor of two of it"
    if largest.min() < limits.smallest_normal:
        return "are all zero or subnormal"
    # Weights that are too small leave only the biases, whatever the layers before have computed.
    if (activations[0] - activations[1]).abs().max() <= limits.eps * largest.max():
        return "are the same for different images"
    return None


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Sums of 16-bit operands are made in fp32, which torch's own 16-bit products do not promise."""
    return torch.promote_types(dtype, torch.float32)
