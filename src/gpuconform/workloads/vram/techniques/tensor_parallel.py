"""One rank of tensor parallelism, by the model's own `tp_plan`. Collectives allocate their results and send nothing."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpuconform.workloads.vram.techniques.layers import UnsupportedJob, expert_layers, is_transposed, linear_layers

COLUMNS, GATHERED, ROWS, SPLIT_INPUT = "colwise", "colwise_gather_output", "rowwise", "rowwise_split_input"
EMBEDDING = "embedding_rowwise"
OLDER_NAMES = {"colwise_rep": GATHERED, "rowwise_rep": SPLIT_INPUT}
USUAL_STYLES = dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), COLUMNS)
USUAL_STYLES |= dict.fromkeys(("o_proj", "down_proj"), ROWS)
"""These serve a model that has Llama's names but no plan for them, such as gpt-oss."""


def split_weights(model: Any, ranks: int) -> dict[str, str]:
    """Cuts the weights of a model on the meta device to the first rank's. Returns the style of each module."""
    styles, embedding, head = _styles(model), model.get_input_embeddings(), model.get_output_embeddings()
    if COLUMNS not in styles.values() and GATHERED not in (styles[name] for name in styles if "." in name):
        raise UnsupportedJob("transformers has no plan of tensor parallelism for this architecture")
    if (heads := model.config.get_text_config().num_attention_heads) % ranks:
        raise UnsupportedJob(f"--tensor-parallel={ranks} does not divide the model's {heads} attention heads")
    is_tied = head.weight is embedding.weight
    for name, style in styles.items():
        layer, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
        if style == COLUMNS and name.endswith((".k_proj", ".v_proj")) and hasattr(parent, "num_key_value_groups"):
            _split_shared_heads(layer, parent, heads, ranks)
        elif style in (COLUMNS, GATHERED):
            _split(layer, ranks, weight=0, bias=0)
        else:
            _split(layer, ranks, weight=1)
        if name.endswith(".q_proj"):
            _split(parent, ranks, sinks=0)
    for _, experts in expert_layers(model):
        outputs, inputs = (2, 1) if is_transposed(experts) else (1, 2)
        _split(experts, ranks, gate_up_proj=outputs, up_proj=outputs, down_proj=inputs)
        _split(experts, ranks, gate_up_proj_bias=1, up_proj_bias=1)
    if is_tied and head.weight is not embedding.weight:
        embedding.weight, embedding.padding_idx = head.weight, None
        styles |= {name: EMBEDDING for name, module in model.named_modules() if module is embedding}
    return styles


def add_collectives(model: nn.Module, styles: dict[str, str], ranks: int) -> None:
    for name, style in styles.items():
        module = model.get_submodule(name)
        if style == SPLIT_INPUT:
            module.register_forward_pre_hook(lambda _, inputs: _scatter(inputs[0], ranks))
        if style == EMBEDDING:
            module.register_forward_pre_hook(functools.partial(_own_tokens, len(module.get_parameter("weight"))))
        if style == GATHERED:
            module.register_forward_hook(lambda _, __, output: _gather(output, ranks))
        elif style != COLUMNS:
            # The sum over the ranks is in place, unless autograd records it.
            module.register_forward_hook(lambda _, __, output: output.clone() if output.requires_grad else output)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, ranks: int) -> Tensor:
        context.ranks = ranks
        return _gathered(x, ranks)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _own_part(gradients[0], context.ranks), None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, ranks: int) -> Tensor:
        context.ranks = ranks
        return _own_part(x, ranks)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _gathered(gradients[0], context.ranks), None


_gather: Callable[[Tensor, int], Tensor] = _Gather.apply
_scatter: Callable[[Tensor, int], Tensor] = _Scatter.apply


def _gathered(x: Tensor, ranks: int) -> Tensor:
    """The ranks' parts arrive one after another, and are then joined along the last axis."""
    return torch.cat(torch.stack([x] * ranks).unbind(), dim=-1)


def _own_part(x: Tensor, ranks: int) -> Tensor:
    return x.chunk(ranks, dim=-1)[0].contiguous()


def _own_tokens(rows: int, embedding: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] % rows


def _styles(model: Any) -> dict[str, str]:
    plan = {pattern: OLDER_NAMES.get(style, style) for pattern, style in (model.tp_plan or {}).items()}
    has_plan = any(style in (COLUMNS, ROWS, SPLIT_INPUT) for style in plan.values())
    usual = USUAL_STYLES if not has_plan and any(name.endswith(".o_proj") for name, _ in linear_layers(model)) else {}
    styles = {
        name: plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)) or usual.get(name.rpartition(".")[2], "")
        for name, _ in linear_layers(model)
    }
    return {name: style for name, style in styles.items() if style in (COLUMNS, GATHERED, ROWS, SPLIT_INPUT)}


def _split_shared_heads(layer: nn.Linear, attention: Any, heads: int, ranks: int) -> None:
    """With more ranks than heads of keys, several ranks hold the same head, as in serving engines."""
    shared = layer.out_features // attention.head_dim
    if shared % ranks and ranks % shared:
        raise UnsupportedJob(f"--tensor-parallel={ranks} does not divide the model's {shared} key-value heads")
    _split(layer, min(ranks, shared), weight=0, bias=0)
    attention.num_key_value_groups = heads // max(ranks, shared)


def _split(module: nn.Module, ranks: int, **axes: int) -> None:
    for name, axis in axes.items():
        if isinstance(whole := getattr(module, name, None), nn.Parameter):
            setattr(module, name, nn.Parameter(whole.chunk(ranks, axis)[0].contiguous()))
