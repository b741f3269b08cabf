"""Finds the causal language model in a user's configuration, and keeps transformers offline and within a time limit."""

import copy
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

from gpuconform.core.outcomes import FatalError
from gpuconform.workloads.vram.command.user_config import UserConfig, refusal
from gpuconform.workloads.vram.job import Attention, Job

MAX_PARAMETERS = 10**13
MAX_CPU_S, MAX_SEARCH_CPU_S = 300, 60
OFFLINE_VARIABLES = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "TRANSFORMERS_VERBOSITY": "critical"}
"""Without these, some of transformers' own classes fetch kernels or another model's configuration when built."""

GENERATIVE_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
POSITION_TABLE = re.compile(r"(^|\.)(wpe|\w*position\w*|pos_e\w+)(\.|$)")


@dataclass(frozen=True)
class ModelFacts:
    """`positions` is the longest context that the model was made for. Only a table of them makes it a hard limit."""

    parameters: int
    positions: int | None
    has_position_table: bool
    has_experts: bool


class CpuTimeExceeded(BaseException):
    """The time limit has passed. This is no Exception, which transformers would catch and ignore in places."""


@contextmanager
def offline_and_quiet() -> Iterator[None]:
    """Keeps transformers off the hub and silent, in child processes too. Enter it before transformers is imported."""
    modules: dict[str, Any] = sys.modules
    # Whatever the variables say, importing some models loads kernels from the hub's cache if this package is there.
    modules.setdefault("kernels", None)
    try:
        # The hub's client has read the variable already if it fetched the configuration.
        offline = patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with offline, patch.dict(os.environ, OFFLINE_VARIABLES), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if modules["kernels"] is None:
            del modules["kernels"]


@contextmanager
def time_limit(cpu_s: float) -> Iterator[None]:
    """Raises CpuTimeExceeded after `cpu_s`. No configuration shows that a model loops over its tokens in Python."""

    def expire(*_: object) -> None:
        raise CpuTimeExceeded

    before = signal.signal(signal.SIGVTALRM, expire)
    # It repeats, since an exception is lost if it strikes in a finalizer.
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_s, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@contextmanager
def errors_blamed_on(config: UserConfig) -> Iterator[None]:
    """Blames any error on the configuration: transformers checks few fields, so a bad one may raise anything."""
    from gpuconform.workloads.vram.prediction.shape_only import Unpredictable
    from gpuconform.workloads.vram.techniques.layers import UnsupportedJob

    try:
        with time_limit(MAX_CPU_S):
            yield
    except FatalError:
        raise
    except CpuTimeExceeded:
        reason = f"predicting it takes more than the limit of {MAX_CPU_S} s of CPU time; try a shorter --length"
        raise refusal(config.origin, reason) from None
    except UnsupportedJob as error:
        raise refusal(config.origin, str(error)) from error
    except Unpredictable as error:
        raise refusal(config.origin, f"cannot be predicted: {error}") from error
    except Exception as error:
        raise refusal(config.origin, _reason(config, error)) from error


def causal_config(config: UserConfig) -> UserConfig:
    """Returns the configuration itself, or that of a multimodal model's language model. Other models are refused."""
    import transformers
    from transformers.models.auto import modeling_auto

    causal, kind = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, config.settings["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        unknown = f"transformers {transformers.__version__} has no architecture {kind!r}"
        raise refusal(config.origin, f"field model_type: {unknown}, and a model's own code is never run")
    parsed: Any = transformers.AutoConfig.for_model(**copy.deepcopy(config.settings))
    text, inner = config.settings.get("text_config"), getattr(parsed, "text_config", None)
    if isinstance(text, dict) and getattr(inner, "model_type", None) in causal:
        shared = {name: value for name, value in config.settings.items() if name == "tie_word_embeddings"}
        settings = shared | text | {"model_type": parsed.text_config.model_type}
        note = "Only the language model in text_config is counted, without the encoders of images or sound."
        return replace(config, settings=settings, notes=(*config.notes, note))
    named = [str(name) for name in parsed.architectures or ()]
    if kind not in causal:
        raise refusal(config.origin, f"field model_type: transformers has no causal language model of type {kind!r}")
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(parsed, "is_decoder", False)
    if is_encoder or parsed.is_encoder_decoder:
        what = "an encoder and a decoder" if parsed.is_encoder_decoder else "an encoder"
        raise refusal(config.origin, f"this {kind} is {what}, not a causal language model")
    if named and not any(name == causal[kind] or name.endswith(GENERATIVE_SUFFIXES) for name in named):
        advice = f"remove the field to predict {causal[kind]}"
        raise refusal(config.origin, f"field architectures: {named[0]} is not a causal language model; {advice}")
    return config


def attention_of(config: UserConfig, chosen: str | None) -> Attention:
    """The default is SDPA where the architecture has it, which is transformers' own choice."""
    import transformers

    classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    has_sdpa = classes[transformers.CONFIG_MAPPING[config.settings["model_type"]]]._supports_sdpa
    if chosen == Attention.SDPA and not has_sdpa:
        raise refusal(config.origin, "transformers has no SDPA for this architecture; pass --attention=eager")
    return Attention(chosen or (Attention.SDPA if has_sdpa else Attention.EAGER))


def facts_of(config: UserConfig, job: Job) -> ModelFacts:
    import torch

    from gpuconform.workloads.vram.model import build_model

    model: Any = build_model(job.settings, torch.device("meta"), job.attention.value)
    if (count := sum(parameter.numel() for parameter in model.parameters())) > MAX_PARAMETERS:
        raise refusal(config.origin, f"{count:,} parameters are past the limit of {MAX_PARAMETERS:,}")
    tensors = (*model.named_parameters(), *model.named_buffers())
    has_table = any(POSITION_TABLE.search(name) and tensor.dim() == 2 for name, tensor in tensors)
    positions = getattr(model.config, "max_position_embeddings", None)
    positions = positions if isinstance(positions, int) and positions > 0 else None
    has_experts = any("expert" in name and tensor.dim() == 3 for name, tensor in tensors)
    return ModelFacts(int(count), positions, has_table, has_experts)


def within_positions(config: UserConfig, job: Job, facts: ModelFacts, may_stop_early: bool) -> Job:
    """Shape-only tensors would let a position overrun its table. The last new token takes no position."""
    if not facts.has_position_table or not facts.positions:
        return job
    table, room = f"the model's {facts.positions:,} position embeddings", facts.positions - job.length + 1
    if job.length > facts.positions:
        raise refusal(config.origin, f"--length={job.length} is past {table}")
    if job.new_tokens > room and not may_stop_early:
        raise refusal(config.origin, f"--length={job.length} and --new-tokens={job.new_tokens} are past {table}")
    return replace(job, new_tokens=min(job.new_tokens, room))


def _reason(config: UserConfig, error: Exception) -> str:
    if isinstance(error, KeyError) and error.args and (field := _field_with(config.settings, error.args[0])):
        return f"field {field}: transformers knows no {error}"
    return f"transformers cannot run this configuration: {type(error).__name__}: {error}"


def _field_with(settings: dict[str, Any], value: object) -> str | None:
    for name, item in settings.items():
        if item == value:
            return name
        if isinstance(item, dict) and (inner := _field_with(item, value)):
            return f"{name} > {inner}"
    return None
