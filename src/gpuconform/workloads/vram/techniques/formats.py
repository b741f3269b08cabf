"""The bytes that each kind of `quantization_config` stores for a matrix. Importing this needs no torch."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AliasChoices, BaseModel, Field

WORD_BITS, WORD_BYTES, FP32_BYTES, HALF_BYTES = 32, 4, 4, 2
MX_GROUP = 32
BNB_BLOCK, BNB_SCALE_BLOCK = 64, 256

Positive = Annotated[int, Field(gt=0)]
GroupSize = Positive | Literal[-1]
Stored = dict[str, int]
"""The bytes of each tensor that stands for one matrix."""


class Part(Enum):
    LINEAR = auto()
    HEAD = auto()
    EXPERT = auto()


@dataclass(frozen=True)
class Matrix:
    """A weight of `rows` outputs and `columns` inputs. `names` are all that a checkpoint may call its module."""

    names: tuple[str, ...]
    part: Part
    rows: int
    columns: int
    value_bytes: int

    @property
    def elements(self) -> int:
        return self.rows * self.columns

    def groups(self, size: int | None) -> int:
        return _ceil(self.columns, size) if size and size > 0 else 1

    def is_among(self, listed: Iterable[str] | None) -> bool:
        """Whether an entry, in which a star stands for anything, is a run of whole parts of one of the names."""
        return any(_listing(tuple(listed or ())).search(name) for name in self.names)

    def matches(self, pattern: str) -> bool:
        return any(re.match(pattern, name) for name in self.names)


class Format(BaseModel):
    @property
    def label(self) -> str:
        raise NotImplementedError

    def stored(self, matrix: Matrix) -> Stored | None:
        """Returns None for a matrix that stays unquantized."""
        raise NotImplementedError


class Awq(Format):
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Literal["gemm", "GEMM"] = "gemm"
    modules_to_not_convert: list[str] | None = None

    @property
    def label(self) -> str:
        return "awq"

    def stored(self, matrix: Matrix) -> Stored | None:
        if matrix.part is Part.HEAD or matrix.is_among(self.modules_to_not_convert):
            return None
        row_bytes, groups = _packed_bytes(matrix.rows, self.bits), matrix.groups(self.group_size)
        scales = groups * matrix.rows * HALF_BYTES
        return {"qweight": matrix.columns * row_bytes, "qzeros": groups * row_bytes, "scales": scales}


class GptqSizes(BaseModel):
    bits: Literal[2, 3, 4, 8] | None = None
    group_size: GroupSize | None = None


class Gptq(Format):
    bits: Literal[2, 3, 4, 8]
    group_size: GroupSize = 128
    lm_head: bool = False
    modules_in_block_to_quantize: list[list[str]] | None = None
    dynamic: dict[str, GptqSizes] | None = None

    @property
    def label(self) -> str:
        return f"gptq{self.bits}"

    def stored(self, matrix: Matrix) -> Stored | None:
        chosen = [name for names in self.modules_in_block_to_quantize or () for name in names]
        if not (self.lm_head if matrix.part is Part.HEAD else not chosen or matrix.is_among(chosen)):
            return None
        rules = self.dynamic or {}
        rule = next((rule for rule in rules if matrix.matches(re.sub("^[+-]:", "", rule))), "")
        if rule.startswith("-:"):
            return None
        own = rules.get(rule, GptqSizes())
        bits, groups = own.bits or self.bits, matrix.groups(own.group_size or self.group_size)
        return {
            "qweight": _packed_bytes(matrix.columns, bits) * matrix.rows,
            "qzeros": groups * _packed_bytes(matrix.rows, bits),
            "scales": groups * matrix.rows * HALF_BYTES,
            "g_idx": matrix.columns * WORD_BYTES,
        }


class BitsAndBytes(Format):
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_use_double_quant: bool = False
    bnb_4bit_compute_dtype: Literal["float16", "bfloat16", "float32"] | None = "float32"
    llm_int8_has_fp16_weight: Literal[False] = False
    llm_int8_skip_modules: list[str] | None = None

    @pydantic.model_validator(mode="after")
    def _has_one_width(self) -> "BitsAndBytes":
        if self.load_in_4bit == self.load_in_8bit:
            raise ValueError("exactly one of load_in_4bit and load_in_8bit must be true")
        return self

    @property
    def label(self) -> str:
        return "bnb4" if self.load_in_4bit else "bnb8"

    def stored(self, matrix: Matrix) -> Stored | None:
        """bitsandbytes replaces linear layers alone, and transformers keeps experts in another kind of module."""
        skipped = self.llm_int8_skip_modules
        if matrix.part is Part.EXPERT or (matrix.part is Part.HEAD if skipped is None else matrix.is_among(skipped)):
            return None
        if self.load_in_8bit:
            return {"codes": matrix.elements, "scales": matrix.rows * FP32_BYTES}
        blocks, codes = _ceil(matrix.elements, BNB_BLOCK), _ceil(matrix.elements, 2)
        if not self.bnb_4bit_use_double_quant:
            return {"codes": codes, "absmax": blocks * FP32_BYTES, "quant_map": 2**4 * FP32_BYTES}
        return {
            "codes": codes,
            "absmax": blocks,
            "quant_map": 2**4 * FP32_BYTES,
            "nested_absmax": _ceil(blocks, BNB_SCALE_BLOCK) * FP32_BYTES,
            "nested_quant_map": 2**8 * FP32_BYTES,
            "nested_offset": FP32_BYTES,
        }


class Fp8(Format):
    """With no `weight_block_size`, a matrix has one scale, or under fbgemm_fp8 one for each row."""

    quant_method: str
    weight_block_size: tuple[Positive, Positive] | None = None
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None

    @property
    def label(self) -> str:
        return "fp8"

    def stored(self, matrix: Matrix) -> Stored | None:
        if matrix.part is Part.HEAD or any(map(matrix.is_among, (self.modules_to_not_convert, self.ignored_layers))):
            return None
        whole = 1 if self.quant_method == "fbgemm_fp8" else matrix.rows, matrix.columns
        rows, columns = self.weight_block_size or whole
        stored = {"codes": matrix.elements, "scales": _ceil(matrix.rows, rows) * matrix.groups(columns) * FP32_BYTES}
        return stored | ({"input_scale": FP32_BYTES} if self.activation_scheme == "static" else {})


class Mxfp4(Format):
    modules_to_not_convert: list[str] | None = None

    @property
    def label(self) -> str:
        return "mxfp4"

    def stored(self, matrix: Matrix) -> Stored | None:
        if matrix.part is not Part.EXPERT or matrix.is_among(self.modules_to_not_convert):
            return None
        groups = matrix.rows * matrix.groups(MX_GROUP)
        return {"blocks": groups * MX_GROUP // 2, "scales": groups}


class Encoding(BaseModel):
    """How compressed-tensors encodes a layer's weights or its inputs."""

    num_bits: Annotated[int, Field(ge=1, le=8)] = 8
    type: Literal["int", "float"] = "int"
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block", "token"] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[Positive, Positive] | None = None
    symmetric: bool = True
    dynamic: bool | Literal["local"] = False
    actorder: bool | str | None = None

    def scale_shape(self, matrix: Matrix) -> tuple[int, int]:
        if self.block_structure:
            return _ceil(matrix.rows, self.block_structure[0]), matrix.groups(self.block_structure[1])
        per_tensor = self.strategy == "tensor" or not (self.strategy or self.group_size)
        return (1, 1) if per_tensor else (matrix.rows, matrix.groups(self.group_size))


class Scheme(BaseModel):
    targets: list[str]
    weights: Encoding | None = None
    input_activations: Encoding | None = None
    format: str | None = None


class Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(Format):
    config_groups: dict[str, Scheme]
    format: str
    ignore: list[str] | None = None
    sparsity_config: Sparsity | None = None

    @property
    def label(self) -> str:
        return "compressed-tensors"

    def stored(self, matrix: Matrix) -> Stored | None:
        schemes = self.config_groups.values()
        named = [one for one in schemes if _is_named(matrix, one.targets)]
        scheme = next(iter(named or [one for one in schemes if "Linear" in one.targets]), None)
        if not scheme or not (weights := scheme.weights) or _is_named(matrix, self.ignore or ()):
            return None
        if (layout := scheme.format or self.format) == "dense":
            return None
        rows, groups = weights.scale_shape(matrix)
        # NVFP4 and the MX formats have scales of one byte.
        is_narrow = weights.strategy == "tensor_group" or layout.startswith("mx")
        stored = {"codes": matrix.elements, "scales": rows * groups * (1 if is_narrow else matrix.value_bytes)}
        zeros = rows * groups
        if layout == "pack-quantized":
            stored |= {"codes": matrix.rows * _packed_bytes(matrix.columns, weights.num_bits), "shape": 16}
            zeros = _packed_bytes(rows, weights.num_bits) * groups if rows > 1 else 1
        elif is_narrow or layout.startswith("marlin"):
            stored["codes"] = _ceil(matrix.elements * weights.num_bits, 8)
        stored["zeros"] = 0 if weights.symmetric else zeros
        stored["g_idx"] = matrix.columns * WORD_BYTES * (weights.actorder in (True, "group", "dynamic"))
        stored["global_scale"] = FP32_BYTES * (weights.strategy == "tensor_group")
        if (inputs := scheme.input_activations) and inputs.dynamic is not True:
            stored["input_scale"] = FP32_BYTES if inputs.dynamic else matrix.value_bytes
            stored["input_zero"] = int(not inputs.symmetric)
        return {name: size for name, size in stored.items() if size}


FORMATS: dict[str, type[Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp4": Mxfp4,
}


def format_of(config: Any) -> Format:
    """Raises ValueError, with the field, for a configuration that is wrong or whose bytes are not known."""
    if not isinstance(config, dict):
        raise ValueError("must be an object")
    # The first versions of bitsandbytes' configuration name no method.
    method = config.get("quant_method", "bitsandbytes" if "load_in_8bit" in config else None)
    if not isinstance(method, str) or method.lower() not in FORMATS:
        raise ValueError(f"quant_method is {method!r}, and only {', '.join(FORMATS)} can be counted")
    try:
        return FORMATS[method.lower()].model_validate(config)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(" > ".join((*map(str, first["loc"]), first["msg"]))) from None


def _is_named(matrix: Matrix, targets: Iterable[str]) -> bool:
    return any(matrix.matches(one[3:]) if one.startswith("re:") else one in matrix.names for one in targets)


@functools.cache
def _listing(entries: tuple[str, ...]) -> re.Pattern[str]:
    """Some lists hold regular expressions, whose `.*` means what a star does."""
    patterns = (re.escape(entry.strip(".")).replace(r"\.\*", r"\*").replace(r"\*", ".*") for entry in entries)
    return re.compile(rf"(^|\.)({'|'.join(patterns) or '(?!)'})(\.|$)")


def _packed_bytes(count: int, bits: int) -> int:
    return _ceil(count * bits, WORD_BITS) * WORD_BYTES


def _ceil(count: int, divisor: int) -> int:
    return -(-count // divisor)
