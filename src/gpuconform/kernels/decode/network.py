"""A model's parameters, packed for one kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from gpuconform.core.outcomes import NotApplicable
from gpuconform.kernels.decode.attention import HEAD_SIZES
from gpuconform.kernels.decode.norm import MAX_WIDTH
from gpuconform.kernels.decode.parameters import Norm, Parameters, QuantizedLinear
from gpuconform.kernels.qgemm.linear import KERNELS
from gpuconform.operators.quantized_gemm.models import Model

PARTS = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}
"""Maps each combined projection to the separate ones that it stands for."""

SCRATCH_BYTES = 2 * 2**30
"""This much is allowed for a layer's unpacked codes, the copies made to pack them, and a prompt's activations."""

Linear = Callable[..., torch.Tensor]
"""A packed projection with its bias, which maps (x, residual=None) to y."""


@dataclass(frozen=True)
class PackedLayer:
    attention_norm: Norm
    mlp_norm: Norm | None
    products: dict[str, Linear]


class PackedNetwork:
    """Packed weights, which any number of decoders can share. Raises NotApplicable if the GPU lacks the kernel."""

    def __init__(self, parameters: Parameters, kernel: str = "auto") -> None:
        if kernel not in KERNELS:
            raise ValueError(f"there is no kernel {kernel!r}; choose from {', '.join(KERNELS)}")
        _require_supported(parameters.model)
        self.parameters, self.model, self.kernel = parameters, parameters.model, kernel
        self.device = parameters.token_embedding.device
        self.head = self._pack(parameters.head)
        self._layers: dict[bool, list[PackedLayer]] = {}

    def layers(self, combined: bool) -> list[PackedLayer]:
        """Packs the layers on first use, with combined or separate projections. Only the last packing is kept."""
        if combined not in self._layers:
            self._layers.clear()
            self._layers[combined] = [self._pack_layer(index, combined) for index in range(self.model.layers)]
        return self._layers[combined]

    def _pack_layer(self, index: int, combined: bool) -> PackedLayer:
        layer = self.parameters.layer(index)
        products: dict[str, Linear] = {}
        for name, projection in layer.projections.items():
            parts = (name,) if combined else PARTS.get(name, (name,))
            products |= {part: self._pack(_part(projection, i, len(parts))) for i, part in enumerate(parts)}
        return PackedLayer(layer.attention_norm, layer.mlp_norm, products)

    def _pack(self, projection: QuantizedLinear) -> Linear:
        return partial(KERNELS[self.kernel](projection.weights), bias=projection.bias)


def needed_bytes(model: Model, bits: int, group_size: int | None, tokens: int) -> int:
    """Estimates the memory of the packed weights and of a cache of this many tokens in all."""
    sizes = {name: k * n * (bits / 8 + 2 / (group_size or k)) for name, (k, n) in model.projections.items()}
    ends = sizes.pop("head") + 3 * model.vocabulary * model.hidden
    return int(ends + model.layers * (sum(sizes.values()) + 4 * tokens * model.hidden)) + SCRATCH_BYTES


def require_room(model: Model, needed: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        if needed > free:
            sizes = f"it needs about {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"
            raise NotApplicable(f"{model.title} does not fit: {sizes}")


def _part(projection: QuantizedLinear, index: int, parts: int) -> QuantizedLinear:
    weights, bias = projection.weights, projection.bias
    codes, scales, zeros = (table.chunk(parts)[index] for table in (weights.codes, weights.scales, weights.zeros))
    part = replace(weights, codes=codes, scales=scales, zeros=zeros)
    return QuantizedLinear(part, None if bias is None else bias.chunk(parts)[index])


def _require_supported(model: Model) -> None:
    if model.hidden % model.heads or model.head_size not in HEAD_SIZES:
        raise ValueError(f"{model.title}: a head must have 64, 128 or 256 elements, not {model.hidden / model.heads:g}")
    if model.hidden > MAX_WIDTH:
        raise ValueError(f"{model.title}: the hidden size must be at most {MAX_WIDTH}, not {model.hidden}")
    if model.intermediate % 8:
        raise ValueError(f"{model.title}: the intermediate size must be a multiple of 8, not {model.intermediate}")
    if model.rotary % 2 or model.rotary > model.head_size:
        raise ValueError(f"{model.title}: the rotary width must be even and within a head, not {model.rotary}")
