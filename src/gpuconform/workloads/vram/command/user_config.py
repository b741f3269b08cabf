"""The model that a user names, made safe to hand to transformers. Importing this needs no torch."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuconform.core.outcomes import FatalError, escaped
from gpuconform.core.reading import read_json
from gpuconform.workloads.vram.job import BUILT_IN, built_in_config

FILE_NAME = "config.json"
MAX_FILE_BYTES, MAX_NESTING, MAX_MESSAGE_LENGTH = 2**24, 16, 500
MAX_LAYERS, MAX_EXPERTS, MAX_TOTAL_EXPERTS, MAX_SIZE = 256, 2**12, 2**16, 2**25

HUB_NAMES = {
    **{f"openai-community/{name}": name for name in BUILT_IN if name.startswith("gpt2")},
    **dict.fromkeys(("microsoft/phi-1_5", "microsoft/phi-1.5", "phi-1.5"), "phi-1_5"),
    "microsoft/phi-2": "phi-2",
    **dict.fromkeys(("meta-llama/llama-2-7b-hf", "meta-llama/llama-2-7b", "nousresearch/llama-2-7b-hf"), "llama-2-7b"),
    "mistralai/mistral-7b-v0.1": "mistral-7b",
}
CODE_FIELDS = re.compile(r"auto_map|custom_pipelines|.*_implementation.*|(.*_)?kernels?_config|use_kernels")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)", re.ASCII)
QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")
CHECKPOINTING_FIELD = "gradient_checkpointing"
IGNORED_FIELDS = re.compile(
    r"_.*|(torch_)?dtype|return_dict|torchscript|output_(attentions|hidden_states)|num_labels|id2label|label2id"
)
LAYER_COUNTS = re.compile(r"(n|num)_(hidden_)?(layers?|blocks)|(de|en)coder_layers|attention_types")
EXPERT_COUNTS = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts")
SIZES = re.compile(
    r"(hidden|vocab)_size|d_model|n_embe?d|n_heads?|num_attention_heads|n_layers?|num_(hidden_)?layers|n_positions"
)
OPTIONAL_SIZES = re.compile(r"intermediate_size|n_inner|head_dim|num_key_value_heads|max_position_embeddings")
UNLIMITED_FIELDS = re.compile(r".*(theta|base|seed|max_length|limit).*")


@dataclass(frozen=True)
class UserConfig:
    """A sanitized configuration. `origin` opens every message about it, and `notes` tell the user what was ignored.

    `quantization`, with the name of its field, and `checkpointing` have been taken out of the `settings`.
    """

    name: str
    origin: str
    settings: dict[str, Any]
    notes: tuple[str, ...] = ()
    quantization: tuple[str, Any] | None = None
    checkpointing: bool = False


def refusal(origin: str, reason: str) -> FatalError:
    """Makes an error of one short line, whatever the file holds."""
    line = " ".join(reason.split())
    return FatalError(escaped(f"{origin}: {line[:MAX_MESSAGE_LENGTH]}{'…' * (len(line) > MAX_MESSAGE_LENGTH)}"))


def read_config(model: str) -> UserConfig:
    """A built-in name comes before a folder of that name, which is then written ./name. The hub comes last."""
    if (name := HUB_NAMES.get(model.lower(), model.lower())) in BUILT_IN and not _is_checkout(model):
        return UserConfig(name, name, json.loads(built_in_config(name)))
    is_on_hub = HUB_ID.fullmatch(model) and not os.path.lexists(model)
    path = _located(_fetched(model) if is_on_hub else model)
    try:
        document = read_json(path)
    except FatalError as error:
        raise refusal(str(path), str(error).removeprefix(f"{path}: ")) from error
    if not isinstance(document, dict) or not isinstance(document.get("model_type"), str):
        raise refusal(str(path), f"field model_type is missing or no text, so this is not a model's {FILE_NAME}")
    notes: list[str] = []
    try:
        settings = _sanitized(document, (), notes)
    except ValueError as error:
        raise refusal(str(path), str(error)) from error
    name = path.absolute().parent.name if path.name == FILE_NAME else path.stem
    name, origin = (model, model) if is_on_hub else (escaped(name or model), str(path))
    levels = [one for one in (document, document.get("text_config")) if isinstance(one, dict)]
    quantization = next(
        ((field, one[field]) for one in levels for field in QUANTIZATION_FIELDS if one.get(field)), None
    )
    checkpointing = any(one.get(CHECKPOINTING_FIELD) is True for one in levels)
    return UserConfig(name, origin, settings, tuple(dict.fromkeys(notes)), quantization, checkpointing)


def _fetched(model: str) -> str:
    """Returns the path of a model's configuration in the hub's cache. Nothing else is downloaded."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(model, FILE_NAME)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        advice = f"a gated model needs `hf auth login`; or give its {FILE_NAME}"
        raise refusal(model, f"no such file, and the hub's {FILE_NAME} cannot be had ({cause}); {advice}") from error


def _is_checkout(model: str) -> bool:
    return "/" in model and Path(model, FILE_NAME).is_file()


def _located(model: str) -> Path:
    try:
        path = Path(model, FILE_NAME) if model and Path(model).is_dir() else Path(model)
        if not path.is_file():
            known = f"give a {FILE_NAME}, its folder, a hub id such as Qwen/Qwen3-8B, or one of {', '.join(BUILT_IN)}"
            raise refusal(str(path), f"{'not a regular file' if path.exists() else 'no such file or model'}; {known}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise refusal(str(path), f"larger than the limit of {MAX_FILE_BYTES // 2**20} MiB for a {FILE_NAME}")
    except OSError as error:
        raise refusal(model, f"cannot be read: {error.strerror}") from error
    return path


def _sanitized(value: Any, path: tuple[str, ...], notes: list[str], depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"field {path[0]} is nested deeper than the limit of {MAX_NESTING}")
    if isinstance(value, list):
        return [_sanitized(item, path, notes, depth + 1) for item in value]
    if not isinstance(value, dict):
        _require_within_limit(path, value)
        return value
    if path and list(value) == ["__float__"] and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
        # This is how transformers writes a float that JSON has no number for.
        return float(value["__float__"])
    kept = {}
    for name, item in value.items():
        if CODE_FIELDS.fullmatch(name):
            notes += [f"{escaped(name)} is ignored: only transformers' own code is used."] * bool(item)
        elif not IGNORED_FIELDS.fullmatch(name) and name not in (*QUANTIZATION_FIELDS, CHECKPOINTING_FIELD):
            kept[name] = _sanitized(item, (*path, name), notes, depth + 1)
    if path in ((), ("text_config",)):
        _require_valid_sizes(path, kept)
    return kept


def _require_within_limit(path: tuple[str, ...], value: object) -> None:
    """transformers makes a list or a module for each of some counts, before anything could check them."""
    name = path[-1]
    limit = MAX_LAYERS if LAYER_COUNTS.fullmatch(name) else MAX_EXPERTS if EXPERT_COUNTS.fullmatch(name) else MAX_SIZE
    if isinstance(value, int) and value > limit and not UNLIMITED_FIELDS.fullmatch(name):
        raise ValueError(f"field {' > '.join(path)} is past the limit of {limit:,}: {value:,}")


def _require_valid_sizes(path: tuple[str, ...], settings: dict[str, Any]) -> None:
    counts = {name: value for name, value in settings.items() if type(value) is int}
    for name, value in settings.items():
        needed = SIZES.fullmatch(name) or (OPTIONAL_SIZES.fullmatch(name) and not isinstance(value, list | None))
        if needed and counts.get(name, 0) < 1:
            field = " > ".join((*path, name))
            raise ValueError(f"field {field} must be an integer above 0, not {json.dumps(value)}")
    if counts.get("num_attention_heads", 0) % counts.get("num_key_value_heads", 1):
        raise ValueError("field num_attention_heads must be a multiple of num_key_value_heads")
    layers, experts = (
        max((count for name, count in counts.items() if kind.fullmatch(name)), default=1)
        for kind in (LAYER_COUNTS, EXPERT_COUNTS)
    )
    if layers * experts > MAX_TOTAL_EXPERTS:
        raise ValueError(f"{layers} layers of {experts:,} experts are past the limit of {MAX_TOTAL_EXPERTS:,} in all")
