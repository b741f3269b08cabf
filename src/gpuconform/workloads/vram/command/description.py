"""Says which program a job stands for, and what its prediction leaves out."""

import json
from collections.abc import Iterator

import torch

from gpuconform.workloads.vram.job import Job, Optimizer
from gpuconform.workloads.vram.loading import weight_dtype
from gpuconform.workloads.vram.techniques.formats import BitsAndBytes, format_of

OPTIMIZERS = {
    Optimizer.SGD: "torch's SGD",
    Optimizer.MOMENTUM: "torch's SGD with momentum",
    Optimizer.ADAMW: "torch's AdamW",
    Optimizer.ADAMW_8BIT: "the AdamW8bit of bitsandbytes",
}


def program_of(job: Job) -> str:
    if job.trains:
        parts = [f"Steps of training on transformers' model and loss, with {OPTIMIZERS[job.optimizer]}"]
    elif job.new_tokens:
        parts = ["Greedy generation as by transformers' generate: the whole prompt at once, then a growing cache"]
    else:
        parts = ["One forward pass of transformers' model, which returns the logits of every position"]
    if job.quantization:
        parts.append(f"{format_of(json.loads(job.quantization)).label} weights")
    if job.lora:
        layers = ", ".join(job.lora.targets) or "every linear layer but the head"
        parts.append(f"peft's fp32 LoRA adapters of rank {job.lora.rank} on {layers}")
        if job.precision.mixed and weight_dtype(job) is torch.float32:
            parts.append("the other weights in fp32, as prepare_model_for_kbit_training leaves them")
    if job.checkpointing:
        parts.append("gradient checkpointing of each layer")
    if job.fsdp > 1:
        parts.append(f"one of {job.fsdp} ranks of torch's fully_shard, each with this batch")
    if job.tensor_parallel > 1:
        parts.append(f"one of {job.tensor_parallel} tensor-parallel ranks")
    return "; ".join(parts) + "."


def caveats_of(job: Job, has_experts: bool) -> Iterator[str]:
    form = format_of(json.loads(job.quantization)) if job.quantization else None
    if isinstance(form, BitsAndBytes):
        if has_experts:
            yield "The experts stay unquantized: under transformers, bitsandbytes replaces only linear layers."
    elif form:
        yield (
            f"The stored bytes of {form.label} are counted exactly, but its kernels' workspaces are not measured. "
            "Without such kernels transformers expands the weights: for that, pass --quantization=none."
        )
    if job.lora and has_experts:
        yield "The experts have no adapters."
    if job.fsdp > 1 or job.tensor_parallel > 1:
        yield "NCCL's own buffers, which it takes outside torch's allocator, are not counted."
