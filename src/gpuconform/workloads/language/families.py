"""What a config.json leaves unsaid, by its `model_type`: transformers' defaults, and what the model's code fixes."""

from typing import Any


def _sizes(hidden: int, heads: int, key_heads: int | None, intermediate: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "intermediate_size": intermediate,
        "vocab_size": vocabulary,
    }


_QWEN = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN_DENSE = _sizes(4096, 32, 32, 22_016, 151_936) | _QWEN | {"max_window_layers": 28, "num_hidden_layers": 32}
_LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": True}
_GEMMA = {"head_dim": 256, "sliding_window": 4096}

DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _sizes(4096, 32, None, 11_008, 32_000),
    "mistral": _sizes(4096, 32, 8, 14_336, 32_000) | {"sliding_window": 4096},
    "mixtral": _sizes(4096, 32, 8, 14_336, 32_000) | {"num_experts": 8},
    "qwen2": _QWEN_DENSE,
    "qwen3": _QWEN_DENSE | {"head_dim": 128},
    "qwen2_moe": _sizes(2048, 16, 16, 5632, 151_936) | _QWEN | {"num_experts": 60, "moe_intermediate_size": 1408},
    "qwen3_moe": _sizes(2048, 32, 4, 6144, 151_936) | _QWEN | {"num_experts": 128, "moe_intermediate_size": 768},
    "deepseek_v2": _sizes(4096, 32, None, 11_008, 102_400)
    | _LATENT
    | {"num_experts": 64, "moe_intermediate_size": 1407},
    "deepseek_v3": _sizes(7168, 128, 128, 18_432, 129_280)
    | _LATENT
    | {"num_experts": 256, "moe_intermediate_size": 2048},
    "gemma": _sizes(3072, 16, 16, 24_576, 256_000) | {"head_dim": 256},
    "gemma2": _sizes(2304, 8, 4, 9216, 256_000) | _GEMMA | {"attn_logit_softcapping": 50.0},
    "gemma3_text": _sizes(2304, 8, 4, 9216, 262_208) | _GEMMA,
    "gpt_oss": _sizes(2880, 64, 8, 2880, 201_088) | {"head_dim": 64, "sliding_window": 128, "num_experts": 128},
    "phi": _sizes(2048, 32, None, 8192, 51_200) | {"partial_rotary_factor": 0.5},
    "phi3": _sizes(3072, 32, None, 8192, 32_064),
    "gpt_neox": _sizes(6144, 64, None, 24_576, 50_432) | {"partial_rotary_factor": 0.25},
    "gpt2": {"hidden_size": 768, "num_attention_heads": 12, "vocab_size": 50_257},
    "gptj": {"hidden_size": 4096, "num_attention_heads": 16, "vocab_size": 50_400, "rotary_dim": 64},
}
"""transformers leaves these out when it saves a `text_config`, and older files lack the newer ones."""

TEXT_TYPES = {"gemma3": "gemma3_text"}
"""The type of a model's `text_config`, if that names none."""

FOURFOLD = ("gpt2", "gptj", "gpt_bigcode", "falcon")
"""These types have an intermediate size of four times the hidden size, unless they give one."""

WITHOUT_ROTARY = ("gpt2",)
INTERLEAVED = ("gptj", "glm", "glm4", "cohere", "cohere2", "llama4_text", "ernie4_5")
