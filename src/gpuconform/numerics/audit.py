"""What the CPU checks of a reference that the device under test has computed, so that a bad card cannot pass itself."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import torch

from gpuconform.numerics.reference import Index, Reference, WrongReference

SAMPLED_OUTPUTS = 62
WORD_BYTES = 8

TermsOf = Callable[[Index], tuple[npt.NDArray[np.float64], float]]
"""Gives the products and the bias of one output, on the CPU."""


def require_intact(placed: Iterable[torch.Tensor], originals: Iterable[torch.Tensor]) -> None:
    """Raise WrongReference unless the device holds the host's operands. Subject and reference would share damage."""
    for tensor, original in zip(placed, originals, strict=True):
        if _checksum(tensor) != _checksum(original):
            raise WrongReference(
                f"an operand of shape {list(tensor.shape)} on {tensor.device} is no longer as the host made it"
            )


def audited(reference: Reference, terms_of: TermsOf) -> Reference:
    """Recompute a sample of the outputs on the CPU, and return a reference that can do so for any other.

    The largest value and the largest norm are among them, NaN counting as largest. A fault that widens a bound
    anywhere is therefore either seen, or leaves it below a bound that is right.
    """

    def audit(positions: Sequence[int]) -> None:
        values, norms = _taken([reference.value, reference.norm], positions).tolist()
        for position, value, norm in zip(positions, values, norms, strict=True):
            index = tuple(int(i) for i in np.unravel_index(position, reference.value.shape))
            products, bias = terms_of(index)
            host_value, host_norm = products.sum() + bias, np.sqrt(np.square(products).sum())
            # The worst case of two float64 sums of this length, in any order.
            slack = (reference.terms + 2) * np.finfo(np.float64).eps * (np.abs(products).sum() + abs(bias))
            if not (abs(value - host_value) <= slack and abs(norm - host_norm) <= slack < math.inf):
                where = dict(zip(reference.axes, index, strict=True))
                raise WrongReference(
                    f"float64 on {reference.value.device} is wrong at {where}: it gave {value!r} (norm {norm!r}), "
                    f"the CPU {float(host_value)!r} (norm {float(host_norm)!r})"
                )

    largest = (int(tensor.abs().argmax()) for tensor in (reference.value, reference.norm))
    audit([*sampled_positions(reference.value.numel()), *largest])
    return replace(reference, audit=audit)


def sampled_positions(count: int) -> list[int]:
    """Return the first and the last of so many outputs, and a fixed sample of the others."""
    return [0, count - 1, *np.random.default_rng(count).integers(0, count, SAMPLED_OUTPUTS - 2).tolist()]


def on_host(got: torch.Tensor, reference: Reference, positions: Sequence[int]) -> tuple[torch.Tensor, Reference]:
    """Return a subject's outputs at some positions and their reference, as vectors on the CPU."""
    dependence, geometry, peaks = reference.dependence, reference.geometry, reference.row_peak_norm or ()
    fields = {name: one for name, one in vars(reference).items() if isinstance(one, torch.Tensor)}
    in_step = {name: one for name, one in vars(dependence).items() if isinstance(one, torch.Tensor)}
    y, *rows = _taken([got.detach(), *fields.values(), *in_step.values(), *peaks], positions)
    taken: dict[str, Any] = {name: rows.pop(0) for name in fields}
    if in_step:
        taken["dependence"] = replace(dependence, **{name: cast(Any, rows.pop(0)) for name in in_step})
    if geometry:
        taken["geometry"] = replace(
            geometry, peak_norm=lambda reach: _taken([geometry.peak_norm(reach).expand(got.shape)], positions)[0]
        )
    return y.to(got.dtype), replace(reference, **taken, row_peak_norm=tuple(rows) or None, for_gpu=reference.on_gpu)


def _taken(tensors: Sequence[torch.Tensor], positions: Sequence[int]) -> torch.Tensor:
    """Return a float64 row on the CPU for each tensor. It is one transfer, since each waits for a shared GPU's turn."""
    picks = torch.tensor(positions).to(tensors[0].device, non_blocking=True)
    return torch.stack([tensor.expand(tensors[0].shape).take(picks).double() for tensor in tensors]).cpu()


def _checksum(tensor: torch.Tensor) -> list[int]:
    """The sum of the words, which wraps, and that of the last bytes. It is far quicker than a copy to the host."""
    data = tensor.contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % WORD_BYTES:
        data = data.clone()
    whole = len(data) - len(data) % WORD_BYTES
    return torch.stack((data[:whole].view(torch.int64).sum(), data[whole:].sum())).tolist()
