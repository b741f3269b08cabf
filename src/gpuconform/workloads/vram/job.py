"""What is run on a model, for a prediction and a measurement alike. Importing this needs no torch."""

import json
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

CONFIGS = Path(__file__).with_name("configs")
BUILT_IN = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "phi-1_5", "phi-2", "llama-2-7b", "mistral-7b")
CUT_LAYERS, CUT_WIDTH = 2, 1024
WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


class Precision(StrEnum):
    """The mixed ones keep fp32 weights and compute under autocast, fp16 with a gradient scaler."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    MIXED_FP16 = "mixed-fp16"
    MIXED_BF16 = "mixed-bf16"

    @property
    def mixed(self) -> bool:
        return self in (Precision.MIXED_FP16, Precision.MIXED_BF16)


class Optimizer(StrEnum):
    """A job with the optimizer NONE is inference."""

    NONE = "none"
    SGD = "sgd"
    MOMENTUM = "momentum"
    ADAMW = "adamw"


class Attention(StrEnum):
    EAGER = "eager"
    SDPA = "sdpa"


@dataclass(frozen=True)
class Job:
    """A model with one way of running it. `config` is JSON text, so that a job is hashable."""

    model: str
    config: str
    batch: int
    length: int
    precision: Precision
    optimizer: Optimizer
    attention: Attention

    @property
    def id(self) -> str:
        purpose = self.optimizer if self.trains else "inference"
        return f"{self.model}-{self.precision}-{purpose}-{self.attention}-{self.batch}x{self.length}"

    @property
    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self.config))

    @property
    def trains(self) -> bool:
        return self.optimizer is not Optimizer.NONE


def built_in_config(name: str, **changes: object) -> str:
    return json.dumps(json.loads((CONFIGS / f"{name}.json").read_text()) | changes, sort_keys=True)


def cut_config(name: str) -> str:
    """Cuts a built-in model to few layers and heads, for small cards. The head size, which picks the kernel, stays."""
    settings = json.loads(built_in_config(name))
    if "n_layer" in settings:
        head_size = settings["n_embd"] // settings["n_head"]
        heads = settings["n_head"] // 2
        return built_in_config(name, n_layer=CUT_LAYERS, n_head=heads, n_embd=heads * head_size)
    divisor = settings["hidden_size"] // CUT_WIDTH
    narrower = {field: settings[field] // divisor for field in WIDTHS if field in settings}
    return built_in_config(name, num_hidden_layers=CUT_LAYERS, **narrower)
