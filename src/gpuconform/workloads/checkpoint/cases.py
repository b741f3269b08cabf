"""Which of a checkpoint's layers each level judges, and which subjects support those."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError, NotApplicable, escaped
from gpuconform.operators.quantized_gemm.case import QgemmCase
from gpuconform.operators.subjects import Subject
from gpuconform.workloads.checkpoint.layers import Checkpoint, QuantizedLayer

ROWS = {Level.SMOKE: (1, 16), Level.STANDARD: (1, 16, 128), Level.DEEP: (1, 16, 128)}
SAMPLING_RULES = {
    Level.SMOKE: "the smallest of each scheme",
    Level.STANDARD: "the first of each shape and scheme",
    Level.DEEP: "all",
}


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


def sampled_layers(checkpoint: Checkpoint, level: Level) -> list[QuantizedLayer]:
    if level == Level.DEEP:
        return list(checkpoint.layers)
    smoke, chosen = level == Level.SMOKE, dict[object, QuantizedLayer]()
    for layer in sorted(checkpoint.layers, key=lambda layer: layer.n * layer.k):
        chosen.setdefault((layer.format, layer.scheme, smoke or (layer.n, layer.k)), layer)
    return list(chosen.values())


def layer_cases(checkpoint: Checkpoint, level: Level) -> list[LayerCase]:
    return [LayerCase(layer, m) for layer in sampled_layers(checkpoint, level) for m in ROWS[level]]


def same_bit_width(subject: Subject, case: LayerCase) -> bool:
    return subject.bits == case.layer.scheme.bits


def why_declined(subject: Subject, case: LayerCase) -> str | None:
    try:
        subject.require_support(case.product)
    except Exception as error:
        # A `supports` that raises anything else fails that subject's own test, with its traceback.
        return str(error) if isinstance(error, NotApplicable) else None
    return None


def why_unsupported(layer: QuantizedLayer, subjects: Sequence[Subject], level: Level) -> str | None:
    """Returns why no subject supports the layer, or None if one does at any number of rows."""
    cases = [LayerCase(layer, m) for m in ROWS[level]]
    reasons = [why_declined(subject, case) for case in cases for subject in subjects if same_bit_width(subject, case)]
    if None in reasons:
        return None
    return "; ".join(dict.fromkeys(filter(None, reasons))) or f"none at level {level} has {layer.scheme.bits} bits"


def require_supported_layer(checkpoint: Checkpoint, subjects: Sequence[Subject], level: Level) -> None:
    """Ends the run if no layer would be judged, since the rest of the suite would make it green."""
    layers = sampled_layers(checkpoint, level)
    if all(why_unsupported(layer, subjects, level) for layer in layers):
        problem = f"no subject on this device takes a layer of {checkpoint.path}, such as {layers[0].id}"
        why = why_unsupported(layers[0], subjects, level)
        raise FatalError(escaped(f"nothing was checked: {problem}: {why}"), ExitCode.NOTHING_CHECKED)


def summary(checkpoint: Checkpoint, level: Level) -> list[str]:
    """Describes the layers that were found, and which of them the level judges."""
    layers, kinds = checkpoint.layers, Counter(map(_kind, checkpoint.layers))
    taken = f"level {level} takes {len(sampled_layers(checkpoint, level)):,} of {len(layers):,} quantized layers"
    lines = [f"{checkpoint.path}: {taken} ({SAMPLING_RULES[level]})", *(f"{n:,} × {kind}" for kind, n in kinds.items())]
    if not layers[0].declared_by:
        assumed = ", and GPTQ is taken for version 1" if any("gptq" in kind for kind in kinds) else ""
        lines.append(f"no config names the format, so it is read from the shapes{assumed}")
    return list(map(escaped, lines))


def _kind(layer: QuantizedLayer) -> str:
    traits = ", zero points" * layer.scheme.zero_points + ", activation order" * layer.scheme.activation_order
    return f"{layer.format.name}, {layer.scheme}{traits}"
