"""Loads a job's model as one rank holds it, without ever holding the weights whole or unquantized."""

import json
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from gpuconform.workloads.vram.job import Job, Precision
from gpuconform.workloads.vram.model import build_model
from gpuconform.workloads.vram.techniques import fsdp, tensor_parallel
from gpuconform.workloads.vram.techniques.formats import BitsAndBytes, format_of
from gpuconform.workloads.vram.techniques.layers import UnsupportedJob
from gpuconform.workloads.vram.techniques.lora import add_adapters
from gpuconform.workloads.vram.techniques.quantized import quantize

COMPUTE_DTYPES = {
    Precision.FP32: torch.float32,
    Precision.FP16: torch.float16,
    Precision.BF16: torch.bfloat16,
    Precision.MIXED_FP16: torch.float16,
    Precision.MIXED_BF16: torch.bfloat16,
}
WEIGHT_DEVIATION = 0.02


def weight_dtype(job: Job) -> torch.dtype:
    """Under LoRA, mixed precision leaves the frozen weights in 16 bits, unless peft's QLoRA recipe widens them."""
    is_qlora = bool(job.quantization) and isinstance(format_of(json.loads(job.quantization)), BitsAndBytes)
    stays_narrow = job.lora and (job.fsdp > 1 or not is_qlora)
    return torch.float32 if job.precision.mixed and not stays_narrow else COMPUTE_DTYPES[job.precision]


def meta_model(job: Job, device: torch.device, resources: ExitStack) -> Any:
    """Builds the model with no storage. `resources` gets the process group, which must last while the model runs."""
    model: Any = build_model(job.settings, torch.device("meta"), job.attention.value, weight_dtype(job))
    styles = tensor_parallel.split_weights(model, job.tensor_parallel) if job.tensor_parallel > 1 else {}
    if job.quantization:
        quantize(model, format_of(json.loads(job.quantization)))
    if job.lora:
        add_adapters(model, job.lora.rank, job.lora.targets)
    tensor_parallel.add_collectives(model, styles, job.tensor_parallel)
    if job.checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UnsupportedJob("transformers has no gradient checkpointing for this architecture")
        # Later versions of transformers deprecate the second name.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)({"use_reentrant": False})
    if job.fsdp > 1:
        mesh = resources.enter_context(fsdp.fake_ranks(job.fsdp, device))
        fsdp.shard(model, mesh, COMPUTE_DTYPES[job.precision] if job.precision.mixed else None)
    return model


@torch.no_grad()
def materialize(model: nn.Module, device: torch.device) -> None:
    """Gives each parameter and buffer its storage. Tied weights stay tied, which `to_empty` would undo."""
    for parameter in model.parameters():
        real = torch.empty_like(parameter, device=device)
        local = getattr(real, "_local_tensor", real)
        local.normal_(std=WEIGHT_DEVIATION) if local.is_floating_point() else local.zero_()
        torch.utils.swap_tensors(parameter, nn.Parameter(real, parameter.requires_grad))
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(
                module, name, torch.full(buffer.shape, buffer.is_floating_point(), dtype=buffer.dtype, device=device)
            )
