"""The decoder's model on dequantized weights, in plain torch. It runs whole sequences and shares no decoder code."""

import math
from collections.abc import Callable

import torch
from torch.nn import functional

from gpuconform.kernels.decode.parameters import DecoderLayer, Norm, Parameters, QuantizedLinear
from gpuconform.numerics.reference import WrongReference
from gpuconform.operators.quantized_gemm.models import ROTARY_BASE, Model

MAX_DEQUANTIZED_WEIGHTS = 2**25
AUDIT_GRID_SIDE = 8
"""The CPU recomputes this many rows by this many columns of each float64 product."""

MAX_STEP_ERROR = 2.0**-32
"""The GPU's and the CPU's float64 results of a step may differ by this fraction of the largest value.

That is far above float64's rounding errors, and 256 times less than one rounding to fp32.
"""


def plain_logits(parameters: Parameters, tokens: torch.Tensor, last: int, dtype: torch.dtype) -> torch.Tensor:
    """Return the logits [batch, last, vocabulary] after each of the `last` tokens. float64 gives the reference."""
    model = parameters.model
    x = parameters.token_embedding[tokens].to(dtype)
    if parameters.position_embedding is not None:
        x = x + parameters.position_embedding[: tokens.shape[1]].to(dtype)
    for index in range(model.layers):
        x = _layer(x, parameters.layer(index), model)
    return _linear(_audited(_norm, x[:, -last:], parameters.final_norm, model), parameters.head)


def _layer(x: torch.Tensor, layer: DecoderLayer, model: Model) -> torch.Tensor:
    projections, normed = layer.projections, _audited(_norm, x, layer.attention_norm, model)
    mixed = x + _linear(_audited(_attention, _linear(normed, projections["qkv"]), model), projections["out"])
    if layer.mlp_norm:
        normed = _audited(_norm, x if model.parallel else mixed, layer.mlp_norm, model)
    return mixed + _linear(_audited(_activation, _linear(normed, projections[model.up]), model), projections["down"])


def _audited(function: Callable[..., torch.Tensor], x: torch.Tensor, *arguments: object) -> torch.Tensor:
    """Run a step other than a matrix product. For a float64 reference on a GPU, the CPU repeats the last sequence."""
    y = function(x, *arguments)
    if _is_audited(x):
        expected = function(x[-1:].cpu(), *arguments)
        if not (error := float((y[-1:].cpu() - expected).abs().max() / expected.abs().max())) <= MAX_STEP_ERROR:
            name = function.__name__.removeprefix("_")
            raise WrongReference(f"a float64 {name} on {y.device} differs from the CPU's by {error:.3g} of its largest")
    return y


def _is_audited(x: torch.Tensor) -> bool:
    return x.is_cuda and x.dtype == torch.float64


def _activation(up: torch.Tensor, model: Model) -> torch.Tensor:
    if model.gated:
        return functional.silu(up[..., : model.intermediate]) * up[..., model.intermediate :]
    return functional.gelu(up, approximate="tanh" if model.activation == "gelu_tanh" else "none")


def _norm(x: torch.Tensor, norm: Norm, model: Model) -> torch.Tensor:
    if norm.shift is None:
        return functional.rms_norm(x, [model.hidden], norm.gain.to(x), model.epsilon)
    return functional.layer_norm(x, [model.hidden], norm.gain.to(x), norm.shift.to(x), model.epsilon)


def _attention(qkv: torch.Tensor, model: Model) -> torch.Tensor:
    batch, length, _ = qkv.shape
    queries, keys, values = qkv.view(batch, length, 3, model.heads, model.head_size).permute(2, 0, 3, 1, 4)
    scores = _rotated(queries, model) @ _rotated(keys, model).mT / math.sqrt(model.head_size)
    future = torch.ones(length, length, dtype=torch.bool, device=qkv.device).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1).matmul(values).transpose(1, 2).flatten(2)


def _rotated(x: torch.Tensor, model: Model) -> torch.Tensor:
    if not model.rotary:
        return x
    pair = torch.arange(model.rotary // 2)
    angles = torch.outer(torch.arange(x.shape[2]).double(), ROTARY_BASE ** (-2 * pair.double() / model.rotary))
    cosine, sine = angles.cos().to(x), angles.sin().to(x)
    real, imaginary = (2 * pair, 2 * pair + 1) if model.interleaved else (pair, pair + len(pair))
    y = x.clone()
    y[..., real] = x[..., real] * cosine - x[..., imaginary] * sine
    y[..., imaginary] = x[..., real] * sine + x[..., imaginary] * cosine
    return y


def _linear(x: torch.Tensor, projection: QuantizedLinear) -> torch.Tensor:
    (n, k), weights, rows = projection.weights.codes.shape, projection.weights, x.flatten(0, 1)
    y, step = x.new_empty(len(rows), n), max(1, MAX_DEQUANTIZED_WEIGHTS // k)
    for first in range(0, n, step):
        outputs = slice(first, first + step)
        bias = None if projection.bias is None else projection.bias[outputs].to(x)
        y[:, outputs] = functional.linear(rows, weights.rows(outputs).dequantized(x.dtype), bias)
    if _is_audited(x):
        audit(rows, projection, y)
    return y.view(*x.shape[:2], n)


def audit(x: torch.Tensor, projection: QuantizedLinear, y: torch.Tensor) -> None:
    """Recompute a grid of a float64 product's outputs on the CPU, from the codes."""
    rows, outputs = (torch.arange(AUDIT_GRID_SIDE) * (size - 1) // (AUDIT_GRID_SIDE - 1) for size in y.shape)
    weights, inputs = projection.weights, x[rows].cpu()
    codes, zeros, scales = (table[outputs].cpu().double() for table in (weights.codes, weights.zeros, weights.scales))
    group = weights.group_index.cpu()
    dense = (codes - zeros[:, group]) * scales[:, group]
    bias = torch.zeros(()) if projection.bias is None else projection.bias[outputs].cpu().double()
    # The worst case of two float64 sums of this length, in any order.
    tolerance = (len(group) + 2) * torch.finfo(torch.float64).eps * (inputs.abs() @ dense.abs().T + bias.abs())
    error = (y[rows][:, outputs].cpu() - (inputs @ dense.T + bias)).abs()
    if not ((error <= tolerance) & tolerance.isfinite()).all():
        raise WrongReference(f"a float64 product on {y.device} differs from the CPU's by {float(error.max()):.3g}")
