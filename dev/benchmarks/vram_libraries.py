"""A job's program through the libraries that users run it with, for vram_techniques.py.

Those are `generate`, peft, bitsandbytes and the tensor parallelism of transformers 5.17.
"""

import gc
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from gpuconform.workloads.vram.job import Job, Optimizer
from gpuconform.workloads.vram.loading import COMPUTE_DTYPES, materialize, weight_dtype
from gpuconform.workloads.vram.model import build_model
from gpuconform.workloads.vram.program import DECODE, LEARNING_RATE, JobProgram
from gpuconform.workloads.vram.techniques.fsdp import fake_ranks
from gpuconform.workloads.vram.techniques.layers import linear_layers


class LibraryProgram(JobProgram):
    """Its load quantizes on the device, so only what that leaves is comparable. Generation is one phase."""

    def __init__(self, job: Job, device: torch.device) -> None:
        super().__init__(replace(job, quantization="", lora=None, tensor_parallel=1, checkpointing=False), device)
        self.job = job
        dtype = COMPUTE_DTYPES[job.precision] if job.quantization else weight_dtype(job)
        self.model = build_model(job.settings, torch.device("meta"), job.attention.value, dtype)
        if job.tensor_parallel > 1:
            from transformers.distributed.tensor_parallel import apply_tensor_parallelism

            apply_tensor_parallelism(self.model, self._resources.enter_context(fake_ranks(job.tensor_parallel, device)))
            self.model.tie_weights()

    def _load(self) -> Any:
        model, job = self.model, self.job
        materialize(model, self.device)
        if job.quantization:
            quantize(model, json.loads(job.quantization), self.device)
        if job.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if job.lora:
            import peft

            if job.quantization and job.precision.mixed:
                peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
            targets = list(job.lora.targets) or "all-linear"
            model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora.rank, target_modules=targets))
        gc.collect()
        return model

    def _generate(self) -> Iterator[str]:
        self.model.generation_config.eos_token_id = None
        mask = torch.ones_like(self.tokens)
        self.model.generate(self.tokens, attention_mask=mask, max_new_tokens=self.job.new_tokens, do_sample=False)
        yield DECODE

    def _new_optimizer(self) -> torch.optim.Optimizer:
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if self.job.optimizer is Optimizer.ADAMW_8BIT:
            import bitsandbytes

            return bitsandbytes.optim.AdamW8bit(parameters, LEARNING_RATE)
        if self.job.tensor_parallel == 1:
            return super()._new_optimizer()
        # One call of a foreach kernel cannot mix split and whole tensors. Under SGD, two calls take no more.
        kinds = dict.fromkeys(map(type, parameters))
        groups = [{"params": [one for one in parameters if type(one) is kind]} for kind in kinds]
        return torch.optim.SGD(groups, LEARNING_RATE, foreach=True)


def quantize(model: Any, config: dict[str, Any], device: torch.device) -> None:
    from bitsandbytes import functional, nn

    for name, layer in linear_layers(model):
        if layer is model.get_output_embeddings():
            continue
        sizes, weights = (layer.in_features, layer.out_features, False), layer.weight.data.cpu()
        if config.get("load_in_4bit"):
            dtype = getattr(torch, config["bnb_4bit_compute_dtype"])
            new = nn.Linear4bit(*sizes, dtype, quant_type="nf4", device="meta")
            new.weight = nn.Params4bit(weights, quant_type="nf4", module=new).to(device)
        else:
            new = nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0, device="meta")
            new.weight = nn.Int8Params(weights, requires_grad=False, has_fp16_weights=False).to(device)
        new.bias = layer.bias
        model.set_submodule(name, new)
    setattr(model, "is_loaded_in_4bit" if config.get("load_in_4bit") else "is_loaded_in_8bit", True)
    functional.name2qmap.clear()
