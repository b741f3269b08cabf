"""The product with the dequantized weights, in float64."""

import functools

import numpy as np
import numpy.typing as npt
import torch

from gpuconform.numerics.audit import TermsOf, audited, require_intact
from gpuconform.numerics.reference import Index, Reference
from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.operators.quantized_gemm.dependence import gradient_dependence, product_dependence

AXES = ("row", "column")
DENSE_WEIGHTS_AT_ONCE = 2**24


def solved_on(device: torch.device, x: torch.Tensor, weights: Weights) -> tuple[torch.Tensor, Weights, Reference]:
    """Put the host's operands on a device, and compute their reference there under the host's audit."""
    placed_x, placed_weights = x.to(device), weights.to(device)
    answer = reference(placed_x, placed_weights, functools.partial(host_terms, x, weights))
    require_intact([placed_x, *placed_weights.tensors], [x, *weights.tensors])
    return placed_x, placed_weights, answer


def reference(x: torch.Tensor, weights: Weights, terms_of: TermsOf | None = None) -> Reference:
    """Compute it where the operands are. It is audited if that is a GPU, or if the host's terms are given."""
    (n, k), wide = weights.codes.shape, x.double()
    values, squares = [], []
    step = max(1, DENSE_WEIGHTS_AT_ONCE // k)
    for first in range(0, n, step):
        dense = weights.dequantized(torch.float64, slice(first, first + step))
        values.append(wide @ dense.T)
        squares.append(wide.square() @ dense.square().T)
    value, norm = torch.cat(values, 1), torch.cat(squares, 1).sqrt()
    dependence = product_dependence(wide, weights, norm, step)
    answer = Reference(value, norm, k, AXES, independent=n * k, dequantized=True, dependence=dependence)
    if terms_of or x.is_cuda:
        return audited(answer, terms_of or functools.partial(host_terms, x.cpu(), weights))
    return answer


def gradient_reference(upstream: torch.Tensor, weights: Weights) -> Reference:
    """The gradient of the activations."""
    wide, dense = upstream.double(), weights.dequantized(torch.float64)
    norm = (wide.square() @ dense.square()).sqrt()
    dependence = gradient_dependence(wide, weights, norm)
    return Reference(wide @ dense, norm, len(dense), AXES, dense.numel(), dequantized=True, dependence=dependence)


def host_terms(x: torch.Tensor, weights: Weights, index: Index) -> tuple[npt.NDArray[np.float64], float]:
    """The products of one output, on the CPU."""
    row, column = index
    codes, zeros, scales = (t[column].cpu().double().numpy() for t in (weights.codes, weights.zeros, weights.scales))
    group = weights.group_index.cpu().numpy()
    return x[row].double().numpy() * (codes - zeros[group]) * scales[group], 0.0
