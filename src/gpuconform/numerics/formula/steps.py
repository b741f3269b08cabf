"""Which ATen operators a formula may use. Any other is rewritten in terms of these, or refused by name."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

HALF_DTYPES = (torch.float16, torch.bfloat16)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVES = _names(
    "clone cat stack repeat flip roll tril triu constant_pad_nd index index_select gather take embedding where "
    "masked_fill masked_scatter masked_select slice_scatter select_scatter diagonal_scatter slice_backward "
    "select_backward diagonal_backward diag_embed index_fill scatter index_put _unsafe_index_put _unsafe_index "
    "index_copy im2col repeat_interleave neg abs copysign reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle nan_to_num "
    "masked_scatter_backward"
)
SELECTIONS = _names(
    "amax amin aminmax max min maximum minimum fmax fmin clamp clamp_min clamp_max relu hardtanh cummax cummin sort "
    "topk kthvalue median max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
)
"""These return one of their arguments' values, so a rounding before them is the same as one after them."""

JUMPS = _names(
    "eq ne lt le gt ge sign sgn signbit round floor ceil trunc fmod remainder argmax argmin sort topk kthvalue "
    "searchsorted bucketize threshold_backward logical_not logical_and logical_or logical_xor any all count_nonzero "
    "frexp"
)
"""The result of one of these can jump when its argument changes by a rounding error."""

UNORDERED_TIES = _names("sort topk kthvalue median")
OTHER_EXACT = _names("isnan isinf isfinite isneginf isposinf nonzero zero eye tril_indices triu_indices")
EXACT = MOVES | SELECTIONS | JUMPS | OTHER_EXACT

FILLS = _names("full full_like new_full scalar_tensor fill arange linspace")
"""These make values from Python numbers, which their dtype may have to round."""

BLANKS = _names("zeros zeros_like new_zeros ones ones_like new_ones _efficientzerotensor")
UNINITIALIZED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")

PRODUCTS = _names("mm bmm convolution convolution_backward")
SCATTERED_SUMS = _names("index_add scatter_add index_put _unsafe_index_put")
WINDOWED_SUMS = _names(
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward avg_pool3d_backward "
    "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward max_pool2d_with_indices_backward "
    "max_pool3d_with_indices_backward adaptive_max_pool2d_backward col2im unfold_backward reflection_pad1d_backward "
    "reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward "
    "replication_pad3d_backward adaptive_max_pool3d_backward upsample_nearest1d_backward upsample_nearest2d_backward "
    "upsample_nearest3d_backward upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward"
)
SUMS = _names("sum cumsum prod cumprod logcumsumexp") | SCATTERED_SUMS | WINDOWED_SUMS

ROUND_INSIDE = _names(
    "rsqrt addr addmv linalg_cross xlogy special_xlog1py special_entr logit mse_loss huber_loss smooth_l1_loss "
    "soft_margin_loss binary_cross_entropy glu_backward embedding_dense_backward logsumexp upsample_linear1d "
    "upsample_bicubic2d upsample_trilinear3d _adaptive_avg_pool3d addbmm mse_loss_backward _embedding_bag "
    "_embedding_bag_forward_only"
) | {name for name in WINDOWED_SUMS if name.endswith("backward") or name == "col2im"}
"""On 16-bit tensors, torch's own kernels for these round their inner steps too. Any other works in fp32."""


def _mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = _widened(x.to(dtype or x.dtype)).sum(dim, keepdim)
    return (total / (x.numel() // max(1, total.numel()))).to(dtype or x.dtype)


def _var_mean(
    x: Tensor, dim: list[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    wide = _widened(x)
    mean = _mean(wide, dim, keepdim=True)
    squares = (wide - mean).square().sum(dim, keepdim)
    count = x.numel() // max(1, squares.numel()) - (1 if correction is None else correction)
    return (squares / max(0, count)).to(x.dtype), mean.reshape(squares.shape).to(x.dtype)


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    """Along any axis but the last, torch rounds the exponentials to a 16-bit dtype."""
    if x.element_size() > 2 or half_to_float or not x.numel() or dim in (-1, x.dim() - 1):
        return NotImplemented
    exponentials = (x.float() - x.amax(dim, keepdim=True)).exp()
    return (exponentials.to(x.dtype) / exponentials.sum(dim, keepdim=True)).to(x.dtype)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    """Kernels often form the log-sum-exp first. On 16-bit tensors, torch rounds the sum and its logarithm."""
    if half_to_float or not x.numel():
        return NotImplemented
    wide, top = _widened(x), _widened(x).amax(dim, keepdim=True)
    return (wide - (top + (wide - top).exp().sum(dim, keepdim=True).to(x.dtype).log())).to(x.dtype)


def _softmax_backward(upstream: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """On a GPU, torch rounds the products to the dtype before it sums them."""
    products = _widened(upstream * y)
    return _through_the_maximum(products - y * products.sum(dim, keepdim=True), _widened(y), dim).to(dtype)


def _log_softmax_backward(upstream: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    upstream, probabilities = _widened(upstream), _widened(y).exp()
    gradient = upstream - probabilities * upstream.sum(dim, keepdim=True)
    return _through_the_maximum(gradient, probabilities, dim).to(dtype)


def _through_the_maximum(gradient: Tensor, probabilities: Tensor, dim: int) -> Tensor:
    """Autograd on a softmax that is written out gives the largest input the row's total too: zero, but for its errors.

    The power picks that input without a comparison, which would count as a jump.
    """
    if not gradient.numel():
        return gradient
    largest = (probabilities / probabilities.amax(dim, keepdim=True)).clamp_max(1).pow(4).pow(4).pow(4)
    return gradient - largest * gradient.sum(dim, keepdim=True)


def _scaled(add: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """torch may round the product with `alpha`, and `alpha` itself."""

    def rewrite(x: Any, y: Any, alpha: float = 1) -> Any:
        return NotImplemented if alpha == 1 else add(x, y * torch.full((), alpha, dtype=torch.result_type(x, y)))

    return rewrite


def _embedding_bag(
    table: Tensor, indices: Tensor, offsets: Tensor, _: bool = False, mode: int = 0, *options: Any
) -> Any:
    """Only the bags are returned. The gradient is taken by the next function, from each index's bag."""
    defaults: list[Any] = [False, None, False, -1]
    _, weights, includes_end, padding = [*options, *defaults[len(options) :]]
    if mode not in (0, 1):
        return NotImplemented
    bag = torch.bucketize(torch.arange(len(indices), dtype=offsets.dtype), offsets, right=True) - 1
    count, kept = len(offsets) - includes_end, (indices != padding).to(table.dtype)
    sizes = bag.new_zeros(count).index_add(0, bag, (indices != padding).long())
    rows = _widened(table[indices]) * (kept if weights is None else kept * weights)[:, None]
    sums = rows.new_zeros(count, table.shape[1]).index_add(0, bag, rows)
    return (sums / sizes.clamp_min(1)[:, None] if mode else sums).to(table.dtype), bag, sizes, sizes


def _embedding_bag_backward(upstream: Tensor, indices: Tensor, *options: Any) -> Any:
    _, bag, sizes, _, count, by_frequency, mode, sparse, weights, *rest = options
    padding = rest[0] if rest else -1
    if by_frequency or sparse:
        return NotImplemented
    rows = (upstream / sizes.clamp_min(1)[:, None] if mode else upstream)[bag] * (indices != padding)[:, None]
    rows = rows if weights is None else rows * weights[:, None]
    return rows.new_zeros(count, upstream.shape[1]).index_add(0, indices, rows)


def _scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    if reduce not in ("sum", "mean"):
        return NotImplemented
    start = x if include_self else x.scatter(dim, index, 0)
    total = start.scatter_add(dim, index, source)
    if reduce == "sum":
        return total
    counts = torch.full_like(x, include_self, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index))
    return total / counts.clamp_min(1)


def _div(x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None or not torch.result_type(x, y).is_floating_point:
        return NotImplemented
    return (x / y).floor() if rounding_mode == "floor" else (x / y).trunc()


def _convolution(x: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Any:
    """A transposed convolution is the gradient of an ordinary one."""
    stride, padding, dilation, transposed, extra, groups = geometry
    if not transposed:
        return NotImplemented
    axes = zip(x.shape[2:], weight.shape[2:], *(per_axis(values, x) for values in geometry[:3]), strict=True)
    sides = [(side - 1) * s - 2 * p + d * (taps - 1) + 1 for side, taps, s, p, d in axes]
    shape = (len(x), weight.shape[1] * groups, *map(sum, zip(sides, per_axis(extra, x), strict=True)))
    wide = _all_windows(_widened(x), extra, stride)
    ordinary = (stride, padding, dilation, False, [0], groups, [True, False, False])
    y = aten.convolution_backward(wide, wide.new_zeros(shape), _widened(weight), None, *ordinary)[0]
    return (y if bias is None else y + bias.view(-1, *[1] * len(sides))).to(x.dtype)


def _convolution_backward(upstream: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> Any:
    """Split the gradients into a step each."""
    stride, padding, dilation, transposed, extra, groups, wanted = rest
    if not transposed and sum(wanted) == 1 and not wanted[2]:
        return NotImplemented
    ordinary = (stride, padding, dilation, False, [0], groups)

    def gradient(position: int, *tensors: Tensor) -> Any:
        return aten.convolution_backward(*tensors, None, *ordinary, [i == position for i in range(3)])[position]

    dx = dweight = None
    if wanted[0]:
        dx = aten.convolution(upstream, weight, None, *ordinary) if transposed else gradient(0, upstream, x, weight)
        dx = dx[tuple(map(slice, x.shape))] if transposed else dx
    if wanted[1]:
        dweight = (
            gradient(1, _all_windows(x, extra, stride), upstream, weight)
            if transposed
            else gradient(1, upstream, x, weight)
        )
    return dx, dweight, upstream.sum([0, *range(2, x.dim())]) if wanted[2] else None


def _all_windows(x: Tensor, extra: Sequence[int], stride: Sequence[int]) -> Tensor:
    """With dilation, a transposed convolution's extra outputs may make a further window, whose input is zero."""
    axes = zip(per_axis(extra, x)[::-1], per_axis(stride, x)[::-1], strict=True)
    return torch.constant_pad_nd(x, [pad for more, step in axes for pad in (0, more // step)])


def per_axis(values: Sequence[int], x: Tensor) -> list[int]:
    """Expand a convolution's stride, padding or dilation, which may be given once for all axes."""
    return list(values) * (x.dim() - 2) if len(values) == 1 else list(values)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


REWRITES: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "add": _scaled(torch.add),
    "sub": _scaled(torch.sub),
    "rsub": lambda x, y, alpha=1: NotImplemented if alpha == 1 else _scaled(lambda a, b: a - b)(y, x, alpha),
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
    "_embedding_bag_backward": _embedding_bag_backward,
    "_embedding_bag_per_sample_weights_backward": lambda dy, table, indices, _, bag, mode, padding=-1: (
        (_widened(dy)[bag] * table[indices]).sum(1) * (indices != padding)
    ).to(dy.dtype),
    **dict.fromkeys(("hardshrink_backward", "softshrink_backward"), lambda dy, x, limit: dy * (x.abs() > limit)),
    "addbmm": lambda x, a, b, **scales: torch.addmm(x, a.movedim(0, 1).flatten(1), b.flatten(0, 1), **scales),
    "var_mean": _var_mean,
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda x, *args, **kwargs: _var_mean(_widened(x), *args, **kwargs)[0].sqrt().to(x.dtype),
    "div": _div,
    "floor_divide": lambda x, y: _div(x, y, rounding_mode="floor"),
    "scatter_reduce": _scatter_reduce,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "dot": lambda x, y: (x[None] @ y[:, None])[0, 0],
    "mv": lambda x, y: (x @ y[:, None])[:, 0],
    "logaddexp": lambda x, y: torch.stack(torch.broadcast_tensors(x, y)).logsumexp(0),
    "_log_softmax_backward_data": _log_softmax_backward,
    "_softmax_backward_data": _softmax_backward,
}
"""These take precedence over torch's own decompositions. One that returns NotImplemented leaves the step as it is."""


def holds_exactly(dtype: torch.dtype, source: torch.dtype) -> bool:
    """Return whether a floating-point dtype holds every value of another dtype."""
    if source == torch.bool:
        return True
    info = torch.finfo(dtype)
    if source.is_floating_point:
        other = torch.finfo(source)
        return info.eps <= other.eps and info.max >= other.max and info.smallest_normal <= other.smallest_normal
    return torch.iinfo(source).bits <= 1 - math.log2(info.eps)
