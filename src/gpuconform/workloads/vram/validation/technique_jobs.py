"""A job of each technique, on architectures that no rule of the prediction was read from."""

import json
from collections.abc import Iterator
from typing import Any

from gpuconform.device.discovery import Device
from gpuconform.workloads.vram.free_memory import has_bf16
from gpuconform.workloads.vram.job import Attention, Job, Lora, Optimizer, Precision, quantization_named

WITHOUT_BF16 = {Precision.BF16: Precision.FP16, Precision.MIXED_BF16: Precision.MIXED_FP16}


def sized(
    kind: str, hidden: int, heads: int, key_heads: int, inner: int, vocabulary: int, **more: Any
) -> dict[str, Any]:
    """Makes the configuration of a model of two layers."""
    widths = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary}
    counts = {"num_hidden_layers": 2, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    return {"model_type": kind, "pad_token_id": None} | widths | counts | more


_WINDOW = {"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "gemma3": sized("gemma3_text", 1152, 4, 1, 6912, 262_144, **_WINDOW),
    "deepseek": sized("deepseek_v3", 2048, 16, 16, 10_944, 102_400, q_lora_rank=None, first_k_dense_replace=2),
    "qwen2": sized("qwen2", 1536, 12, 2, 8960, 151_936, tie_word_embeddings=True),
    "granite": sized("granite", 2048, 32, 8, 8192, 49_152, tie_word_embeddings=True),
    "olmo": sized("olmo", 2048, 16, 16, 8192, 50_304),
}
"""These have the widths of Gemma 3 1B, DeepSeek-V2-Lite, Qwen2.5 1.5B, Granite 3 2B and OLMo 1B."""

SMALL = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 384, "sliding_window": 16}
SMALL |= {"num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 0}
SMALL_BATCH, SMALL_LENGTH = 2, 24

ROWS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("gemma3    bf16        none        2  2048", {"new_tokens": 3}),
    ("deepseek  bf16        none        2  1024", {"new_tokens": 3}),
    ("qwen2     fp16        none        2  1024", {"new_tokens": 3, "quantization": "awq"}),
    ("qwen2     bf16        none        2  1024", {"new_tokens": 3, "tensor_parallel": 2}),
    ("granite   bf16        sgd         1  1024", {"checkpointing": True}),
    ("olmo      mixed-bf16  adamw       1  1024", {"lora": Lora(16)}),
    ("granite   mixed-bf16  adamw-8bit  1  1024", {"lora": Lora(16), "quantization": "nf4", "checkpointing": True}),
    ("olmo      bf16        adamw       1   512", {"fsdp": 8}),
    ("olmo      bf16        sgd         1  1024", {"tensor_parallel": 4}),
)
"""The columns are model, precision, optimizer, batch and length. All fit a card of 8 GB."""


def technique_jobs(device: Device) -> Iterator[Job]:
    """The CPU gets small models, and no FSDP: its meter does not see a storage being resized."""
    for row, techniques in ROWS:
        name, precision, optimizer, batch, length = row.split()
        if device.is_gpu:
            chosen = Precision(precision) if has_bf16(device) else WITHOUT_BF16.get(Precision(precision), precision)
            yield job_with(f"{name}-cut", MODELS[name], f"{chosen} {optimizer} {batch} {length}", **techniques)
        elif "fsdp" not in techniques:
            key_heads = 2 if MODELS[name]["num_key_value_heads"] < MODELS[name]["num_attention_heads"] else 4
            small = MODELS[name] | SMALL | {"num_key_value_heads": key_heads}
            if "layer_types" not in small:
                del small["sliding_window"]
            yield job_with(
                f"{name}-small", small, f"{precision} {optimizer} {SMALL_BATCH} {SMALL_LENGTH}", **techniques
            )


def job_with(name: str, settings: dict[str, Any], row: str, attention: str = "sdpa", **techniques: Any) -> Job:
    """`row` has the precision, optimizer, batch and length. A quantization is given by its name."""
    precision, optimizer, batch, length = row.split()
    if "quantization" in techniques:
        techniques["quantization"] = quantization_named(techniques["quantization"], Precision(precision))
    how = Precision(precision), Optimizer(optimizer), Attention(attention)
    return Job(name, json.dumps(settings, sort_keys=True), int(batch), int(length), *how, **techniques)
