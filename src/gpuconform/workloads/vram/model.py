"""A language model built from its configuration, with random weights, and one step of training it."""

from typing import Any

import torch
from torch.nn import functional

from gpuconform.device.discovery import Device
from gpuconform.numerics.draws import Draws
from gpuconform.workloads.vram.case import VramCase


class Batch:
    """Tokens and their causal mask. transformers would make the mask with a host copy, which no CUDA graph can hold."""

    def __init__(self, case: VramCase, device: Device, rows: int, length: int) -> None:
        last_token = case.settings["vocab_size"] - 1
        self.tokens = Draws(0, "tokens", device.torch).integers((rows, length), torch.int64, 0, last_token)
        self.mask = torch.full((1, 1, length, length), torch.finfo(torch.float32).min, device=device.torch).triu(1)
        self._compute_dtype = torch.bfloat16 if case.in_bf16 else torch.float16

    def logits(self, model: torch.nn.Module) -> torch.Tensor:
        logits: torch.Tensor = model(input_ids=self.tokens, attention_mask=self.mask, use_cache=False).logits
        return logits

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.tokens.device.type, self._compute_dtype)


def build_model(
    settings: dict[str, Any], device: torch.device, attention: str = "eager", dtype: torch.dtype = torch.float32
) -> torch.nn.Module:
    """From transformers' own classes only, whatever code the settings name."""
    import transformers

    factory: Any = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(**settings)
    torch.manual_seed(0)
    with device:
        model: torch.nn.Module = factory.from_config(
            config, attn_implementation=attention, dtype=dtype, trust_remote_code=False
        )
    # Where a class's name does not give its loss, as GPT-2's, transformers takes this one too, but with a warning.
    vars(model)["loss_type"] = vars(model).get("loss_type") or "ForCausalLM"
    return model


def new_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> torch.Tensor:
    """Returns the loss. The logits and their softmax stay alive to the end, as in a script that names them."""
    optimizer.zero_grad(set_to_none=True)
    with batch.autocast():
        logits = batch.logits(model)
        probabilities = functional.softmax(logits, dim=-1)
        loss = functional.cross_entropy(probabilities.permute(0, 2, 1), batch.tokens)
    loss.backward()
    optimizer.step()
    return loss.detach()
