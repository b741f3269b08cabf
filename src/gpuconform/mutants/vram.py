"""Training steps of phi-1.5 that hold more memory, or take longer, than they should."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gpuconform.device.discovery import Device
from gpuconform.mutants.mutant import Kind, Mutant, name_of
from gpuconform.workloads.vram.phi import footprint
from gpuconform.workloads.vram.phi.case import VramCase
from gpuconform.workloads.vram.phi.training import Batch, train_step

Step = Callable[[Module, Optimizer, Batch], Tensor]

HIDDEN_BYTES = 8 * 2**20

MUTANTS: list[Mutant] = []
_kept: list[object] = []
_footprint_here = footprint.footprint_here


def mutant(kind: Kind, backend: Literal["cpu", "cuda"] = "cpu", **fields: Any) -> Callable[[Step], Step]:
    """The default is the CPU's small model, since the tests are the same and those of a GPU take half a minute."""

    def add(step: Step) -> Step:
        MUTANTS.append(Mutant("vram", name_of(step), kind, functools.partial(_training_with, step), backend, **fields))
        return step

    return add


def _training_with(step: Step, device: Device) -> AbstractContextManager[object]:
    if device.is_gpu:
        # A GPU's memory is measured in a fresh process, which must apply the fault itself.
        return patch.object(footprint, "footprint_here", functools.partial(_footprint_with, step))
    return patch.object(footprint, "train_step", step)


def _footprint_with(step: Step, case: VramCase, device: Device) -> footprint.Footprint:
    with patch.object(footprint, "train_step", step):
        return _footprint_here(case, device)


@mutant(Kind.SOUND, needs_baseline=True)
def gradients_clipped_in_place(model: Module, optimizer: Optimizer, batch: Batch) -> Tensor:
    with optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_value_(model.parameters(), 1)):
        return train_step(model, optimizer, batch)


@mutant(Kind.LEAK)
def loss_kept_each_step(model: Module, optimizer: Optimizer, batch: Batch) -> Tensor:
    _kept.append(loss := train_step(model, optimizer, batch))
    return loss


@mutant(Kind.LEAK)
def tensor_left_to_the_garbage_collector(model: Module, optimizer: Optimizer, batch: Batch) -> Tensor:
    cycle: list[object] = [batch.tokens.clone()]
    cycle.append(cycle)
    return train_step(model, optimizer, batch)


@mutant(Kind.GROWTH)
def second_copy_in_the_optimizer(model: Module, optimizer: Optimizer, batch: Batch) -> Tensor:
    loss = train_step(model, optimizer, batch)
    for parameter in model.parameters():
        optimizer.state[parameter]["master"] = parameter.detach().clone()
    return loss


@mutant(Kind.GROWTH, needs_baseline=True)
def fp32_copy_during_the_step(model: Module, optimizer: Optimizer, batch: Batch) -> Tensor:
    copies = [parameter.detach().clone() for parameter in model.parameters()]
    loss = train_step(model, optimizer, batch)
    del copies
    return loss


@mutant(Kind.SLOW, needs_baseline=True, keyword="latency")
def step_four_times_slower(model: Module, optimizer: Optimizer, batch: Batch) -> Tensor:
    return [train_step(model, optimizer, batch) for _ in range(4)][-1]


@mutant(Kind.HIDDEN, backend="cuda", alone=True, keyword="closed_form or returns")
def leak_past_the_allocator(model: Module, optimizer: Optimizer, batch: Batch) -> Tensor:
    import cupy

    _kept.append(cupy.cuda.runtime.malloc(HIDDEN_BYTES))
    return train_step(model, optimizer, batch)
