"""One training step of the phi-1.5 checks."""

import torch
from torch.nn import functional

from gpuconform.device.discovery import Device
from gpuconform.numerics.draws import RandomSource
from gpuconform.workloads.vram.phi.case import VramCase


class Batch:
    """Tokens and their causal mask. transformers would make the mask with a host copy, which no CUDA graph can hold."""

    def __init__(self, case: VramCase, device: Device, rows: int, length: int) -> None:
        last_token = case.settings["vocab_size"] - 1
        self.tokens = RandomSource(0, "tokens", device.torch).integers((rows, length), torch.int64, 0, last_token)
        self.mask = torch.full((1, 1, length, length), torch.finfo(torch.float32).min, device=device.torch).triu(1)
        self._compute_dtype = torch.bfloat16 if case.in_bf16 else torch.float16

    def logits(self, model: torch.nn.Module) -> torch.Tensor:
        logits: torch.Tensor = model(input_ids=self.tokens, attention_mask=self.mask, use_cache=False).logits
        return logits

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.tokens.device.type, self._compute_dtype)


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
