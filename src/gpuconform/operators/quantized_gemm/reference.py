"""The formula of a quantized product, and its reference."""

import functools
from dataclasses import replace

import numpy as np
import numpy.typing as npt
import torch

from gpuconform.numerics.audit import TermsOf, audited, require_intact
from gpuconform.numerics.bounds import beyond_chance, roundoff
from gpuconform.numerics.dependence import INDEPENDENT, Dependence
from gpuconform.numerics.reference import Index, Reference
from gpuconform.operators.definition import OUTPUT, UPSTREAM, Operands, formula_references
from gpuconform.operators.quantized_gemm.case import Weights

AXES = ("row", "column")
DENSE_WEIGHTS_AT_ONCE = 2**24


def formula(x: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
    """`dense` holds the dequantized weights in float64. Each may be rounded once, and the sums are in fp32."""
    return x @ dense.to(x.dtype).T


def solved_on(device: torch.device, x: torch.Tensor, weights: Weights) -> tuple[torch.Tensor, Weights, Reference]:
    """Put the host's operands on a device, and compute their reference there under the host's audit."""
    placed_x, placed_weights = x.to(device), weights.to(device)
    answer = reference(placed_x, placed_weights, functools.partial(host_terms, x, weights))
    require_intact([placed_x, *placed_weights.tensors], [x, *weights.tensors])
    return placed_x, placed_weights, answer


def reference(x: torch.Tensor, weights: Weights, terms_of: TermsOf | None = None) -> Reference:
    """Compute it where the operands are. It is audited if that is a GPU, or if the host's terms are given."""
    n, step = len(weights.codes), max(1, DENSE_WEIGHTS_AT_ONCE // weights.codes.shape[1])
    parts = [references({"x": x}, weights.rows(slice(first, first + step)))[OUTPUT] for first in range(0, n, step)]
    answer = parts[0] if len(parts) == 1 else _side_by_side(parts)
    if terms_of or x.is_cuda:
        return audited(answer, terms_of or functools.partial(host_terms, x.cpu(), weights))
    return answer


def references(operands: Operands, weights: Weights) -> dict[str, Reference]:
    """Return the reference of the output, and given UPSTREAM that of the gradient of x."""
    x, dense = operands["x"], weights.dequantized(torch.float64)
    given = {name: operands[name] for name in ("x", UPSTREAM) if name in operands}
    found = formula_references(lambda named: formula(named["x"], named["dense"]), given | {"dense": dense}, ["x"])
    found[OUTPUT] = _with_codes_summed_first(found[OUTPUT], x, weights)
    # The rounding is allowed for even where these weights happen to fit, since a kernel may apply the scales elsewhere.
    return {name: replace(one, axes=AXES, factor_error=roundoff(x.dtype)) for name, one in found.items()}


def host_terms(x: torch.Tensor, weights: Weights, index: Index) -> tuple[npt.NDArray[np.float64], float]:
    """The products of one output, on the CPU."""
    row, column = index
    codes, zeros, scales = (t[column].cpu().double().numpy() for t in (weights.codes, weights.zeros, weights.scales))
    group = weights.group_index.cpu().numpy()
    return x[row].double().numpy() * (codes - zeros[group]) * scales[group], 0.0


def _with_codes_summed_first(answer: Reference, x: torch.Tensor, weights: Weights) -> Reference:
    """A kernel may sum the codes of a group and take the zero off afterwards. That matters where x has a mean."""
    x, groups = x.double(), weights.group_index
    total = x.sum(1, keepdim=True).square()
    if (
        not (one_sided := beyond_chance(x.square().sum(1, keepdim=True), total)).any()
        and answer.dependence is INDEPENDENT
    ):
        return answer
    reach = torch.maximum(weights.codes.double(), weights.zeros.abs()[:, groups]) * weights.scales.abs()[:, groups]
    by_group = reach.new_zeros(weights.scales.shape).index_add_(1, groups, reach)
    offsets = x.square() @ reach.square().T + (total / x.shape[1] ** 2).where(one_sided, 0) * by_group.square().sum(1)
    return replace(answer, dependence=replace(answer.dependence, offsets=offsets))


def _side_by_side(parts: list[Reference]) -> Reference:
    """Join the references of some columns each."""

    def joined(tensors: list[torch.Tensor | float]) -> torch.Tensor:
        like = parts[0].value
        return torch.cat(
            [
                torch.as_tensor(t, dtype=like.dtype, device=like.device).expand(part.value.shape)
                for t, part in zip(tensors, parts, strict=True)
            ],
            1,
        )

    dependence = INDEPENDENT
    if any(part.dependence is not INDEPENDENT for part in parts):
        copies, run, offsets = (
            joined([getattr(part.dependence, name) for part in parts]) for name in ("copies", "run", "offsets")
        )
        dependence = Dependence(
            copies, run, offsets, min(filter(None, (part.dependence.free_errors for part in parts)), default=None)
        )
    peaks = [part.row_peak_norm for part in parts if part.row_peak_norm]
    return replace(
        parts[0],
        value=joined([part.value for part in parts]),
        norm=joined([part.norm for part in parts]),
        error_norm=joined([part.norm if part.error_norm is None else part.error_norm for part in parts]),
        row_peak_norm=(peaks[0][0], torch.cat([columns for _, columns in peaks], 1)),
        dependence=dependence,
    )
