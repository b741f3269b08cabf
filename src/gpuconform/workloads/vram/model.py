"""Builds a language model from its configuration, with random weights."""

from typing import Any

import torch


def build_model(
    settings: dict[str, Any], device: torch.device, attention: str = "eager", dtype: torch.dtype = torch.float32
) -> torch.nn.Module:
    """Uses only transformers' own classes, whatever code the settings name."""
    import transformers

    factory: Any = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(**settings)
    torch.manual_seed(0)
    with device:
        model: torch.nn.Module = factory.from_config(
            config, attn_implementation=attention, dtype=dtype, trust_remote_code=False
        )
    # Where a class's name does not give its loss, as GPT-2's, transformers takes this one too, but with a warning.
    vars(model)["loss_type"] = vars(model).get("loss_type") or "ForCausalLM"
    return model
