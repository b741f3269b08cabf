"""Loading the parameters of a Llama, GPT-NeoX, GPT-J or GPT-2 from transformers."""

from collections.abc import Callable
from typing import Any

import torch

from gpuconform.kernels.decode.parameters import DecoderLayer, Norm, Parameters, QuantizedLinear
from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.operators.quantized_gemm.models import Model

Quantizer = Callable[[str, torch.Tensor], Weights]
"""A quantizer takes a projection's name and its dense [N, K] weights, and returns weights with fp16 scales."""

_MODULE_PATHS = {
    "llama": {
        "layers": "layers",
        "final_norm": "norm",
        "norms": "input_layernorm post_attention_layernorm",
        "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "out": "self_attn.o_proj",
        "gate_up": "mlp.gate_proj mlp.up_proj",
        "down": "mlp.down_proj",
    },
    "gpt_neox": {
        "layers": "layers",
        "final_norm": "final_layer_norm",
        "norms": "input_layernorm post_attention_layernorm",
        "qkv": "attention.query_key_value",
        "out": "attention.dense",
        "up": "mlp.dense_h_to_4h",
        "down": "mlp.dense_4h_to_h",
    },
    "gptj": {
        "layers": "h",
        "final_norm": "ln_f",
        "norms": "ln_1",
        "qkv": "attn.q_proj attn.k_proj attn.v_proj",
        "out": "attn.out_proj",
        "up": "mlp.fc_in",
        "down": "mlp.fc_out",
    },
    "gpt2": {
        "layers": "h",
        "final_norm": "ln_f",
        "norms": "ln_1 ln_2",
        "qkv": "attn.c_attn",
        "out": "attn.c_proj",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
}


def from_transformers(source: Any, model: Model, quantizer: Quantizer) -> Parameters:
    """Quantize `source`, a causal language model that `model` describes. Only the sizes are checked against it."""
    family, body = source.config.model_type, source.base_model
    if family not in _MODULE_PATHS:
        raise ValueError(f"a model of type {family!r} cannot be loaded; these can: {', '.join(_MODULE_PATHS)}")
    paths = _MODULE_PATHS[family]
    blocks = body.get_submodule(paths["layers"])
    if model.up not in paths or (len(blocks), source.config.num_attention_heads) != (model.layers, model.heads):
        found = f"{family} with {len(blocks)} layers and {source.config.num_attention_heads} heads"
        raise ValueError(f"{model.title} does not describe a {found}")

    def projection(name: str, modules: list[Any]) -> QuantizedLinear:
        # GPT-2's Conv1D keeps its weights as [K, N].
        dense = torch.cat([m.weight if isinstance(m, torch.nn.Linear) else m.weight.T for m in modules]).detach()
        bias = None if modules[0].bias is None else torch.cat([_half(m.bias) for m in modules])
        if (shape := tuple(dense.shape[::-1])) != model.projections[name]:
            raise ValueError(f"{model.title} has (K, N) = {model.projections[name]} for {name}, the {family} {shape}")
        if (family, name) == ("gpt_neox", "qkv"):
            # Its rows go head by head, with a query, a key and a value in each.
            order = torch.arange(len(dense)).view(model.heads, 3, -1).transpose(0, 1).flatten()
            dense, bias = dense[order], None if bias is None else bias[order]
        return QuantizedLinear(quantizer(name, dense), bias)

    def layer(index: int) -> DecoderLayer:
        def modules(role: str) -> list[Any]:
            return [blocks[index].get_submodule(path) for path in paths[role].split()]

        first, *second = map(_norm, modules("norms"))
        projections = {name: projection(name, modules(name)) for name in model.projections if name != "head"}
        return DecoderLayer(first, second[0] if second else None, projections)

    return Parameters(
        model,
        _half(source.get_input_embeddings().weight),
        _half(body.wpe.weight) if family == "gpt2" else None,
        layer,
        _norm(body.get_submodule(paths["final_norm"])),
        projection("head", [source.get_output_embeddings()]),
    )


def _norm(module: Any) -> Norm:
    return Norm(_half(module.weight), _half(module.bias) if hasattr(module, "bias") else None)


def _half(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.detach().to(torch.float16, copy=True).contiguous()
