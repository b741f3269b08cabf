"""A model's parameters before packing, and seeded random ones."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.operators.quantized_gemm.models import Model

QKV_GAIN = 1.4
"""This gain gives attention scores a deviation of 2, so that a few positions carry most of the weight."""

BIAS_DEVIATION = 0.2


@dataclass(frozen=True)
class Norm:
    """The parameters of a layer norm, or of an RMS norm if there is no `shift`."""

    gain: torch.Tensor
    shift: torch.Tensor | None


@dataclass(frozen=True)
class Projection:
    weights: Weights
    bias: torch.Tensor | None


@dataclass(frozen=True)
class Layer:
    """`projections` has the names of `Model.projections`. The rows of a combined one are in the order of its name."""

    attention_norm: Norm
    mlp_norm: Norm | None
    projections: dict[str, Projection]


@dataclass(frozen=True)
class Parameters:
    """A model in fp16. `layer` makes a layer on demand, since a large model's unpacked codes may not fit at once."""

    model: Model
    token_embedding: torch.Tensor
    position_embedding: torch.Tensor | None
    layer: Callable[[int], Layer]
    final_norm: Norm
    head: Projection


def random_parameters(
    model: Model, device: torch.device, seed: int, bits: int = 4, group_size: int | None = 128
) -> Parameters:
    """Every projection keeps the size of its input, so activations neither die nor overflow at any depth.

    They are drawn on the device, as the host would take minutes. So a seed gives other values on another kind of GPU.
    """

    def layer(index: int) -> Layer:
        draws = _Draws(model, device, f"{seed} layer {index}", bits, group_size)
        projections = {name: draws.projection(name) for name in model.projections if name != "head"}
        return Layer(draws.norm(), None if model.shared_norm else draws.norm(), projections)

    ends = _Draws(model, device, f"{seed} ends", bits, group_size)
    of_position = None if model.rotary else ends.normal(model.positions, model.hidden)
    of_token = ends.normal(model.vocabulary, model.hidden)
    return Parameters(model, of_token, of_position, layer, ends.norm(), ends.projection("head"))


def random_prompt(model: Model, batch: int, length: int, seed: int) -> torch.Tensor:
    return torch.randint(model.vocabulary, (batch, length), generator=_generator(torch.device("cpu"), f"{seed} prompt"))


def _generator(device: torch.device, label: str) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(label.encode()))


class _Draws:
    def __init__(self, model: Model, device: torch.device, label: str, bits: int, group_size: int | None) -> None:
        self._model, self._device, self._bits, self._group_size = model, device, bits, group_size
        self._generator = _generator(device, label)

    def normal(self, *shape: int, deviation: float = 1.0) -> torch.Tensor:
        return self._empty(*shape).normal_(0, deviation, generator=self._generator)

    def norm(self) -> Norm:
        gain = self._empty(self._model.hidden).uniform_(0.5, 1.5, generator=self._generator)
        return Norm(gain, self._bias(len(gain)) if self._model.norm == "layer" else None)

    def projection(self, name: str) -> Projection:
        (k, n), zero = self._model.projections[name], 2 ** (self._bits - 1)
        size = self._group_size or k
        # Without code 0 the weights have a mean of zero, and add no common drift to all outputs.
        codes = self._empty(n, k, dtype=torch.uint8).random_(1, 2 * zero, generator=self._generator)
        scale = (QKV_GAIN if name == "qkv" else 1) / math.sqrt(k * zero * (zero - 1) / 3)
        scales = self._empty(n, -(-k // size)).uniform_(0.5 * scale, 1.5 * scale, generator=self._generator)
        group_index = torch.arange(k, device=self._device) // size
        weights = Weights(codes, scales, torch.full_like(scales, zero), group_index, self._bits)
        return Projection(weights, self._bias(n) if name in self._model.biased else None)

    def _bias(self, width: int) -> torch.Tensor:
        return self.normal(width, deviation=BIAS_DEVIATION)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)
