"""Stand-ins for quantized layers. They hold a format's bytes and allocate as its kernels do, but compute zeros.

Those of bitsandbytes follow its CUDA code. All others stand for kernels that read the packed weights as they are.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuconform.workloads.vram.techniques.formats import BitsAndBytes, Format, Fp8, Matrix, Mxfp4, Part, Stored
from gpuconform.workloads.vram.techniques.layers import (
    EXPERT_MATRICES,
    UnsupportedJob,
    expert_layers,
    is_transposed,
    linear_layers,
    rows_and_columns,
)

MAX_FUSED_ROWS = 4
"""bitsandbytes never expands 4-bit weights for so few tokens. Up to 512, it depends on the shape and the card."""


def quantize(model: Any, form: Format) -> None:
    """Replaces the layers of a model on the meta device."""
    head, embedding, replaced = model.get_output_embeddings(), model.get_input_embeddings(), False
    for name, layer in linear_layers(model):
        part = Part.HEAD if layer is head else Part.LINEAR
        matrix = Matrix(_names(name), part, *rows_and_columns(layer), layer.weight.dtype.itemsize)
        is_kept = layer.weight is embedding.weight or matrix.is_among(model._keep_in_fp32_modules)
        if not is_kept and (stored := form.stored(matrix)):
            model.set_submodule(name, _linear_class(form)(form, matrix, stored, layer.bias))
            replaced = True
    # DeepSeek V4 has fp8 layers, and says only here that its experts have 4 bits.
    of_experts = Mxfp4() if isinstance(form, Fp8) and getattr(model.config, "expert_dtype", "") == "fp4" else form
    for name, experts in expert_layers(model):
        replaced |= _quantize_experts(name, experts, of_experts)
    if not replaced:
        raise UnsupportedJob(f"{form.label} quantizes none of this model's layers")


class QuantizedLinear(nn.Module):
    def __init__(self, form: Any, matrix: Matrix, stored: Stored, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.form, self.stored, self.bias = form, stored, bias
        self.out_features, self.in_features = matrix.rows, matrix.columns
        (_, packed_bytes), *others = stored.items()
        self.weight = nn.Parameter(_bytes(packed_bytes), requires_grad=False)
        for name, size in others:
            self.register_buffer(name, _bytes(size))

    def forward(self, x: Tensor) -> Any:
        dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
        return _frozen_product(x.to(dtype), self)

    def product(self, x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], self.out_features)

    def expanded(self, like: Tensor) -> Tensor:
        return like.new_zeros(self.out_features, self.in_features)


class Linear4bit(QuantizedLinear):
    def forward(self, x: Tensor) -> Any:
        dtype = getattr(torch, self.form.bnb_4bit_compute_dtype or "float32")
        return _frozen_product(x.to(dtype), self).to(x.dtype)

    def product(self, x: Tensor) -> Tensor:
        if x.numel() <= MAX_FUSED_ROWS * self.in_features:
            return super().product(x)
        _scales = self._scales(x), self._scales(x)
        return functional.linear(x, super().expanded(x), None if self.bias is None else self.bias.to(x.dtype))

    def expanded(self, like: Tensor) -> Tensor:
        _scales = self._scales(like)
        return super().expanded(like)

    def _scales(self, like: Tensor) -> Tensor:
        return like.new_empty(self.stored["absmax"] * self.form.bnb_4bit_use_double_quant, dtype=torch.float32)


class Linear8bit(QuantizedLinear):
    """The columns with outliers, which bitsandbytes multiplies in 16 bits, depend on the data and are left out."""

    def forward(self, x: Tensor) -> Any:
        return _frozen_product(x, self)

    def product(self, x: Tensor) -> Tensor:
        _codes = self._quantized(x.half())
        sums = x.new_zeros(*x.shape[:-1], self.out_features, dtype=torch.int32)
        return sums.half().to(x.dtype)

    def _quantized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        results = x.new_empty(x.shape[:-1], dtype=torch.float32), x.new_empty(x.shape, dtype=torch.int8)
        _outliers = x.abs() >= 1
        return results


class _FrozenProduct(torch.autograd.Function):
    """Expands the weights again for the input's gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        context.layer = layer
        # bitsandbytes keeps the input of an 8-bit product, and out of checkpointing's sight.
        context.kept = x if isinstance(layer, Linear8bit) else None
        return layer.product(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ context.layer.expanded(gradients[0]), None


_frozen_product: Callable[[Tensor, QuantizedLinear], Tensor] = _FrozenProduct.apply


def _linear_class(form: Format) -> type[QuantizedLinear]:
    if isinstance(form, BitsAndBytes):
        return Linear4bit if form.load_in_4bit else Linear8bit
    return QuantizedLinear


def _quantize_experts(name: str, experts: Any, form: Format) -> bool:
    """A checkpoint has each expert's gate and up projection as matrices of their own."""
    layers = {}
    for own in filter(functools.partial(hasattr, experts), EXPERT_MATRICES):
        count, rows, columns = (stack := getattr(experts, own)).shape
        rows, columns = (columns, rows) if is_transposed(experts) else (rows, columns)
        parts, plain = 2 if own == "gate_up_proj" else 1, own.removeprefix("gate_")
        names = _names(name), _names(f"{name}.{own}"), _names(f"{name}.0.{plain}")
        matrix = Matrix(sum(names, ()), Part.EXPERT, rows // parts, columns, stack.dtype.itemsize)
        if not (stored := form.stored(matrix)):
            return False
        whole = Matrix((), Part.EXPERT, rows, columns, matrix.value_bytes)
        layers[own] = QuantizedLinear(form, whole, {key: count * parts * size for key, size in stored.items()}, None)
    for own, layer in layers.items():
        delattr(experts, own)
        experts.add_module(own, layer)
    up, down = layers.values()
    experts.forward = functools.partial(_routed, experts, up, down)
    return True


def _routed(experts: Any, up: nn.Module, down: nn.Module, x: Tensor, *routing: Tensor) -> Any:
    """Each token is copied for each of its experts. With no `routing`, the caller has done that."""
    copies = x.repeat_interleave(routing[0].shape[-1], dim=0) if routing else x
    inner = up(copies)
    inner = torch.mul(*inner.chunk(2, dim=-1)) if hasattr(experts, "gate_up_proj") else inner.relu()
    outputs = down(inner)
    return (outputs.view(*routing[1].shape, -1) * routing[1].unsqueeze(-1)).sum(1).to(x.dtype) if routing else outputs


def _names(name: str) -> tuple[str, ...]:
    """A multimodal checkpoint has the language model under a prefix, and Mixtral's has another name for the MLP."""
    prefixed = f"language_model.{name}", name.replace("model.", "model.language_model.", 1)
    return name, *prefixed, name.replace(".mlp.", ".block_sparse_moe.")


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="meta")
