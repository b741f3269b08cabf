"""Reads a model's shape from its config.json. Only JSON is read, so no code that the file names is run."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from gpuconform.core.outcomes import BadFile, quoted
from gpuconform.core.reading import read_json, require_regular_file
from gpuconform.workloads.language import families
from gpuconform.workloads.language.models import ModelShape

Fields = TypeVar("Fields", bound=BaseModel)

FILE_NAME, TEXT = "config.json", "text_config"
ID_PREFIX = "model."
MAX_NAME_LENGTH = 48
MAX_HIDDEN, MAX_INTERMEDIATE, MAX_VOCABULARY = 2**15, 2**18, 2**20
MAX_HEADS, MAX_HEAD_SIZE, MAX_EXPERTS, MAX_WINDOW = 256, 512, 2**16, 2**30
FP8_BLOCK = [128, 128]


@dataclass(frozen=True)
class UserModel:
    """The model of one `--model`. `remarks` say what was assumed in reading it."""

    path: Path
    shape: ModelShape
    remarks: tuple[str, ...]


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_not_a_bool)]
Number = Annotated[float, BeforeValidator(_not_a_bool), Field(allow_inf_nan=False)]


def _within(low: int, high: int, *names: str) -> Any:
    return Field(None, ge=low, le=high, validation_alias=AliasChoices(*names) if names else None)


class _Rope(BaseModel):
    partial_rotary_factor: Number | None = _within(0, 1)


class _Text(BaseModel):
    model_type: str | None = None
    hidden_size: Whole | None = _within(1, MAX_HIDDEN, "hidden_size", "n_embd", "d_model")
    num_attention_heads: Whole | None = _within(1, MAX_HEADS, "num_attention_heads", "n_head", "n_heads")
    num_key_value_heads: Whole | None = _within(1, MAX_HEADS, "num_key_value_heads", "num_kv_heads", "n_head_kv")
    multi_query: bool | None = None
    new_decoder_architecture: bool | None = None
    head_dim: Whole | None = _within(1, MAX_HEAD_SIZE)
    qk_nope_head_dim: Whole | None = _within(0, MAX_HEAD_SIZE)
    qk_rope_head_dim: Whole | None = _within(0, MAX_HEAD_SIZE)
    v_head_dim: Whole | None = _within(1, MAX_HEAD_SIZE)
    intermediate_size: Whole | None = _within(
        1, MAX_INTERMEDIATE, "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"
    )
    vocab_size: Whole | None = _within(2, MAX_VOCABULARY)
    num_experts: Whole | None = _within(0, MAX_EXPERTS, "num_experts", "num_local_experts", "n_routed_experts")
    moe_intermediate_size: Whole | None = _within(1, MAX_INTERMEDIATE)
    sliding_window: Whole | None = _within(0, MAX_WINDOW)
    use_sliding_window: bool | None = None
    max_window_layers: Whole | None = None
    num_hidden_layers: Whole | None = None
    layer_types: list[str] | None = None
    attn_logit_softcapping: Number | None = Field(None, ge=0)
    rotary_dim: Whole | None = _within(0, MAX_HEAD_SIZE)
    partial_rotary_factor: Number | None = _within(0, 1, "partial_rotary_factor", "rotary_pct", "rope_pct")
    rope_parameters: _Rope | None = None
    rope_theta: Number | None = None
    rope_interleave: bool | None = None


class _Weights(BaseModel):
    type: str | None = None
    num_bits: Whole | None = None
    strategy: str | None = None
    block_structure: list[Whole] | None = None


class _Group(BaseModel):
    weights: _Weights | None = None


class _Quantization(BaseModel):
    quant_method: str | None = None
    weight_block_size: list[Whole] | None = None
    config_groups: dict[str, _Group] | None = None


class _Outer(BaseModel):
    model_type: str | None = None
    text_config: dict[str, Any] | None = None
    quantization_config: _Quantization | None = None


def read_models(paths: Sequence[Path]) -> list[UserModel]:
    """Read each file or folder. Those of one name and one shape count once."""
    return list({model.shape.id: model for model in map(read_model, paths)}.values())


def read_model(given: Path) -> UserModel:
    path = given / FILE_NAME if given.is_dir() else given
    if not path.exists():
        raise BadFile(path, "no such file; of a model on a hub, download its config.json first")
    if path.suffix in (".safetensors", ".gguf", ".bin"):
        raise BadFile(path, f"holds weights, but --model takes a {FILE_NAME} or its folder")
    if not isinstance(document := read_json(require_regular_file(path)), dict):
        raise BadFile(path, "the file must hold a JSON object")
    outer = _validated(path, "", document, _Outer)
    within = "" if outer.text_config is None else f"{TEXT} > "
    text = _validated(path, within, document if outer.text_config is None else outer.text_config, _Text)
    if text.rope_parameters and text.rope_parameters.partial_rotary_factor is not None:
        text.partial_rotary_factor = text.rope_parameters.partial_rotary_factor
    text.model_type = text.model_type or families.TEXT_TYPES.get(outer.model_type or "")
    defaults = families.DEFAULTS.get(text.model_type or "", {})
    absent = {
        name: value for name, value in defaults.items() if name not in text.model_fields_set and value is not None
    }
    text = text.model_copy(update=absent)
    try:
        shape = _shape(text)
    except ValueError as error:
        raise BadFile(path, f"field {within}{error}") from error
    scaling, about_scaling = _scaling(outer.quantization_config or _Quantization())
    shape = replace(shape, scaling=scaling)
    remarks = [about_scaling]
    if absent:
        remarks.append(f"defaults of {text.model_type}: {', '.join(f'{k} {v}' for k, v in absent.items())}")
    if not defaults:
        remarks.append(f"model_type {quoted(text.model_type)} has no known defaults, so only the file's fields count")
    if text.v_head_dim not in (None, shape.head_size):
        remarks.append(f"values are judged at the keys' size of {shape.head_size}, not at {text.v_head_dim}")
    return UserModel(given, replace(shape, id=_id(path, shape)), tuple(filter(None, remarks)))


def _shape(text: _Text) -> ModelShape:
    """Raise ValueError, with a message that begins with a field's name, if the fields give no shape."""
    hidden, heads, vocabulary = (_required(text, name) for name in ("hidden_size", "num_attention_heads", "vocab_size"))
    fourfold = text.model_type in families.FOURFOLD and not text.intermediate_size
    intermediate = 4 * hidden if fourfold else _required(text, "intermediate_size")
    one_key_head = text.multi_query and not text.new_decoder_architecture
    key_heads = 1 if one_key_head else text.num_key_value_heads or heads
    if heads % key_heads:
        raise ValueError(f"num_key_value_heads is {key_heads}, which does not divide the {heads} attention heads")
    head_size, experts = _head_size(text, hidden, heads), text.num_experts or 0
    return ModelShape(
        "",
        hidden,
        heads,
        key_heads,
        head_size,
        _rotary(text, head_size),
        intermediate,
        vocabulary,
        experts,
        (text.moe_intermediate_size or intermediate) if experts else 0,
        _window(text),
        text.attn_logit_softcapping or None,
        interleaved=_is_interleaved(text),
    )


def _required(text: _Text, name: str) -> int:
    value: int | None = getattr(text, name)
    if value is None:
        raise ValueError(f"{name} is missing or null, so this is no config of a language model that can be read")
    return value


def _head_size(text: _Text, hidden: int, heads: int) -> int:
    """With latent attention, a key has a part that turns and a part that does not."""
    if text.qk_nope_head_dim:
        name, size = "qk_nope_head_dim", text.qk_nope_head_dim + _required(text, "qk_rope_head_dim")
    elif text.head_dim:
        name, size = "head_dim", text.head_dim
    elif hidden % heads:
        raise ValueError(f"head_dim is missing, and {heads} heads do not divide the hidden size of {hidden}")
    else:
        name, size = "num_attention_heads", hidden // heads
    if size > MAX_HEAD_SIZE:
        raise ValueError(f"{name} gives heads of size {size}; the limit is {MAX_HEAD_SIZE}")
    return size


def _rotary(text: _Text, head_size: int) -> int:
    known = text.model_type in families.DEFAULTS and text.model_type not in families.WITHOUT_ROTARY
    if text.qk_nope_head_dim:
        name, rotary = "qk_rope_head_dim", text.qk_rope_head_dim or 0
    elif text.rotary_dim is not None:
        name, rotary = "rotary_dim", text.rotary_dim
    elif text.partial_rotary_factor is not None:
        name, rotary = "partial_rotary_factor", int(head_size * text.partial_rotary_factor)
    else:
        name, rotary = "head_dim", head_size if known or text.rope_theta or text.rope_parameters else 0
    if rotary % 2 or rotary > head_size:
        raise ValueError(f"{name} turns {rotary} of a head's {head_size} features, but they turn in pairs, in one head")
    return rotary


def _is_interleaved(text: _Text) -> bool:
    if text.rope_interleave is None:
        return bool(text.qk_nope_head_dim) or text.model_type in families.INTERLEAVED
    return text.rope_interleave


def _window(text: _Text) -> int | None:
    """Return the window if any layer has one. Qwen's dense models give it to the layers from `max_window_layers` on."""
    if text.layer_types is not None:
        used = "sliding_attention" in text.layer_types
    else:
        late = text.model_type in ("qwen2", "qwen3")
        used = not late or (text.max_window_layers or 0) < (text.num_hidden_layers or 0)
    return (text.sliding_window or None) if used and text.use_sliding_window is not False else None


def _scaling(quantization: _Quantization) -> tuple[str, str | None]:
    """Return the scaling of the fp8 weights, and a remark if `scaled_gemm` lacks it. Other models get one a row."""
    groups = (group.weights for group in (quantization.config_groups or {}).values())
    if weights := next((one for one in groups if one and (one.type, one.num_bits) == ("float", 8)), None):
        block, by_tensor = weights.block_structure, weights.strategy == "tensor"
    else:
        block, by_tensor = quantization.weight_block_size, (quantization.quant_method or "").lower() == "fp8"
    if block and block != FP8_BLOCK:
        return "row", f"scaled_gemm has no blocks of {quoted(block)}, so it is judged with a scale for each row"
    return "block" if block else "tensor" if by_tensor else "row", None


def _id(path: Path, shape: ModelShape) -> str:
    """The id is part of a baseline's key, so it depends on neither the other models nor the way to the folder."""
    folder = Path(os.path.normpath(path.absolute().parent))
    if path.name != FILE_NAME:
        name = path.stem
    elif folder.parent.name == "snapshots":
        name = folder.parents[1].name.rpartition("--")[2]
    else:
        name = folder.name
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:MAX_NAME_LENGTH]
    return f"{ID_PREFIX}{plain}+{hashlib.sha256(repr(astuple(shape)).encode()).hexdigest()[:8]}"


def _validated(path: Path, within: str, fields: dict[str, Any], schema: type[Fields]) -> Fields:
    try:
        return schema.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        need = first["msg"].removeprefix("Value error, ").replace("Input", "it").partition(" or instance of")[0]
        name = within + " > ".join(map(str, first["loc"]))
        raise BadFile(path, f"field {name} is {quoted(first['input'])}: {need}") from error
