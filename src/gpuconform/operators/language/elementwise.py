"""The rotary position embedding and the gated activation."""

import torch
from torch import Tensor
from torch.nn import functional

from gpuconform.operators.declared.operands import Index, Operand
from gpuconform.operators.decorators import operator

TABLE = Operand("context half", low=-1, high=1, differentiable=False)


@operator(
    x="tokens heads 2*half", cos=TABLE, sin=TABLE, positions=Index("tokens", into="context"), interleaved=[False, True]
)
def rope(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Feature i turns with feature i + half, as in Llama, or if `interleaved` with its neighbour, as in GPT-J."""
    return rotated(x.float(), cos, sin, positions, interleaved).to(x.dtype)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Every step is in the dtype of x."""
    axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    (first, second), cos, sin = x.unflatten(-1, shape).unbind(axis), cos[positions, None], sin[positions, None]
    return torch.stack((first * cos - second * sin, second * cos + first * sin), axis).flatten(-2)


@operator(gate="rows width", up="rows width")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (functional.silu(gate.float()) * up).to(gate.dtype)
