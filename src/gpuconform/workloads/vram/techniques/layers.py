"""Finds the modules of a transformers model that hold its matrices."""

from collections.abc import Iterator
from typing import Any

from torch import nn

EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")


class UnsupportedJob(Exception):
    """The model cannot be run in the way that the job asks for."""


def linear_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Subclasses are left out, since they have a forward pass of their own, as routers do."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear or type(module).__name__ in ("Conv1D", "FalconLinear"):
            yield name, module


def rows_and_columns(layer: Any) -> tuple[int, int]:
    """Returns the numbers of outputs and inputs. GPT-2's Conv1D stores its weight transposed."""
    first, second = layer.weight.shape
    return (first, second) if isinstance(layer, nn.Linear) else (second, first)


def expert_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the modules that stack the matrices of all their experts."""
    for name, module in list(model.named_modules()):
        stacks = {own for own, parameter in module.named_parameters(recurse=False) if parameter.dim() == 3}
        if stacks and stacks <= set(EXPERT_MATRICES):
            yield name, module
        elif stacks and "expert" in f"{name} {type(module).__name__}".lower():
            raise UnsupportedJob(f"the experts of {type(module).__name__} cannot be quantized or split")


def is_transposed(experts: Any) -> bool:
    """Whether a stack's axes are experts, inputs and outputs. Llama 4's are, and do not say so."""
    return bool(getattr(experts, "is_transposed", True))
