"""The sizes of a language model that decide its operators' shapes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelShape:
    """`rotary` counts the features of a head that turn. `scaling` is that of the model's fp8 checkpoints."""

    id: str
    hidden: int
    heads: int
    key_heads: int
    head_size: int
    rotary: int
    intermediate: int
    vocabulary: int
    experts: int = 0
    expert_intermediate: int = 0
    window: int | None = None
    cap: float | None = None
    interleaved: bool = False
    scaling: str = "row"


MODELS = (
    ModelShape("qwen3-30b-a3b", 2048, 32, 4, 128, 128, 6144, 151_936, experts=128, expert_intermediate=768),
    ModelShape("llama-3-8b", 4096, 32, 8, 128, 128, 14_336, 128_256),
    ModelShape("mixtral-8x7b", 4096, 32, 8, 128, 128, 14_336, 32_000, 8, 14_336, scaling="tensor"),
    ModelShape("deepseek-v3", 7168, 128, 128, 192, 64, 18_432, 129_280, 256, 2048, interleaved=True, scaling="block"),
    ModelShape("gemma-2-2b", 2304, 8, 4, 256, 256, 9216, 256_000, window=4096, cap=50.0),
)
"""The standard level judges values on the first, which is the smallest."""
