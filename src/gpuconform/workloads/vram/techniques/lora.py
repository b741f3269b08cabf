"""LoRA adapters, which allocate as peft's do with its default settings: in fp32, and with no dropout."""

from typing import Any

import torch
from torch import Tensor, nn

from gpuconform.workloads.vram.techniques.layers import UnsupportedJob, linear_layers, rows_and_columns
from gpuconform.workloads.vram.techniques.quantized import Linear4bit, QuantizedLinear


class LoraLinear(nn.Module):
    def __init__(self, base: Any, rank: int) -> None:
        super().__init__()
        is_quantized = isinstance(base, QuantizedLinear)
        rows, columns = (base.out_features, base.in_features) if is_quantized else rows_and_columns(base)
        self.base_layer = base
        self.lora_A = nn.Linear(columns, rank, bias=False, device="meta", dtype=torch.float32)
        self.lora_B = nn.Linear(rank, rows, bias=False, device="meta", dtype=torch.float32)

    @property
    def weight(self) -> Any:
        return self.base_layer.weight

    @property
    def bias(self) -> Any:
        return self.base_layer.bias

    def forward(self, x: Tensor) -> Any:
        result = self.base_layer(x)
        dtype = result.dtype
        if not isinstance(self.base_layer, QuantizedLinear):
            x = x.to(self.lora_A.weight.dtype)
            result = result + self.lora_B(self.lora_A(x)) * 2.0
            return result.to(dtype)
        if isinstance(self.base_layer, Linear4bit):
            result = result.clone()
        if torch.is_autocast_enabled(x.device.type):
            return result + self.lora_B(self.lora_A(x)) * 2.0
        x = x.to(self.lora_A.weight.dtype)
        return result + (self.lora_B(self.lora_A(x)) * 2.0).to(dtype)


def add_adapters(model: Any, rank: int, targets: tuple[str, ...]) -> None:
    """Freezes a model on the meta device, and adapts the layers with these names, or else all but the head."""
    model.requires_grad_(False)
    layers = dict(linear_layers(model))
    layers |= {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, QuantizedLinear) and ".experts." not in name
    }
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UnsupportedJob(f"--lora-targets: no linear layer is named {target!r}; the model has {known}")
    head, endings = model.get_output_embeddings(), tuple(f".{target}" for target in targets)
    for name, layer in layers.items():
        if f".{name}".endswith(endings) if endings else layer is not head:
            model.set_submodule(name, LoraLinear(layer, rank))
