"""Seeded random parameters and prompts, on which a decoder is judged and timed."""

import math
import zlib

import torch

from gpuconform.kernels.decode.parameters import DecoderLayer, Norm, Parameters, QuantizedLinear
from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.operators.quantized_gemm.models import Model

QKV_GAIN = 1.4
"""This gain gives attention scores a deviation of 2, so that a few positions carry most of the weight."""

BIAS_DEVIATION = 0.2


def random_parameters(
    model: Model, device: torch.device, seed: int, bits: int = 4, group_size: int | None = 128
) -> Parameters:
    """Every projection keeps the size of its input, so activations neither die nor overflow at any depth.

    They are drawn on the device, as the host would take minutes. So a seed gives other values on another kind of GPU.
    """

    def layer(index: int) -> DecoderLayer:
        tensors = _RandomTensors(model, device, f"{seed} layer {index}", bits, group_size)
        projections = {name: tensors.projection(name) for name in model.projections if name != "head"}
        return DecoderLayer(tensors.norm(), None if model.shared_norm else tensors.norm(), projections)

    ends = _RandomTensors(model, device, f"{seed} ends", bits, group_size)
    position_embedding = None if model.rotary else ends.normal(model.positions, model.hidden)
    token_embedding = ends.normal(model.vocabulary, model.hidden)
    return Parameters(model, token_embedding, position_embedding, layer, ends.norm(), ends.projection("head"))


def random_prompt(model: Model, batch: int, length: int, seed: int) -> torch.Tensor:
    return torch.randint(model.vocabulary, (batch, length), generator=_generator(torch.device("cpu"), f"{seed} prompt"))


def _generator(device: torch.device, label: str) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(label.encode()))


class _RandomTensors:
    def __init__(self, model: Model, device: torch.device, label: str, bits: int, group_size: int | None) -> None:
        self._model, self._device, self._bits, self._group_size = model, device, bits, group_size
        self._generator = _generator(device, label)

    def normal(self, *shape: int, deviation: float = 1.0) -> torch.Tensor:
        return self._empty(*shape).normal_(0, deviation, generator=self._generator)

    def norm(self) -> Norm:
        gain = self._empty(self._model.hidden).uniform_(0.5, 1.5, generator=self._generator)
        return Norm(gain, self._bias(len(gain)) if self._model.norm == "layer" else None)

    def projection(self, name: str) -> QuantizedLinear:
        (k, n), zero = self._model.projections[name], 2 ** (self._bits - 1)
        size = self._group_size or k
        # Without code 0 the weights have a mean of zero, and add no common drift to all outputs.
        codes = self._empty(n, k, dtype=torch.uint8).random_(1, 2 * zero, generator=self._generator)
        scale = (QKV_GAIN if name == "qkv" else 1) / math.sqrt(k * zero * (zero - 1) / 3)
        scales = self._empty(n, -(-k // size)).uniform_(0.5 * scale, 1.5 * scale, generator=self._generator)
        group_index = torch.arange(k, device=self._device) // size
        weights = Weights(codes, scales, torch.full_like(scales, zero), group_index, self._bits)
        return QuantizedLinear(weights, self._bias(n) if name in self._model.biased else None)

    def _bias(self, width: int) -> torch.Tensor:
        return self.normal(width, deviation=BIAS_DEVIATION)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)
