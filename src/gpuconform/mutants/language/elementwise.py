"""Rotary embeddings and gated activations that are correct but for one fault."""

from torch import Tensor

from gpuconform.mutants.mutant import Kind
from gpuconform.mutants.operators import FormulaMutants, with_gradient
from gpuconform.operators.language.elementwise import rope, swiglu

mutant = FormulaMutants()
MUTANTS = mutant.mutants


@mutant(rope, Kind.COMBINATION, "parameters_combine")
def pairs_always_half_apart(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    return rope(x, cos, sin, positions, False)


@mutant(rope, Kind.GRID)
def late_positions_clamped(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    return rope(x, cos, sin, positions.clamp_max(2**16 - 1), interleaved)


@mutant(rope, Kind.GRADIENT, "typical", differentiable=True)
def gradient_turned_forward(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """The backward pass launches the forward kernel, and forgets to negate the sine."""
    backward = with_gradient(x, lambda upstream: rope(upstream, cos, sin, positions, interleaved))
    return rope(x.detach(), cos, sin, positions, interleaved) + (backward - x.detach())


@mutant(swiglu, Kind.OVERFLOW)
def sigmoid_from_a_growing_exponential(gate: Tensor, up: Tensor) -> Tensor:
    grown = gate.float().exp()
    return (grown / (1 + grown) * gate * up).to(gate.dtype)


@mutant(swiglu, Kind.GRADIENT, "typical", differentiable=True)
def sigmoid_constant_in_the_gradient(gate: Tensor, up: Tensor) -> Tensor:
    return (gate.detach().float().sigmoid() * gate * up).to(gate.dtype)
