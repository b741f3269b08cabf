"""What is run on a model, for a prediction and a measurement alike. Importing this needs no torch."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

CONFIGS = Path(__file__).with_name("configs")
BUILT_IN = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "phi-1_5", "phi-2", "llama-2-7b", "mistral-7b")
MAX_BATCH, MAX_LENGTH, MAX_TOKENS = 2**16, 2**20, 2**22
CUT_LAYERS, CUT_WIDTH = 2, 1024
WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")

_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
_W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 128}}
_COMPRESSED = {"format": "pack-quantized", "config_groups": {"group_0": _W4A16}, "ignore": ["lm_head"]}
QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "awq": {"quant_method": "awq"},
    "gptq": {"quant_method": "gptq", "bits": 4},
    "w4a16": {"quant_method": "compressed-tensors", **_COMPRESSED},
    "nf4": {"quant_method": "bitsandbytes", **_NF4},
    "int8": {"quant_method": "bitsandbytes", "load_in_8bit": True},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
}
"""The `quantization_config` that each value of `--quantization` stands for."""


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
    ADAMW_8BIT = "adamw-8bit"


class Attention(StrEnum):
    EAGER = "eager"
    SDPA = "sdpa"


@dataclass(frozen=True)
class Lora:
    """With no `targets`, every linear layer but the head has an adapter."""

    rank: int
    targets: tuple[str, ...] = ()


@dataclass(frozen=True)
class Job:
    """A model with one way of running it. `config` and `quantization` are JSON text, so that a job is hashable.

    Inference with no `new_tokens` is one pass over the prompt. A baseline holds a hash of the repr, so the fields that
    have defaults are left out of that, and are in the id.
    """

    model: str
    config: str
    batch: int
    length: int
    precision: Precision
    optimizer: Optimizer
    attention: Attention
    new_tokens: int = field(default=0, repr=False)
    quantization: str = field(default="", repr=False)
    lora: Lora | None = field(default=None, repr=False)
    checkpointing: bool = field(default=False, repr=False)
    fsdp: int = field(default=1, repr=False)
    tensor_parallel: int = field(default=1, repr=False)

    @property
    def id(self) -> str:
        purpose = self.optimizer if self.trains else "inference"
        plain = f"{self.model}-{self.precision}-{purpose}-{self.attention}-{self.batch}x{self.length}"
        return "-".join((plain, *self.techniques))

    @property
    def techniques(self) -> list[str]:
        """Names what the job does beyond plain training or one pass."""
        from gpuconform.workloads.vram.techniques.formats import format_of

        words = (
            self.new_tokens and f"generate{self.new_tokens}",
            self.quantization and format_of(json.loads(self.quantization)).label,
            self.lora and f"lora{self.lora.rank}",
            self.checkpointing and "checkpointing",
            self.fsdp > 1 and f"fsdp{self.fsdp}",
            self.tensor_parallel > 1 and f"tp{self.tensor_parallel}",
        )
        return [str(word) for word in words if word]

    @property
    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self.config))

    @property
    def trains(self) -> bool:
        return self.optimizer is not Optimizer.NONE


def built_in_config(name: str, **changes: object) -> str:
    return json.dumps(json.loads((CONFIGS / f"{name}.json").read_text()) | changes, sort_keys=True)


def quantization_named(name: str, precision: Precision) -> str:
    """bitsandbytes is told to compute in the job's precision, since its own default is fp32."""
    dtype = "float32" if precision is Precision.FP32 else "bfloat16" if "bf16" in precision else "float16"
    return json.dumps(QUANTIZATIONS[name] | ({"bnb_4bit_compute_dtype": dtype} if name == "nf4" else {}))


def cut_config(name: str) -> str:
    """Cuts a built-in model to few layers and heads, for small cards. The head size, which picks the kernel, stays."""
    settings = json.loads(built_in_config(name))
    if "n_layer" in settings:
        head_size = settings["n_embd"] // settings["n_head"]
        heads = settings["n_head"] // 2
        return built_in_config(name, n_layer=CUT_LAYERS, n_head=heads, n_embd=heads * head_size)
    divisor = settings["hidden_size"] // CUT_WIDTH
    narrower = {width: settings[width] // divisor for width in WIDTHS if width in settings}
    return built_in_config(name, num_hidden_layers=CUT_LAYERS, **narrower)
