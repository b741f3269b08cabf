"""What a checkpoint's config files declare: one format, and the schemes that its layers may have."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from gpuconform.core.outcomes import BadFile, quoted
from gpuconform.core.reading import read_json
from gpuconform.workloads.checkpoint.formats import FORMATS
from gpuconform.workloads.checkpoint.formats.format import Scheme, WeightFormat
from gpuconform.workloads.checkpoint.fp8.config import (
    CompressedFloatsConfig,
    FbgemmConfig,
    Fp8Config,
    Fp8Scheme,
    Lowercase,
)

Model = TypeVar("Model", bound=BaseModel)
AnyScheme = TypeVar("AnyScheme", Scheme, Fp8Scheme)

MODEL_CONFIG = "config.json"
SECTIONS = ("quantization_config", "compression_config")
QUANTIZER_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""The quantizers' own files, each with the method that is assumed if it names none."""

MAX_SCHEMES = 64

Bits = Annotated[Literal[4, 8], BeforeValidator(lambda value: int(value) if value in ("4", "8") else value)]


def _group_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("it should be positive, or -1 for one scale a row")
    return size


GroupSize = Annotated[int, pydantic.AfterValidator(_group_size)]


@dataclass(frozen=True)
class Declaration:
    """What the config files declare. A layer's scheme follows from its shapes, so no pattern from a file is run."""

    source: str
    format: WeightFormat
    schemes: tuple[Scheme, ...]


@dataclass(frozen=True)
class Fp8Declaration:
    source: str
    schemes: tuple[Fp8Scheme, ...]


class _Override(BaseModel):
    bits: Bits | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    desc_act: bool | None = None


class _Gptq(BaseModel):
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], Lowercase] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    bits: Bits
    group_size: GroupSize
    sym: bool = False
    desc_act: bool | None = None
    dynamic: dict[str, _Override] = {}

    def declared(self) -> tuple[str, Iterator[Scheme]]:
        variants = [self.model_copy(update=each.model_dump(exclude_none=True)) for each in self.dynamic.values()]
        return "gptq-v2" if self.checkpoint_format == "gptq_v2" else "gptq-v1", (
            Scheme(each.bits, _group_size_or_none(each.group_size), not each.sym, reordered)
            for each in (self, *variants)
            for reordered in ((False, True) if each.desc_act is None else (each.desc_act,))
        )


class _Awq(BaseModel):
    version: Annotated[Literal["gemm"], Lowercase] = Field(
        "gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format")
    )
    bits: Bits = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(validation_alias=AliasChoices("group_size", "q_group_size"))

    def declared(self) -> tuple[str, Iterator[Scheme]]:
        return "awq", iter([Scheme(self.bits, _group_size_or_none(self.group_size), zero_points=True)])


class _GroupWeights(BaseModel):
    type: Annotated[Literal["int"], Lowercase] = "int"
    num_bits: Bits
    strategy: Annotated[Literal["group", "channel"] | None, Lowercase] = None
    group_size: GroupSize | None = None
    symmetric: bool = True
    actorder: Annotated[bool | Literal["group", "dynamic", "weight", "static"] | None, Lowercase] = None

    @pydantic.model_validator(mode="after")
    def _strategy_fits_group_size(self) -> "_GroupWeights":
        if self.strategy and (self.strategy == "group") != bool(_group_size_or_none(self.group_size)):
            raise ValueError(f"strategy {self.strategy} does not go with group_size {self.group_size}")
        return self


class _Group(BaseModel):
    format: Literal["pack-quantized"] | None = None
    weights: _GroupWeights | None = None


class _CompressedTensors(BaseModel):
    format: Literal["pack-quantized", "mixed-precision"]
    config_groups: dict[str, _Group]

    def declared(self) -> tuple[str, Iterator[Scheme]]:
        return "compressed-tensors", (
            Scheme(
                w.num_bits, _group_size_or_none(w.group_size), not w.symmetric, w.actorder in (True, "group", "dynamic")
            )
            for group in self.config_groups.values()
            if (w := group.weights)
        )


_Config = _Gptq | _Awq | _CompressedTensors | Fp8Config | FbgemmConfig | CompressedFloatsConfig
METHODS: dict[str, type[_Config]] = {
    "gptq": _Gptq,
    "awq": _Awq,
    "compressed-tensors": _CompressedTensors,
    "fp8": Fp8Config,
    "fbgemm_fp8": FbgemmConfig,
}
FLOAT_FORMATS = ("float-quantized", "naive-quantized")


def read_declaration(folder: Path) -> Declaration | Fp8Declaration | None:
    """Returns None if no file mentions quantization. Several may each give a part, but must not disagree."""
    sections = list(_sections(folder))
    if not sections:
        return None
    method, source = _method_of(*sections[0]), " and ".join(path.name for path, _, _ in sections)
    floats = method == "compressed-tensors" and _holds_floats(sections[0][2])
    schema = CompressedFloatsConfig if floats else METHODS[method]
    merged: dict[str, Any] = {}
    for path, within, section in sections:
        given = {"quant_method": _method_of(path, within, section)}
        if given["quant_method"] == method:
            given |= _validated(path, within, section, schema).model_dump(exclude_unset=True)
        for name, value in given.items():
            if merged.setdefault(name, value) != value:
                raise BadFile(folder, f"{source} disagree on field {name}: {quoted(merged[name])} and {quoted(value)}")
    config = schema.model_validate(merged)
    if isinstance(config, Fp8Config | FbgemmConfig | CompressedFloatsConfig):
        return Fp8Declaration(source, _counted(sections[0][0], list(dict.fromkeys(config.schemes()))))
    name, declared = config.declared()
    # Of schemes that give the same shapes, the one that claims the least about the values is tried first.
    schemes = sorted(dict.fromkeys(declared), key=lambda s: (s.zero_points, s.activation_order), reverse=True)
    return Declaration(source, FORMATS[name], _counted(sections[0][0], schemes))


def _holds_floats(section: dict[str, Any]) -> bool:
    """Whether a section of compressed-tensors, or any of its groups, names a format of floats."""
    groups = section.get("config_groups")
    nodes = [section, *(groups.values() if isinstance(groups, dict) else ())]
    return any(isinstance(node, dict) and node.get("format") in FLOAT_FORMATS for node in nodes)


def _counted(path: Path, schemes: list[AnyScheme]) -> tuple[AnyScheme, ...]:
    if not 0 < len(schemes) <= MAX_SCHEMES:
        raise BadFile(path, f"declares {len(schemes)} ways to quantize, not 1 to {MAX_SCHEMES}")
    return tuple(schemes)


def _sections(folder: Path) -> Iterator[tuple[Path, tuple[str, ...], dict[str, Any]]]:
    """Yields each section on quantization, after its file and the fields that lead to it."""
    if (path := folder / MODEL_CONFIG).is_file():
        document = _fields(path, (), read_json(path))
        if name := next((name for name in SECTIONS if name in document), None):
            yield path, (name,), _fields(path, (name,), document[name])
    for name in QUANTIZER_CONFIGS:
        if (path := folder / name).is_file():
            yield path, (), _fields(path, (), read_json(path))


def _fields(path: Path, within: tuple[str, ...], node: object) -> dict[str, Any]:
    """Returns the fields that are not null. Quantizers write null for a default."""
    if not isinstance(node, dict):
        raise BadFile(path, f"{_field(*within) if within else 'the file'} must hold a JSON object")
    return {name: value for name, value in node.items() if value is not None}


def _method_of(path: Path, within: tuple[str, ...], section: dict[str, Any]) -> str:
    given = section.get("quant_method", section.get("method", QUANTIZER_CONFIGS.get(path.name)))
    if not isinstance(given, str) or given.lower() not in METHODS:
        problem = "is missing" if given is None else f"is {quoted(given)}, an unknown format"
        raise BadFile(path, f"{_field(*within, 'quant_method')} {problem}; known are {', '.join(METHODS)}")
    return given.lower()


def _validated(path: Path, within: tuple[str, ...], section: dict[str, Any], model: type[Model]) -> Model:
    try:
        return model.model_validate(section)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field, need = _field(*within, *first["loc"]), first["msg"].removeprefix("Value error, ").replace("Input", "it")
        if first["type"] == "missing":
            raise BadFile(path, f"{field} is missing") from error
        value = "" if isinstance(first["input"], dict) else f" is {quoted(first['input'])}, which is not supported"
        raise BadFile(path, f"{field}{value}: {need}") from error


def _field(*names: object) -> str:
    return f"field {' > '.join(map(str, names))}"


def _group_size_or_none(group_size: int | None) -> int | None:
    return None if group_size == -1 else group_size
