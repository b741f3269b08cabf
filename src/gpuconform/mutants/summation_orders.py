"""Sound subjects that differ only in their order of summation. No probe may raise an alarm on one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.conv2d.case import ConvInputs
from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.operators.subjects import Subject

Order = Callable[[Tensor, Tensor], Tensor]
"""An order adds up the fp32 products `a[k] * b[k]`, which broadcast to the outputs."""

SPLITS = 4
BLOCK = 32
MAX_PRODUCTS_AT_ONCE = 2**18


def in_order(a: Tensor, b: Tensor) -> Tensor:
    total = a[0] * b[0]
    for factors in zip(a[1:].unbind(), b[1:].unbind(), strict=True):
        total.addcmul_(*factors)
    return total


def in_reverse(a: Tensor, b: Tensor) -> Tensor:
    return in_order(a.flip(0), b.flip(0))


def split_k(a: Tensor, b: Tensor) -> Tensor:
    parts = in_order(*(_padded(t, SPLITS).unflatten(0, (SPLITS, -1)).transpose(0, 1) for t in (a, b)))
    return sum(parts[1:], parts[0])


def blocked(a: Tensor, b: Tensor) -> Tensor:
    """Each block of neighbouring terms is summed apart, and then joins the total."""
    parts = in_order(*(_padded(t, BLOCK).unflatten(0, (-1, BLOCK)).transpose(0, 1) for t in (a, b)))
    return sum(parts[1:], parts[0])


def pairwise(a: Tensor, b: Tensor) -> Tensor:
    if (half := len(a) // 2) and a.numel() * b.shape[-1] > MAX_PRODUCTS_AT_ONCE:
        return pairwise(a[:half], b[:half]) + pairwise(a[half:], b[half:])
    sums = a * b
    while half := len(sums) // 2:
        sums[:half] += sums[-half:]
        sums = sums[:-half]
    return sums[0]


def truncating(a: Tensor, b: Tensor) -> Tensor:
    """Imitates the coarsest tensor core, which aligns 8 products and the sum to 24 bits, adds, and truncates."""

    def truncated(values: Tensor, largest: Tensor, bits: int) -> Tensor:
        unit = torch.exp2(torch.frexp(largest).exponent.double() - bits)
        return (values / unit).trunc() * unit

    total = torch.zeros_like(a[0] * b[0], dtype=torch.float64)
    for left, right in zip(a.double().split(8), b.double().split(8), strict=True):
        terms = torch.cat((left * right, total[None]))
        total = truncated(terms, terms.abs().amax(0), 25).sum(0)
        total = truncated(total, total, 24)
    return total.float()


ORDERS: tuple[Order, ...] = (in_order, in_reverse, split_k, blocked, pairwise)


def sound_subject(operator: str, order: Order, dtype: torch.dtype, differentiable: bool = False) -> Subject:
    """Returns a subject that makes every sum, those of its gradients too, in fp32 and in this order."""
    bodies: dict[str, Callable[..., Any]] = {"conv": _conv, "qgemm": _qgemm, "attention": _attention}
    function = partial(bodies[operator], order)
    bits = 4 if operator == "qgemm" else None
    return Subject(operator, order.__name__, function, dtype, ("cpu",), Arithmetic(), None, bits, differentiable)


def _padded(tensor: Tensor, multiple: int) -> Any:
    return torch.cat((tensor, tensor.new_zeros(-len(tensor) % multiple, *tensor.shape[1:])))


def _product(order: Order, a: Tensor, b: Tensor) -> Tensor:
    return order(a.movedim(-1, 0).contiguous()[..., None], b.movedim(-2, 0).contiguous()[..., None, :])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, order: Order, a: Tensor, b: Tensor) -> Tensor:
        ctx.order = order
        ctx.save_for_backward(a, b)
        return _product(order, a, b).clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        factors = zip(((upstream, b.mT), (a.mT, upstream)), ctx.needs_input_grad[1:], strict=True)
        return None, *(_product(ctx.order, *pair) if needed else None for pair, needed in factors)


_matmul: Callable[[Order, Tensor, Tensor], Tensor] = _Product.apply


def _conv(order: Order, *arguments: Any) -> Tensor:
    inputs = ConvInputs(*arguments)
    case = inputs.case
    patches = functional.unfold(inputs.x.float(), case.filter_size, case.dilation, case.padding, case.stride)
    patches = patches.transpose(0, 1).reshape(case.groups, case.terms, -1)
    y = _matmul(order, inputs.weight.float().reshape(case.groups, -1, case.terms), patches)
    y = y.reshape(case.out_channels, case.batch, *case.out_size).transpose(0, 1)
    return (y if inputs.bias is None else y + inputs.bias.float()[:, None, None]).to(inputs.x.dtype)


def _qgemm(order: Order, weights: Weights) -> Callable[[Tensor], Tensor]:
    dense = weights.dequantized(weights.scales.dtype).float()
    return lambda x: _matmul(order, x.float(), dense.T).to(x.dtype)


def _attention(
    order: Order,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    **_: object,
) -> Tensor:
    """The weights are rounded to the dtype before they meet the values, as on tensor cores."""
    key, value = (shared.float().repeat_interleave(query.shape[1] // shared.shape[1], 1) for shared in (key, value))
    scores = _matmul(order, query.float(), key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = (scores - scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)).exp()
    weights = weights / _matmul(order, weights, torch.ones_like(value[..., :1])).clamp_min(1)
    stored = weights + (weights.to(query.dtype) - weights).detach()
    return _matmul(order, stored, value).to(query.dtype)
