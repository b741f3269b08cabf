"""Registers torch's implementations of the operators of language models. built_in.py sets their levels."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from packaging.version import Version
from torch import Tensor
from torch.nn import functional

from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.precision import fp32_precision, fp32_sums, with_backward_precision
from gpuconform.numerics.arithmetic import Accumulator, Arithmetic
from gpuconform.operators.decorators import Formula
from gpuconform.operators.language.elementwise import rope, rotated, swiglu
from gpuconform.operators.language.norms import layer_norm, rms_norm
from gpuconform.operators.language.products import grouped_gemm, matmul
from gpuconform.operators.language.scaled_products import BLOCK, scaled_gemm, scaled_gemm_mxfp4, scaled_gemm_nvfp4
from gpuconform.operators.language.softmax import IGNORED, cross_entropy, softmax

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
FP8_BITS, FP8_TERMS = 14, 128
"""The accumulator of fp8 tensor cores on Ada and Hopper. Without fast accumulation, torch empties it this often."""

MAX_COMPILED_SHAPES = 4096


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for each shape. Where torch.compile would quietly run eager code in its place, this raises."""

    @functools.cache
    def built() -> Callable[..., Any]:
        return torch.compile(function, fullgraph=True, dynamic=False, options={"compile_threads": 1})

    def call(*arguments: Any) -> Any:
        require_capability(arguments[0], (8, 0), "compiled bf16 kernels")
        run = built()
        with torch._dynamo.config.patch(
            recompile_limit=MAX_COMPILED_SHAPES, accumulated_recompile_limit=MAX_COMPILED_SHAPES
        ):
            return run(*arguments)

    return call


def require_capability(tensor: Tensor, lowest: tuple[int, int], what: str) -> None:
    if tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) < lowest:
        raise NotApplicable(f"torch has {what} only from compute capability {lowest[0]}.{lowest[1]} on")


def _eager_and_compiled(
    operator: Formula, function: Callable[..., Tensor], formula: Callable[..., Tensor] | None = None
) -> None:
    register = functools.partial(operator.subject, differentiable=True, formula=formula)
    register("torch", dtypes=[BF16, FP16, FP32], devices=["cuda"])(function)
    register("torch.cpu", dtypes=[FP32], devices=["cpu"])(function)
    register("inductor", dtypes=[BF16], devices=["cuda"])(compiled(function))


def _rounded_log_probabilities(logits: Tensor, labels: Tensor, reduction: str) -> Tensor:
    """torch stores them in the logits' dtype. It rounds the count of labels too, which the product stands for."""
    losses = (functional.cross_entropy(logits, labels, reduction="none") * 1).float()
    total = losses if reduction == "none" else losses.sum()
    return (total / (labels != IGNORED).sum() if reduction == "mean" else total).to(logits.dtype)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


_eager_and_compiled(rms_norm, lambda x, weight, eps: functional.rms_norm(x, weight.shape, weight, eps))
_eager_and_compiled(layer_norm, lambda x, weight, bias, eps: functional.layer_norm(x, weight.shape, weight, bias, eps))
_eager_and_compiled(softmax, lambda x: x.softmax(-1))
_eager_and_compiled(
    cross_entropy,
    lambda x, labels, reduction: functional.cross_entropy(x, labels, reduction=reduction),
    _rounded_log_probabilities,
)
_eager_and_compiled(rope, rotated, rotated)
_eager_and_compiled(swiglu, _gated, _gated)


def _matmul(precision: Literal["ieee", "tf32"]) -> Callable[[Tensor, Tensor], Tensor]:
    def multiply(a: Tensor, b: Tensor) -> Tensor:
        # A single product takes other kernels than a batch.
        with fp32_precision(precision):
            y = with_backward_precision(a.bmm(b) if len(a) > 1 else a[0] @ b[0], precision)
        return y if len(a) > 1 else y[None]

    return multiply


_cublas = functools.partial(matmul.subject, devices=["cuda"], differentiable=True)
# By default torch lets cuBLAS add the parts of a split product in 16 bits.
_cublas("cublas", dtypes=[BF16, FP16], arithmetic=Arithmetic(sums="16-bit"))(_matmul("ieee"))
_cublas("cublas", dtypes=[FP32])(_matmul("ieee"))
_cublas("cublas", dtypes=[FP32], arithmetic=Arithmetic("tf32"))(_matmul("tf32"))
matmul.subject("torch.cpu", dtypes=[FP32], devices=["cpu"], differentiable=True)(_matmul("ieee"))


@matmul.subject("cublas.strict", dtypes=[BF16, FP16], devices=["cuda"])
def _with_fp32_sums(a: Tensor, b: Tensor) -> Tensor:
    with fp32_sums():
        return _matmul("ieee")(a, b)


def scaled_mm(fast: bool) -> Callable[..., Tensor]:
    def multiply(
        x: Tensor, weights: Tensor, x_scales: Tensor, weight_scales: Tensor, scaling: str, out_dtype: torch.dtype
    ) -> Tensor:
        require_capability(x, (8, 9), "fp8 products")
        if scaling == "block":
            if torch.cuda.get_device_capability(x.device) != (9, 0) or Version(torch.version.cuda or "0") < Version(
                "12.9"
            ):
                raise NotApplicable("torch has fp8 products with block scales only on Hopper, from CUDA 12.9 on")
            x_scales = x_scales.T.contiguous().T
        return torch._scaled_mm(x, weights.T, x_scales, weight_scales.T, out_dtype=out_dtype, use_fast_accum=fast)

    return multiply


def why_not_by_tensor_or_row(case: Any) -> str | None:
    if case.scaling == "block":
        return "it takes no block scales"
    return "k and n must be multiples of 16" if case.k % 16 or case.n % 16 else None


def _why_not_by_block(case: Any) -> str | None:
    if case.scaling != "block":
        return "it takes only block scales"
    aligned = not (case.m % 4 or case.n % BLOCK or case.k % BLOCK)
    return None if aligned else "m must be a multiple of 4, and n and k of 128"


for _name, _terms, _supports in (
    ("torch", FP8_TERMS, why_not_by_tensor_or_row),
    ("torch.fast", None, why_not_by_tensor_or_row),
    ("torch.block", FP8_TERMS, _why_not_by_block),
):
    _arithmetic = Arithmetic(sums=Accumulator(FP8_BITS, _terms))
    _register = scaled_gemm.subject(_name, dtypes=[BF16], devices=["cuda"], arithmetic=_arithmetic, supports=_supports)
    _register(scaled_mm(fast=_terms is None))


def _dequantized(operator: Formula) -> Callable[..., Tensor]:
    """A card with no tensor cores for a format decodes it first, with torch's pointwise kernels."""

    def multiply(*arguments: Any) -> Tensor:
        with fp32_precision("ieee"):
            return operator(*arguments)  # type: ignore[no-any-return]

    return multiply


for _operator in (scaled_gemm, scaled_gemm_mxfp4, scaled_gemm_nvfp4):
    _operator.subject("dequantized", dtypes=[BF16], devices=["cpu", "cuda"])(_dequantized(_operator))


def _grouped_mm(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Operands that would end the process are copied: those whose ragged axis is dense, and strided offsets."""
    if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] not in (9, 10):
        raise NotApplicable("torch has a kernel for grouped products only on compute capabilities 9 and 10")
    with fp32_precision("ieee"):
        y: Tensor = torch._grouped_mm(x if x.stride(0) > 1 else x.contiguous(), weights.mT, offs=ends.contiguous())
    if y.requires_grad:
        y.register_hook(lambda upstream: upstream.clone(memory_format=torch.contiguous_format))
    return y


def _why_not_grouped_mm(case: Any) -> str | None:
    return "k and n must be multiples of 8" if case.k % 8 or case.n % 8 else None


_grouped = functools.partial(grouped_gemm.subject, supports=_why_not_grouped_mm, differentiable=True)
_grouped("torch", dtypes=[BF16], devices=["cuda"])(_grouped_mm)
_grouped("torch.cpu", dtypes=[FP32], devices=["cpu"])(_grouped_mm)
