"""Which of a checkpoint's layers each level judges, and which subjects support those."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError, NotApplicable, escaped
from gpuconform.operators.quantized_gemm.case import QgemmCase
from gpuconform.operators.subjects import Subject, registered
from gpuconform.workloads.checkpoint.fp8 import problems as fp8
from gpuconform.workloads.checkpoint.fp8.layers import Fp8Layer
from gpuconform.workloads.checkpoint.layers import AnyLayer, Checkpoint, QuantizedLayer

ROWS = {Level.SMOKE: (1, 16), Level.STANDARD: (1, 16, 128), Level.DEEP: (1, 16, 128)}
SAMPLING_RULES = {
    Level.SMOKE: "the smallest of each scheme",
    Level.STANDARD: "the first of each shape and scheme",
    Level.DEEP: "all",
}
MAX_FP8_LAYERS_ALIKE = 4
"""The deep level takes this many fp8 layers of a shape and scheme, since a model may have tens of thousands."""


@dataclass(frozen=True)
class LayerCase:
    layer: QuantizedLayer
    m: int

    @property
    def id(self) -> str:
        return self.product.id

    @property
    def product(self) -> QgemmCase:
        """The case that a subject's `supports` sees. A group that spans the row counts as one scale a row."""
        layer, scheme = self.layer, self.layer.scheme
        group_size = scheme.group_size if scheme.groups(layer.k) > 1 else None
        activation_order = scheme.activation_order and group_size is not None
        return QgemmCase(
            self.m, layer.k, layer.n, group_size, scheme.bits, scheme.zero_points, activation_order, layer.id
        )

    def fits(self, subject: Subject) -> bool:
        return subject.bits == self.layer.scheme.bits

    def of(self, subject: Subject) -> QgemmCase:
        subject.require_support(self.product)
        return self.product


AnyCase = LayerCase | fp8.Fp8Case


def subjects_for(checkpoint: Checkpoint, device_kind: str, level: Level) -> list[Subject]:
    if isinstance(checkpoint.layers[0], Fp8Layer):
        return fp8.subjects_on(device_kind, level)
    return registered("qgemm", device_kind, level)


def sampled_layers(checkpoint: Checkpoint, level: Level) -> list[AnyLayer]:
    if level == Level.DEEP and not isinstance(checkpoint.layers[0], Fp8Layer):
        return list(checkpoint.layers)
    alike: dict[object, list[AnyLayer]] = defaultdict(list)
    for layer in sorted(checkpoint.layers, key=lambda layer: layer.n * layer.k):
        alike[layer.kind, level == Level.SMOKE or (layer.n, layer.k)].append(layer)
    count = MAX_FP8_LAYERS_ALIKE if level == Level.DEEP else 1
    return [layer for group in alike.values() for layer in _spread_over(group, count)]


def _spread_over(layers: Sequence[AnyLayer], count: int) -> list[AnyLayer]:
    """Take up to `count` layers at even steps from the first to the last."""
    places = {step * (len(layers) - 1) // max(1, count - 1) for step in range(count)}
    return [layers[place] for place in sorted(places)]


def layer_cases(checkpoint: Checkpoint, level: Level) -> list[AnyCase]:
    return [case for layer in sampled_layers(checkpoint, level) for case in _cases_of(layer, level)]


def _cases_of(layer: AnyLayer, level: Level) -> list[AnyCase]:
    if isinstance(layer, Fp8Layer):
        return [fp8.Fp8Case(layer, m, fp8.rows_taken(layer, level)) for m in ROWS[level]]
    return [LayerCase(layer, m) for m in ROWS[level]]


def same_format(subject: Subject, case: AnyCase) -> bool:
    return case.fits(subject)


def why_declined(subject: Subject, case: AnyCase) -> str | None:
    try:
        case.of(subject)
    except Exception as error:
        # A `supports` that raises anything else fails that subject's own test, with its traceback.
        return str(error) if isinstance(error, NotApplicable) else None
    return None


def why_unsupported(layer: AnyLayer, subjects: Sequence[Subject], level: Level) -> str | None:
    """Returns why no subject supports the layer, or None if one does at any number of rows."""
    cases = _cases_of(layer, level)
    reasons = [why_declined(subject, case) for case in cases for subject in subjects if case.fits(subject)]
    if None in reasons:
        return None
    wanted = "is a scaled_gemm" if isinstance(layer, Fp8Layer) else f"has {layer.scheme.bits} bits"
    return "; ".join(dict.fromkeys(filter(None, reasons))) or f"none at level {level} {wanted}"


def require_supported_layer(checkpoint: Checkpoint, subjects: Sequence[Subject], level: Level) -> None:
    """Ends the run if no layer would be judged, since the rest of the suite would make it green."""
    layers = sampled_layers(checkpoint, level)
    if all(why_unsupported(layer, subjects, level) for layer in layers):
        problem = f"no subject on this device takes a layer of {checkpoint.path}, such as {layers[0].id}"
        why = why_unsupported(layers[0], subjects, level)
        raise FatalError(escaped(f"nothing was checked: {problem}: {why}"), ExitCode.NOTHING_CHECKED)


def summary(checkpoint: Checkpoint, level: Level) -> list[str]:
    """Describes the layers that were found, and which of them the level judges."""
    first, sampled = checkpoint.layers[0], sampled_layers(checkpoint, level)
    kinds, rule = Counter(layer.kind for layer in checkpoint.layers), SAMPLING_RULES[level]
    if isinstance(first, Fp8Layer) and level == Level.DEEP:
        rule = f"up to {MAX_FP8_LAYERS_ALIKE} of each shape and scheme"
    taken = f"level {level} takes {len(sampled):,} of {len(checkpoint.layers):,} quantized layers"
    lines = [f"{checkpoint.path}: {taken} ({rule})", *(f"{n:,} × {kind}" for kind, n in kinds.items())]
    for layer in sampled:
        if isinstance(layer, Fp8Layer) and (rows := fp8.rows_taken(layer, level)) < layer.n:
            lines.append(f"layers of {layer.n:,} × {layer.k:,} are cut to {rows:,} rows")
    if isinstance(first, QuantizedLayer) and not first.declared_by:
        assumed = ", and GPTQ is taken for version 1" if any("gptq" in kind for kind in kinds) else ""
        lines.append(f"no config names the format, so it is read from the shapes{assumed}")
    return list(map(escaped, dict.fromkeys(lines)))
