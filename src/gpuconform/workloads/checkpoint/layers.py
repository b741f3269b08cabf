"""Finds a checkpoint's quantized layers, and checks the shapes of each against what the config declares."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpuconform.core.outcomes import BadFile, quoted
from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.workloads.checkpoint.config import Declaration, Fp8Declaration, read_declaration
from gpuconform.workloads.checkpoint.formats import FORMATS, mlc
from gpuconform.workloads.checkpoint.formats.format import FormatError, Scheme, WeightFormat
from gpuconform.workloads.checkpoint.fp8.layers import Fp8Layer, fp8_layers, is_fp8
from gpuconform.workloads.checkpoint.layer import Layer, in_model_order
from gpuconform.workloads.checkpoint.shards import StoredTensor, read_headers

MAX_WEIGHTS, MAX_SIDE = 2**30, 2**18

RECOGNIZED = [FORMATS[name] for name in ("gptq-v1", "awq", "compressed-tensors", "mlc-q4f16_1")]
"""The formats that shapes can tell apart. FasterTransformer's tensors have no names of their own."""

CODE_TENSORS = tuple(dict.fromkeys(each.parts[0] for each in RECOGNIZED))
LAYER_TENSORS = {part for each in RECOGNIZED for part in each.parts}
AMBIGUOUS_TENSORS = {"scales", "q_scale"}
"""Modules that are not quantized have these too."""

USUAL_SCHEMES = [
    Scheme(bits, group_size, zero_points, activation_order)
    for zero_points in (True, False)
    for activation_order in (True, False)
    for bits in (4, 8)
    for group_size in (None, 128, mlc.GROUP_SIZE, 64, 16, 256, 512, 1024)
]


@dataclass(frozen=True)
class QuantizedLayer(Layer):
    """A layer of integer codes."""

    format: WeightFormat
    scheme: Scheme
    parts: Mapping[str, StoredTensor] = field(compare=False)
    declared_by: str | None

    @property
    def codes(self) -> StoredTensor:
        return self.parts[self.format.parts[0]]

    @property
    def kind(self) -> str:
        traits = ", zero points" * self.scheme.zero_points + ", activation order" * self.scheme.activation_order
        return f"{self.format.name}, {self.scheme}{traits}"

    def load(self) -> Weights:
        """Reads the weights into host memory. Raises BadFile for values that contradict what is declared."""
        try:
            return self.format.unpack({part: stored.load() for part, stored in self.parts.items()}, self.scheme)
        except FormatError as error:
            raise _mismatch(self.name, self.parts, error, self.declared_by) from error


AnyLayer = QuantizedLayer | Fp8Layer


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    layers: tuple[AnyLayer, ...]


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads the headers of a folder's shards, or of one file, and any config beside them. No weights are read."""
    tensors = read_headers(path)
    declaration = read_declaration(path if path.is_dir() else path.parent)
    if isinstance(declaration, Fp8Declaration):
        if not (layers := fp8_layers(tensors, declaration.schemes, declaration.source)):
            problem = f"{declaration.source} declares fp8, but none of its {len(tensors):,} tensors is fp8"
            raise BadFile(path, f"no quantized layer: {problem}")
        if other := next((one for name, one in tensors.items() if name.rpartition(".")[2] in CODE_TENSORS), None):
            raise other.error(f"holds packed codes, but {declaration.source} declares only fp8 weights")
        return Checkpoint(path, tuple(map(_within_limits, layers)))
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, stored in tensors.items():
        module, _, part = name.rpartition(".")
        if part in LAYER_TENSORS:
            modules[module][part] = stored
    if not any(codes in parts for parts in modules.values() for codes in CODE_TENSORS):
        if fp8 := next(filter(is_fp8, tensors.values()), None):
            raise fp8.error(f"is {fp8.dtype}, but no config.json beside it declares fp8 weights")
        names = ", ".join(f"*.{codes}" for codes in CODE_TENSORS)
        raise BadFile(path, f"no quantized layer: none of its {len(tensors):,} tensors is named {names}")
    quantized = sorted(
        (name for name, parts in modules.items() if parts.keys() - AMBIGUOUS_TENSORS), key=in_model_order
    )
    return Checkpoint(path, tuple(_within_limits(_layer(name, modules[name], declaration)) for name in quantized))


def _layer(name: str, parts: Mapping[str, StoredTensor], declaration: Declaration | None) -> QuantizedLayer:
    meta_tensors = {part: stored.as_meta() for part, stored in parts.items()}
    source, errors = declaration.source if declaration else None, []
    for format, scheme in _candidates(parts, declaration):
        try:
            return QuantizedLayer(name, *format.size(meta_tensors, scheme), format, scheme, parts, source)
        except FormatError as error:
            errors.append(error)
    if declaration:
        raise _mismatch(name, parts, errors[0], source, declaration.schemes)
    found = ", ".join(f"{part} {stored.dtype} {quoted(list(stored.shape))}" for part, stored in parts.items())
    raise BadFile(
        next(iter(parts.values())).path,
        f"layer {quoted(name)} is in an unknown format: no config beside the file names one, and its tensors "
        f"({found}) fit none of {', '.join(each.name for each in RECOGNIZED)} with 4 or 8 bits",
    )


def _candidates(
    parts: Mapping[str, StoredTensor], declaration: Declaration | None
) -> Iterator[tuple[WeightFormat, Scheme]]:
    if declaration:
        return ((declaration.format, scheme) for scheme in declaration.schemes)
    return ((each, scheme) for each in RECOGNIZED if each.parts[0] in parts for scheme in USUAL_SCHEMES)


def _mismatch(
    name: str, parts: Mapping[str, StoredTensor], error: FormatError, source: str | None, schemes: Sequence[Scheme] = ()
) -> BadFile:
    path = parts.get(error.tensor or "", next(iter(parts.values()))).path
    what = f"tensor {quoted(f'{name}.{error.tensor}'.lstrip('.'))}" if error.tensor else f"layer {quoted(name)}:"
    others = ", and no other declared scheme fits" if len(set(map(str, schemes))) > 1 else ""
    return BadFile(path, f"{what} {error.cause}" + (f" (declared in {source}{others})" if source else ""))


def _within_limits(layer: AnyLayer) -> AnyLayer:
    if layer.n * layer.k > MAX_WEIGHTS or max(layer.n, layer.k) > MAX_SIDE:
        raise layer.codes.error(
            f"holds {layer.n:,} × {layer.k:,} weights; the limit is {MAX_WEIGHTS:,}, and {MAX_SIDE:,} a side"
        )
    return layer
