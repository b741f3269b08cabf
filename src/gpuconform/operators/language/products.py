"""Matrix products: batched, and grouped by expert."""

import torch
from torch import Tensor

from gpuconform.operators.declared.operands import Axis, Offsets
from gpuconform.operators.decorators import operator


@operator(a="batch m k", b="batch k n")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a.bmm(b)


@operator(
    x="tokens k",
    weights="experts n k",
    ends=Offsets("experts", into="tokens", dtype=torch.int32),
    experts=Axis(at_most=33),
    n=Axis(),
    k=Axis(),
    tokens=Axis(),
)
def grouped_gemm(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each expert takes the rows of x from where the one before it ends. It may have none."""
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([rows @ weight.T for rows, weight in zip(parts, weights, strict=True)])
