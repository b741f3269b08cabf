"""A model's parameters before packing."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.operators.quantized_gemm.models import Model


@dataclass(frozen=True)
class Norm:
    """The parameters of a layer norm, or of an RMS norm if there is no `shift`."""

    gain: torch.Tensor
    shift: torch.Tensor | None


@dataclass(frozen=True)
class QuantizedLinear:
    weights: Weights
    bias: torch.Tensor | None


@dataclass(frozen=True)
class DecoderLayer:
    """`projections` has the names of `Model.projections`. The rows of a combined one are in the order of its name."""

    attention_norm: Norm
    mlp_norm: Norm | None
    projections: dict[str, QuantizedLinear]


@dataclass(frozen=True)
class Parameters:
    """A model in fp16. `layer` makes a layer on demand, since a large model's unpacked codes may not fit at once."""

    model: Model
    token_embedding: torch.Tensor
    position_embedding: torch.Tensor | None
    layer: Callable[[int], DecoderLayer]
    final_norm: Norm
    head: QuantizedLinear
